"""Drives a real engine with token ids, and records every bit that it puts out."""

import numpy as np

from haloq.worker.engine.job import Job
from haloq.worker.engine.loading import open_engine
from haloq.worker.engine.sampling import Sampling
from haloq.worker.settings import EngineSettings

_SMALL = {"backend": "cpu", "context": 2048, "max_sequences": 8, "sweep_tokens": 1024, "threads": 1}


def engine_for(model, on_progress=None, packed_state=None, **settings):
    return open_engine(EngineSettings(model, **_SMALL | settings), on_progress, packed_state)


def all_logits(engine, tokens, first=0):
    return np.concatenate(list(engine.logits(tokens, first)))


def random_tokens(seed, count, vocabulary=512):
    return np.random.default_rng(seed).integers(vocabulary, size=count, dtype=np.int32)


def digest(logits):
    """As `Drawn.checksum`."""
    assert np.isfinite(logits).all()
    return int((logits.ravel().view(np.uint32) * np.arange(1, 2 * logits.size, 2, np.uint32)).sum()) % 2**32


class TracedChoice:
    """Keeps a digest of each row of logits. Its tokens are drawn almost evenly."""

    def __init__(self, length, seed=0):
        self.length, self.sampling = length, Sampling(seed, temperature=100)
        self.tokens, self.digests = [], []

    @property
    def finished(self):
        return len(self.tokens) >= self.length

    def offer(self):
        return None

    def accept(self, drawn):
        self.digests.append(drawn.checksum)
        self.tokens.append(drawn.token)

    def record(self):
        return [self.tokens, self.digests]

    def replay(self, record):
        self.tokens, self.digests = map(list, record)


def traced_job(name, prompt, answer_tokens=4, choices=1, **fields):
    traced = [TracedChoice(answer_tokens, seed) for seed in range(choices)]
    return Job(str(name), np.asarray(prompt, np.int32), answer_tokens, traced, **fields)


def trace(job):
    return [choice.digests for choice in job.choices]


def finish(engine, *jobs):
    """Submits the jobs and runs until the engine is idle. Returns the outcomes by job id."""
    for job in jobs:
        engine.submit(job)
    outcomes = {}
    while not engine.idle:
        for outcome in engine.step():
            assert outcome.job.id not in outcomes
            outcomes[outcome.job.id] = outcome
    return outcomes


def plain_trace(engine, job):
    """What a finished job's trace must be: that of a lone, unpruned pass over each choice's tokens."""
    return [
        [digest(row) for row in all_logits(engine, [*job.prompt, *choice.tokens[:-1]])[len(job.prompt) - 1 :]]
        for choice in job.choices
    ]


def prompt_tree(random, count, longest_branch):
    """Each prompt is a start of an earlier one, maybe empty or whole, and then some tokens of its own."""
    prompts = [np.empty(0, np.int32)]
    while len(prompts) <= count:
        parent = prompts[random.integers(len(prompts))]
        shared = random.choice([random.integers(len(parent) + 1), len(parent), len(parent) // 64 * 64])
        own = random.choice([0, 1, *random.integers(longest_branch, size=3)])
        if shared + own:
            prompts.append(np.r_[parent[:shared], random.integers(512, size=own)].astype(np.int32))
    return prompts[1:]


class Alarm:
    """An `on_progress` that acts once, so many calls after it was set."""

    def __init__(self):
        self.set(0, None)

    def set(self, calls, action):
        self._calls_left, self._action = calls, action

    def __call__(self):
        self._calls_left -= 1
        if not self._calls_left:
            self._action()


def interrupt():
    raise InterruptedError
