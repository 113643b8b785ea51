"""Microseconds to choose one token on one core, and the host's share of a step. Run it on idle cores."""

import timeit

import numpy as np

from haloq.native import CpuBackend, Type
from haloq.worker.engine.job import Job
from haloq.worker.engine.sampler import Sampler
from haloq.worker.engine.sampling import Sampling
from haloq.worker.engine.sequence import Sequence
from haloq.worker.tools.benchmark import GreedyChoice

SETTINGS = {
    "greedy": Sampling(temperature=0),
    "temperature 1": Sampling(),
    "top_p 0.95": Sampling(top_p=0.95),
    "top_p 0.5": Sampling(top_p=0.5),
    "top_k 40": Sampling(top_k=40),
    "min_p 0.05": Sampling(min_p=0.05),
    "greedy with a penalty": Sampling(temperature=0, frequency_penalty=0.5),
    "greedy with 20 logprobs": Sampling(temperature=0, top_logprobs=20),
}
ROWS = 32


def microseconds(action):
    return min(timeit.repeat(action, number=3, repeat=15)) / 3 * 1e6


def sequence(sampling):
    choice = GreedyChoice(1)
    choice.sampling = sampling
    return Sequence(Job("", np.zeros(1, np.int32), 1, [choice]), choice)


def measure(backend, size):
    logits = backend.allocate(4 * ROWS * size).view(Type.F32, ROWS, size)
    backend.upload(logits, 3 * np.random.default_rng(0).standard_normal((ROWS, size), np.float32))
    sampler, times = Sampler(backend, size, ROWS), {}
    for name, sampling in SETTINGS.items():
        sampler.prepare([sequence(sampling) for _ in range(ROWS)])
        times[name] = microseconds(lambda: (sampler.launch(logits), backend.wait(backend.fence()))) / ROWS
    plain = [sequence(Sampling()) for _ in range(ROWS)]
    times[f"prepare {ROWS} rows"] = microseconds(lambda: sampler.prepare(plain))
    return times | {f"collect {ROWS} rows": microseconds(sampler.collect)}


if __name__ == "__main__":
    small, large = (measure(CpuBackend(1), size) for size in (49_152, 129_280))
    print(f"{'vocabulary':<24}{49_152:>8}{129_280:>8}")
    for name in small:
        print(f"{name:<24}{small[name]:8.0f}{large[name]:8.0f}")
