"""The memory plan: what an engine may hold."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["host", "cgroup", "gpu"]
LIMIT_NAMES: dict[Limit, str] = {"host": "the machine", "cgroup": "the cgroup", "gpu": "the GPU"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    context: int
    max_sequences: int
    sweep_tokens: int
    state_pages: int
    optional_state_pages: int  # for saved prefixes; the first to be given back
    page_bytes: int
    expert_cache_bytes: int  # while the state is full
    least_expert_cache_bytes: int
    most_expert_cache_bytes: int  # while the state is empty
    expert_slots: int
    experts: int
    resident: bool
    available_bytes: int  # under the limit that bound
    headroom_bytes: int
    limited_by: Limit
    items: dict[str, int]  # the ledger in bytes, in the order of reservation, without the headroom
    remedy: str | None  # how more experts could stay in memory

    @property
    def total_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def pool_bytes(self) -> int:
        """What the state and the expert cache hold between them."""
        return (self.state_pages + self.optional_state_pages) * self.page_bytes + self.expert_cache_bytes


def format_size(nbytes: int, round_up: bool = False) -> str:
    """Rounds one way, so that the least or the most that fits still fits when it is typed back."""
    for unit, scale, least in (("GiB", 2**30, 4), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if nbytes >= least * scale:
            hundredths = -(-nbytes * 100 // scale) if round_up else nbytes * 100 // scale
            return f"{hundredths / 100:.2f}".rstrip("0").rstrip(".") + unit
    return f"{nbytes}B"
