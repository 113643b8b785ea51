"""Follows the machine while the engine runs, and says how much of the plan may still be held."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from haloq.monitoring import host
from haloq.worker.devices.choice import Gpu
from haloq.worker.memory.admission.plan import Plan
from haloq.worker.memory.admission.reading import Reading, read_memory
from haloq.worker.units import format_size

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
PAUSE_SECONDS = 1.0  # admission waits this long after memory was given back
CALM_SECONDS = 5.0  # and memory is taken again after this long
_STRAIN_SECONDS = 1.0  # swap and pressure are judged over this time
_STRAINED_SHARE = 0.1  # of that time, in which some task waited for memory
_STRAINED_SWAP_BYTES = 2**20


def offer_to_oom_killer() -> None:
    """The engine can be restarted, so it must go before Redis does."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


class MemoryWatch:
    """The state and the expert cache draw on one pool. The cache has whatever the state does not hold."""

    def __init__(
        self,
        plan: Plan,
        gpu: Gpu | None = None,
        root: Path = host.ROOT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make it before the model is loaded."""
        self._plan, self._gpu, self._root, self._clock = plan, gpu, root, clock
        self._first = read_memory(gpu, root)
        self._next_poll = clock()
        self._shrunk_at = self._next_poll - CALM_SECONDS
        self._strain_sample = self._sample_strain()
        self._strain_bytes = 0  # more headroom, while the machine swaps or stalls
        self.pool_bytes = plan.pool_bytes
        self.squeezed = False  # what is held has met a pool that is smaller than planned

    @property
    def paused(self) -> bool:
        return self.squeezed and self._clock() - self._shrunk_at < PAUSE_SECONDS

    @property
    def state_pages(self) -> int:
        """How many pages the state may hold now. Optional ones never take from the cache."""
        plan = self._plan
        required = min((self.pool_bytes - plan.least_expert_cache_bytes) // plan.page_bytes, plan.state_pages)
        return max(required, (self.pool_bytes - plan.expert_cache_bytes) // plan.page_bytes, 0)

    def cache_bytes(self, state_bytes: int) -> int:
        """The expert cache's budget while the state holds so much."""
        plan = self._plan
        left = self.pool_bytes - state_bytes
        return max(min(left, plan.most_expert_cache_bytes), plan.least_expert_cache_bytes)

    def poll(self, held_bytes: int) -> bool:
        """Whether anything has changed. `held_bytes` is what the state and cache hold. Call it often."""
        now = self._clock()
        if now < self._next_poll:
            return False
        self._next_poll = now + POLL_SECONDS
        plan, before = self._plan, self.pool_bytes
        step = plan.headroom_bytes // 4
        self._follow_strain(now, step)
        fitting = self._fitting_bytes(read_memory(self._gpu, self._root), held_bytes) - self._strain_bytes
        if fitting < before - step and before:
            # Whoever took memory is likely to take more.
            self.pool_bytes = max(fitting - step, 0)
            self._shrunk_at = now
        elif now - self._shrunk_at >= CALM_SECONDS:
            if fitting >= plan.pool_bytes - step // 2:
                self.pool_bytes = plan.pool_bytes
            elif fitting >= before + 2 * step:
                self.pool_bytes = fitting
        was_squeezed = self.squeezed
        self.squeezed = self.pool_bytes < min(
            plan.pool_bytes, max(held_bytes, plan.most_expert_cache_bytes) + step
        )
        if self.squeezed and not was_squeezed:
            log.warning(
                "Other programs need memory: state and experts keep %s.", format_size(self.pool_bytes)
            )
        return (self.pool_bytes, self.squeezed) != (before, was_squeezed)

    def _fitting_bytes(self, reading: Reading, held_bytes: int) -> int:
        plan = self._plan
        ram_bytes = min(limit for limit in (reading.host_bytes, reading.cgroup_bytes) if limit is not None)
        free_bytes = ram_bytes if reading.gpu_bytes is None else min(ram_bytes, reading.gpu_bytes)
        by_free_memory = held_bytes + free_bytes - plan.headroom_bytes
        # Memory that is planned but not yet touched looks free. So also add up what could be ours.
        ours_bytes = ram_bytes + self._own_bytes(reading, held_bytes)
        if self._first.gpu_bytes is not None and reading.gpu_bytes is not None:
            ours_bytes += max(self._first.gpu_bytes - reading.gpu_bytes, 0)  # not in the process's count
        fixed_bytes = plan.total_bytes - plan.pool_bytes - plan.items["other_processes"]
        by_ledger = ours_bytes - fixed_bytes - plan.headroom_bytes
        return min(by_free_memory, by_ledger)

    def _own_bytes(self, reading: Reading, held_bytes: int) -> int:
        return reading.own_bytes

    def _sample_strain(self) -> tuple[float, int, float]:
        pressure = host.pressure_seconds("memory", self._root) or 0.0
        return self._clock(), host.swap_out_bytes(self._root), pressure

    def _follow_strain(self, now: float, step: int) -> None:
        """These are the whole machine's and may have another cause, so what they cost is bounded."""
        if now - self._strain_sample[0] < _STRAIN_SECONDS:
            return
        before, self._strain_sample = self._strain_sample, self._sample_strain()
        seconds, swapped, waited = (new - old for new, old in zip(self._strain_sample, before, strict=True))
        if swapped >= _STRAINED_SWAP_BYTES or waited >= _STRAINED_SHARE * seconds:
            most = min(2 * self._plan.headroom_bytes, self._plan.pool_bytes // 4)
            self._strain_bytes = min(self._strain_bytes + 2 * step, most)
        else:
            self._strain_bytes = max(self._strain_bytes - step, 0)


class _PinnedWatch(MemoryWatch):
    def _own_bytes(self, reading: Reading, held_bytes: int) -> int:
        """Pinned memory is taken at once, and may be counted as the driver's."""
        return max(reading.own_bytes, held_bytes)


class TwoPoolWatch(MemoryWatch):
    """No program can take a discrete GPU's memory from us, so only the experts in RAM give way."""

    def __init__(
        self, plan: Plan, root: Path = host.ROOT, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(plan, None, root, clock)
        self.ram = _PinnedWatch(plan.in_ram(), None, root, clock)

    def poll(self, held_bytes: int) -> bool:
        return False
