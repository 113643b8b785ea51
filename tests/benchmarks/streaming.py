"""Measures streaming on a synthetic DeepSeek V4.1: how well reads hide, and what more questions cost.

Run this on an idle machine, with $HALOQ_CACHE on the disk that is to be measured.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

from haloq.native import CpuBackend
from haloq.worker.engine.job import Job
from haloq.worker.files.folders import cache_folder
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.cache import ExpertCache
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from haloq.worker.tools.benchmark import GreedyChoice
from haloq.worker.tools.synthetic.model import write_synthetic
from support.engines import engine_for, finish, random_tokens
from support.page_cache import kernel_read_bytes

SIZES = {"width": 1024, "feed_forward_width": 1024, "expert_count": 192, "experts_used": 6}
CACHED_SHARE = 0.4
ROUNDS = 5


def seconds_of(engine, prompts, answer_tokens):
    jobs = [
        Job(str(number), prompt, answer_tokens, [GreedyChoice(answer_tokens)])
        for number, prompt in enumerate(prompts)
    ]
    started = time.perf_counter()
    finish(engine, *jobs)
    return time.perf_counter() - started


def read_rate(layout, cache_bytes):
    """Of sweeps through the cache that compute nothing."""
    counters, experts = Counters(), np.arange(layout.expert_count)
    cache = ExpertCache(CpuBackend(1), layout, cache_bytes, counters, None)

    def rate():
        started, before = time.perf_counter(), counters.expert_read_bytes
        for layer in layout.experts:
            cache.read_ahead(layer + 1, 4096)
            list(cache.stream(layer, experts, np.full(len(experts), 128), in_order=True, sweep=True))
        return (counters.expert_read_bytes - before) / (time.perf_counter() - started)

    rate()  # touches the slots
    return rate


def overlap(model, layout, cache_bytes, tokens):
    """Pruning is off, so that every layer has the same work."""
    settings = {"context": 4096, "sweep_tokens": 4096, "threads": None}
    rate, rows = read_rate(layout, cache_bytes), []
    with (
        engine_for(model, **settings) as resident,
        engine_for(model, expert_cache_bytes=cache_bytes, **settings) as streamed,
    ):
        resident.model.pruning = streamed.model.pruning = False
        counters = streamed.counters
        for seed in range(ROUNDS + 1):
            prompts = [random_tokens(seed, tokens)]
            compute = seconds_of(resident, prompts, 1)
            before, kernel_before = (
                counters.expert_read_bytes + counters.engram_read_bytes,
                kernel_read_bytes(),
            )
            both = seconds_of(streamed, prompts, 1)
            counted = counters.expert_read_bytes + counters.engram_read_bytes - before
            rows.append((compute, both, counted, kernel_read_bytes() - kernel_before, counted / rate()))
    compute, both, counted, kernel, reads = map(median, zip(*rows[1:], strict=True))
    print(
        f"{tokens} tokens: compute {compute:.3f} s, reads {reads:.3f} s, together {both:.3f} s, "
        f"{both / max(compute, reads):.2f}x the larger. {counted:,} bytes counted, {kernel:,} by the kernel."
    )


def questions(model, cache_bytes):
    settings = {"context": 17_000, "sweep_tokens": None, "max_sequences": None, "threads": None}
    seconds = {}
    with engine_for(model, expert_cache_bytes=cache_bytes, **settings) as engine:
        seconds_of(engine, [random_tokens(0, 2048)], 8)
        for count in (1, 10):
            document = random_tokens(count, 16_384)
            prompts = [np.concatenate([document, random_tokens([count, each], 24)]) for each in range(count)]
            seconds[count] = seconds_of(engine, prompts, 32)
    print(f"One question {seconds[1]:.2f} s, ten {seconds[10]:.2f} s: {seconds[10] / seconds[1]:.2f}x.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overlap", "questions"])
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[96, 128, 192, 256], help="of a sweep, for overlap"
    )
    arguments = parser.parse_args()
    model = cache_folder() / "benchmarks" / "streaming-deepseek41.gguf"
    if not model.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        write_synthetic(model, "deepseek41", context_length=32_768, **SIZES)
    layout = read_layout(open_gguf(model))
    cache_bytes = int(Geometry(layout).resident_bytes * CACHED_SHARE)
    if arguments.what == "questions":
        questions(model, cache_bytes)
    else:
        for tokens in arguments.tokens:
            overlap(model, layout, cache_bytes, tokens)


if __name__ == "__main__":
    main()
