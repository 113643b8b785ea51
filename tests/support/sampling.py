"""Runs the engine's sampler on made-up logits."""

from functools import cache

import numpy as np

from haloq.native import CpuBackend, Type
from haloq.worker.engine.job import Job
from haloq.worker.engine.sampler import Sampler
from haloq.worker.engine.sampling import Sampling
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


class Offering:
    """A choice that always makes the same offer."""

    def __init__(self, sampling, offered=None, tokens=()):
        self.sampling, self.offered, self.tokens = sampling, offered, list(tokens)

    def offer(self):
        return self.offered


def row(allowed=None, prompt=(), tokens=(), forced=None, **settings):
    offered = forced if allowed is None else np.packbits(allowed, bitorder="little").tobytes()
    choice = Offering(Sampling(**settings), offered, tokens)
    return Sequence(Job("", np.array(prompt, np.int32), 1, [choice]), choice)


def varied_rows(vocabulary, seed=0):
    """Logits, and a row with other settings for each."""
    random = np.random.default_rng(seed)
    allowed, some = random.random(vocabulary) < 0.5, random.integers(vocabulary, size=50).tolist()
    rows = [
        row(temperature=0, top_logprobs=20),
        row(allowed, seed=seed, top_p=0.2, top_logprobs=0),
        row(seed=seed, top_k=40, top_p=0.9, temperature=2),
        row(seed=seed, top_k=vocabulary // 2, min_p=0.01),
        row(allowed, some[:25], some[25:], seed=seed, repetition_penalty=0.3, presence_penalty=-2),
        row(np.arange(vocabulary) == vocabulary - 1, top_k=5),
        row(np.zeros(vocabulary, bool)),
        row(top_logprobs=2),
        None,
    ]
    logits = np.round(16 * random.standard_normal((len(rows), vocabulary))) / 8
    logits[7, -1] = np.nan
    return rows, logits


def feed(job, choice, logits):
    """Gives the choice one token."""
    (drawn,) = Feeder(len(logits)).draw([Sequence(job, choice)], logits)
    if isinstance(drawn, Exception):
        raise drawn
    choice.accept(drawn)
