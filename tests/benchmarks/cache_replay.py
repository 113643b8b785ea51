"""Replays routing through the expert cache's policy, beside LRU and the offline optimum.

The figure is the share of decode's visits to an expert that need no read, after the first quarter.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from haloq.worker.frontend.frontend import Frontend
from haloq.worker.memory.experts.cache import ExpertCache
from support.cache_replay import lru_misses, optimal_misses, policy_misses
from support.engines import engine_for, finish
from support.models import granite
from support.routing import PUBLISHED_LRU, PUBLISHED_PINNED, Routing, Visit

TOPICS = ["tides", "inflation", "vaccines", "chess", "volcanoes", "jazz", "compilers", "bread"]
TASKS = [
    "Explain {} to a child.",
    "Write a Python class that stores facts about {}.",
    "Schreibe ein Gedicht zum Thema {}.",
    "List ten exam questions about {}, as JSON.",
]


def granite_visits(sequences, requests):
    """Real routing, on prompts whose kind changes three times."""
    visits, stream = [], ExpertCache.stream

    def recording(cache, layer, experts, pair_counts, in_order, sweep):
        visits.append(Visit(layer, experts, pair_counts, sweep))
        return stream(cache, layer, experts, pair_counts, in_order, sweep)

    frontend, jobs = Frontend(granite(), 256), []
    for number in range(requests):
        content = TASKS[number * len(TASKS) // requests].format(TOPICS[number % len(TOPICS)])
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 48}
        jobs.append(
            frontend.prepare(str(number), "/v1/chat/completions", body, seed=number, submitted_at=0).job
        )
    ExpertCache.stream = recording
    with engine_for(granite(), context=256, max_sequences=sequences, threads=None) as engine:
        finish(engine, *jobs)
    ExpertCache.stream = stream
    return visits


def skewed_visits(sequences, answer_tokens, waves):
    """Each wave sweeps its 2K prompts and then answers them. The subjects change with each."""
    routing, visits = Routing(), []
    for wave in range(waves):
        subject_of = {(wave, each): (wave + each % 2) % 4 for each in range(sequences)}
        for subject in set(subject_of.values()):
            visits += [routing.sweep(layer, {subject: 1024 * sequences}) for layer in range(routing.layers)]
        for _ in range(answer_tokens):
            visits += routing.step(subject_of)
    return visits


def hit_rate(visits, misses):
    counted = np.array([not visit.sweep for visit in visits])
    counted[: len(visits) // 4] = False
    return 1 - misses[counted].sum() / np.array([len(visit.experts) for visit in visits])[counted].sum()


def compare(name, visits, layers, experts, used, slots):
    policies = (
        lru_misses(visits, experts, slots),
        policy_misses(visits, layers, experts, used, slots),
        optimal_misses(visits, layers, experts, slots),
    )
    rates = " | ".join(f"{hit_rate(visits, misses):.1%}" for misses in policies)
    print(f"| {name} | {slots:,} of {layers * experts:,} | {rates} |", flush=True)


def show_calibration():
    routing = Routing()
    visits = [visit for name in range(16) for _ in range(215) for visit in routing.step({name: name // 4})]
    keys = np.concatenate([visit.experts + visit.layer * routing.experts for visit in visits])
    pinned = np.sort(np.bincount(keys))[::-1].cumsum() / len(keys)
    for slots in PUBLISHED_LRU:
        lru = hit_rate(visits, lru_misses(visits, routing.experts, slots))
        print(
            f"{slots:,} slots: pinned {pinned[slots]:.1%} (published {PUBLISHED_PINNED[slots]:.1%}), "
            f"LRU {lru:.1%} (published {PUBLISHED_LRU[slots]:.1%})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routing", choices=["granite", "skewed"])
    routing = parser.parse_args().routing
    print("| Routing | Slots | LRU | haloq | Optimum |\n| --- | ---: | ---: | ---: | ---: |")
    if routing == "granite":
        for sequences, requests in ((1, 8), (8, 32), (32, 64)):
            visits = granite_visits(sequences, requests)
            for slots in (256, 512):
                compare(f"Granite, {sequences} at once", visits, 24, 32, 8, slots)
    else:
        for sequences, answer_tokens, waves in ((1, 200, 6), (16, 100, 4), (64, 60, 4)):
            compare(
                f"Skewed, {sequences} at once",
                skewed_visits(sequences, answer_tokens, waves),
                40,
                384,
                6,
                9600,
            )
        show_calibration()


if __name__ == "__main__":
    main()
