"""What a model needs in memory, known from its header alone."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StateShape:
    """Sequence state comes in equal pages from one pool."""

    page_bytes: int
    page_tokens: int
    fixed_pages: int  # for each sequence, whatever its length

    def pages(self, tokens: int) -> int:
        return self.fixed_pages + -(-tokens // self.page_tokens)


@dataclass(frozen=True)
class Needs:
    """Everything but the routed experts and the back end's own workspace."""

    dense_bytes: int
    state: StateShape
    # For sweeps of this many tokens, this many sequences and this context.
    device_scratch_bytes: Callable[[int, int, int], int]
    host_scratch_bytes: Callable[[int], int]
    vision_bytes: int = 0  # the image encoder, its scratch, and images while they are decoded
    sampling_bytes: Callable[[int], int] = lambda sequences: 0  # on the device, beside the scratch

    def scratch_bytes(self, sweep_tokens: int, sequences: int, context: int) -> int:
        rows = max(sweep_tokens, sequences)
        on_device = self.device_scratch_bytes(rows, sequences, context) + self.sampling_bytes(sequences)
        return on_device + self.host_scratch_bytes(rows)
