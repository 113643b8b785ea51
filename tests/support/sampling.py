"""Runs the engine's sampler on made-up logits."""

from functools import cache

import numpy as np

from haloq.native import CpuBackend, Type
from haloq.worker.engine.sampler import Sampler
from haloq.worker.engine.sequence import Sequence

_backend = cache(lambda: CpuBackend(1))


class Feeder:
    """Stands in for the engine and its model."""

    def __init__(self, vocabulary, sequences=1, backend=None):
        self._backend = backend or _backend()
        self.sampler = Sampler(self._backend, vocabulary, sequences)

    def draw(self, rows, logits):
        logits = np.asarray(logits, np.float32).reshape(len(rows), -1)
        tensor = self._backend.allocate(logits.nbytes).view(Type.F32, *logits.shape)
        self._backend.upload(tensor, logits)
        self.sampler.prepare(rows)
        self.sampler.launch(tensor)
        return self.sampler.collect()


def feed(job, choice, logits):
    """Gives the choice one token."""
    (drawn,) = Feeder(len(logits)).draw([Sequence(job, choice)], logits)
    if isinstance(drawn, Exception):
        raise drawn
    choice.accept(drawn)
