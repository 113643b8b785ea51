"""The back end for gfx1151. `haloq.worker.devices` finds a GPU and opens this."""

from haloq.native._core import Backend

# What a failure of the GPU or its runtime is raised as: RuntimeError, unless the caller sets its own.
error_type: type[Exception]

class HipBackend(Backend):
    """After a fault or a stall, every call fails."""

    direct_arena: bool  # whether `allocate_arena` gives host memory, which the GPU reads in place
    def __init__(
        self,
        library: str,
        code: bytes,
        pci_address: str,
        exact: bool,
        stall_seconds: float,
        workspace_bytes: int = ...,
    ) -> None: ...
    @staticmethod
    def workspace_bytes() -> int:
        """With the staging ring."""
    @property
    def runtime_version(self) -> int: ...
    def start_timer(self) -> None: ...
    def stop_timer(self) -> float:
        """Waits for the work queued since `start_timer`, and returns the seconds that the GPU took."""
