"""The memory plan: what an engine may hold."""

from dataclasses import dataclass, replace
from typing import Literal

Limit = Literal["host", "cgroup", "gpu"]
LIMIT_NAMES: dict[Limit, str] = {"host": "the machine", "cgroup": "the cgroup", "gpu": "the GPU"}


@dataclass(frozen=True, kw_only=True)
class HostPool:
    """The RAM beside a discrete GPU."""

    available_bytes: int
    headroom_bytes: int
    limited_by: Limit
    items: dict[str, int]
    least_expert_cache_bytes: int
    holds_the_rest: bool  # of the experts, so that none is read from the disk


@dataclass(frozen=True, kw_only=True)
class Plan:
    """With a discrete GPU, all but `host` and `host_expert_slots` is about the GPU's own memory."""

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
    host_expert_slots: int = 0
    host: HostPool | None = None

    @property
    def total_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def pool_bytes(self) -> int:
        """What the state and the expert cache hold between them."""
        return (self.state_pages + self.optional_state_pages) * self.page_bytes + self.expert_cache_bytes

    @property
    def host_expert_cache_bytes(self) -> int:
        return self.host.items["host_expert_cache"] if self.host else 0

    @property
    def ledger(self) -> dict[str, int]:
        """The items of both pools."""
        return self.items | (self.host.items if self.host else {})

    def in_ram(self) -> "Plan":
        """The second pool as a plan of its own, which holds experts and no state."""
        assert self.host
        return replace(
            self,
            state_pages=0,
            optional_state_pages=0,
            expert_cache_bytes=self.host_expert_cache_bytes,
            least_expert_cache_bytes=self.host.least_expert_cache_bytes,
            most_expert_cache_bytes=self.host_expert_cache_bytes,
            expert_slots=self.host_expert_slots,
            available_bytes=self.host.available_bytes,
            headroom_bytes=self.host.headroom_bytes,
            limited_by=self.host.limited_by,
            items=self.host.items,
            host=None,
        )
