"""Microseconds to choose one token, beside an argmax and a sort. Run it on idle cores."""

import timeit

import numpy as np

from haloq.worker.engine.sampling import Picker, Sampling, log_probabilities, require_finite

SETTINGS = {
    "greedy": Sampling(temperature=0),
    "temperature 1": Sampling(),
    "top_p 0.95": Sampling(top_p=0.95),
    "top_p 0.5": Sampling(top_p=0.5),
    "top_k 40": Sampling(top_k=40),
    "min_p 0.05": Sampling(min_p=0.05),
    "greedy with a penalty": Sampling(temperature=0, frequency_penalty=0.5),
}


def microseconds(action):
    return min(timeit.repeat(action, number=200, repeat=3)) / 200 * 1e6


def measure(size):
    logits = 3 * np.random.default_rng(0).standard_normal(size, np.float32)
    times = {"argmax": microseconds(logits.argmax), "argsort": microseconds(logits.argsort)}
    for name, sampling in SETTINGS.items():
        sampler = Picker(sampling, 0, np.zeros(0, np.int32))

        def step(sampler=sampler):
            require_finite(logits)
            sampler.advance(sampler.pick(logits))

        times[name] = microseconds(step)
    return times | {"20 logprobs": microseconds(lambda: log_probabilities(logits, 0, 20))}


if __name__ == "__main__":
    small, large = measure(49_152), measure(129_280)
    print(f"{'vocabulary':<24}{49_152:>8}{129_280:>8}")
    for name in small:
        print(f"{name:<24}{small[name]:8.0f}{large[name]:8.0f}")
