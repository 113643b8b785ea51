"""Readings are taken beside the scrapes, so that no scrape waits for Redis or for a driver."""

import logging
import threading
import time
from abc import abstractmethod

from prometheus_client import Metric
from prometheus_client.registry import Collector

from haloq.monitoring.families import Metrics

_LONGEST_REST_SECONDS = 5.0
_STALE_SECONDS = 30.0
_log = logging.getLogger(__name__)


class Sampler(Collector):
    every_seconds = 1.0
    rest_per_work = 10  # a slow reading, such as of thousands of batches, is taken less often

    def __init__(self) -> None:
        self._latest: list[Metric] = []
        self._taken_at = time.monotonic()

    @abstractmethod
    def read(self) -> Metrics: ...

    @property
    def stale(self) -> bool:
        return time.monotonic() - self._taken_at > _STALE_SECONDS

    def sample(self) -> None:
        self._latest, self._taken_at = list(self.read()), time.monotonic()

    def start(self) -> None:
        """Goes on until the process ends."""
        threading.Thread(target=self._keep_sampling, daemon=True).start()

    def collect(self) -> list[Metric]:
        """A gap in a graph is better than an old value that looks present."""
        return [] if self.stale else self._latest

    def _keep_sampling(self) -> None:
        failing = False
        while True:
            began = time.thread_time()
            try:
                self.sample()
                failing = False
            except Exception as error:
                if not failing:
                    _log.warning("%s cannot be read: %r", type(self).__name__, error)
                failing = True
            rest_seconds = min(self.rest_per_work * (time.thread_time() - began), _LONGEST_REST_SECONDS)
            time.sleep(max(self.every_seconds, rest_seconds))
