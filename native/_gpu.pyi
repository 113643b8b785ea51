"""The back end for AMD's and NVIDIA's GPUs. `haloq.worker.devices` finds one and opens this."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from haloq.native._core import Backend, Tensor

# What a failure of the GPU or its runtime is raised as: RuntimeError, unless the caller sets its own.
error_type: type[Exception]

class GpuBackend(Backend):
    """After a fault or a stall, every call fails."""

    direct_arena: bool  # whether `allocate_arena` gives host memory, which the GPU reads in place
    overlaps_launches: bool  # a kernel may start while the last one runs. It can only be turned off
    fuses_rows: bool  # consecutive operations on the same rows share a launch. The bits are the same
    def __init__(
        self,
        name: str,
        library: str,
        code: bytes,
        address: str,
        exact: bool,
        stall_seconds: float,
        workspace_bytes: int = ...,
        hopper_code: bool = False,
    ) -> None:
        """`name` is hip, with a PCI address, or cuda, with a UUID."""
    @staticmethod
    def staging_bytes() -> int: ...
    @property
    def runtime_version(self) -> int: ...
    @property
    def compute_units(self) -> int: ...
    @property
    def compute_capability(self) -> int:
        """90 for NVIDIA's 9.0, and 0 for AMD."""
    @property
    def shared_bytes_limit(self) -> int: ...
    @property
    def counts(self) -> dict[str, int]:
        """The `launches` and their `overlaps`, graph `replays`, `copies`, `transfers` and host `waits`."""
    def allocate_pinned(self, nbytes: int) -> Tensor:
        """RAM that transfers and kernels can reach. The disk may write at its `host_address`."""
    def download_during(self, tensor: Tensor, work: Callable[[], None]) -> NDArray[np.int32]:
        """Downloads one row of up to 64 KiB, without waiting for what `work` queues meanwhile."""
    def transfer(self, spans: NDArray[np.int64], to_gpu: bool, after_fence: int) -> int:
        """Copies each span (to, from, bytes) between pinned RAM and the GPU, beside the queued work.

        The copies start once that work has reached `after_fence`, and run in order. Returns their ticket.
        Later tickets are never smaller, and 0 is always done.
        """
    def transferred(self, ticket: int) -> bool: ...
    def wait_for_transfer(self, ticket: int) -> None: ...
    def order_after_transfer(self, ticket: int) -> None:
        """Work that is queued from now on runs after those copies. The host does not wait."""
    def start_timer(self) -> None: ...
    def stop_timer(self) -> float:
        """Waits for the work queued since `start_timer`, and returns the seconds that the GPU took."""
    def start_profile(self) -> None:
        """Times each launch, which slows them. Meanwhile graphs are replayed kernel by kernel."""
    def stop_profile(self) -> dict[str, tuple[int, float]]:
        """For each kernel's name: its launches, and their seconds on the GPU."""
