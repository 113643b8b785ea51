"""How far the loading of a model's weights has come."""

import logging
import time
from collections.abc import Callable

from haloq.worker.memory.counters import Counters
from haloq.worker.units import format_size

log = logging.getLogger(__name__)

_LOG_SECONDS = 2.0


class LoadProgress:
    def __init__(self, counters: Counters, total_bytes: int, on_progress: Callable[[], None] | None) -> None:
        self._counters, self._total_bytes, self._on_progress = counters, total_bytes, on_progress
        self._dense_bytes = 0
        self._logged_at = time.monotonic()

    def __call__(self, dense_bytes: int = 0) -> None:
        """So many more bytes of dense weights have come. The experts count themselves."""
        self._dense_bytes += dense_bytes
        done_bytes = min(self._dense_bytes + self._counters.expert_read_bytes, self._total_bytes)
        self._counters.loaded_share = done_bytes / self._total_bytes
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("Loading the model: %s of %s.", format_size(done_bytes), format_size(self._total_bytes))
        if self._on_progress:
            self._on_progress()
