"""Shares an engine's memory between sequence state and the expert cache, as the machine allows."""

from haloq.native import Backend
from haloq.worker.engine.admission import Admission
from haloq.worker.memory.admission.plan import Plan
from haloq.worker.memory.admission.watch import MemoryWatch, TwoPoolWatch
from haloq.worker.memory.experts.cache import ExpertCache
from haloq.worker.memory.pages import PageMemory


class Footprint:
    admission: Admission  # it is made from `pages`, and so comes later

    def __init__(self, plan: Plan, watch: MemoryWatch, backend: Backend, cache: ExpertCache | None) -> None:
        self._plan, self._watch, self._cache = plan, watch, cache
        most_pages = plan.state_pages + plan.optional_state_pages
        self.pages = PageMemory(backend, plan.page_bytes, most_pages, self._fit_cache)
        self._used_pages = 0

    def poll(self) -> None:
        """Called between tiles."""
        ram = self._watch.ram if isinstance(self._watch, TwoPoolWatch) else None
        if ram and self._cache and self._cache.host_nbytes and ram.poll(self._cache.host_nbytes):
            self._cache.resize_host(ram.cache_bytes(0))
        if self._watch.poll(self.pages.nbytes + (self._cache.nbytes if self._cache else 0)):
            while self._watch.squeezed and self.admission.prefix_cache.evict():
                pass
            self.admission.pool.trim()

    def admit(self) -> None:
        """Called between steps, to admit the sequences for which there is memory now."""
        self.poll()
        watch, pool = self._watch, self.admission.pool
        if not watch.paused:
            self.admission.admit(watch.state_pages)
        if pool.used < self._used_pages and (watch.squeezed or not self._plan.resident):
            pool.trim()
        self._used_pages = pool.used

    @property
    def streaming(self) -> bool:
        """Whether a layer is in the middle of its experts, so that no other pass can have any."""
        return self._cache is not None and self._cache.streaming

    def close(self) -> None:
        if self._cache:
            self._cache.close()
        self._cache = None
        self.pages.keep_only([])

    def _fit_cache(self, state_bytes: int) -> None:
        if self._cache:
            self._cache.resize(self._watch.cache_bytes(state_bytes))
