"""Measures haloq beside llama.cpp on a GPU, on the same file and in the same run.

Each engine makes two passes with other prompts, and the second counts. llama.cpp is tried with each of a
row's settings, and its best figure for each phase counts. A share is the least time that the GPU's limits
allow, over haloq's. Set HALOQ_PEER to a folder whose gpu/bin/ holds llama.cpp, or give --alone.
"""

import argparse
import gc
import json
import math
import os
import shlex
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.versus.jobs import LongDocumentsJob
from benchmarks.versus.programs import output_of, peer_program

from haloq.native import Type
from haloq.native._gpu import GpuBackend
from haloq.worker.devices import opening
from haloq.worker.engine.loading import open_engine
from haloq.worker.files.tensor_types import FLOAT_TYPES, WEIGHT_TYPES
from haloq.worker.settings import EngineSettings
from haloq.worker.tools.benchmark import random_jobs
from support.models import DEEP_V41, WIRED_ARCHITECTURES, kept_model, tiny_model


class Model(NamedTuple):
    architecture: str
    preset: str
    changes: dict

    def file(self, tiny):
        if tiny:
            return tiny_model(
                self.architecture, dialect="llama.cpp", weight_type=self.changes.get("weight_type")
            )
        return kept_model(self.architecture, self.preset, **self.changes)


DEEP = Model("deepseek41", "real", DEEP_V41)
SHALLOW = Model("deepseek41", "real-widths", {})
GRANITE = Model("granitemoe", "real", {})
FLASH_NEXT = Model("qwen4exp", "real", {"layers": 12, "expert_count": 128, "ngram_rows": 20_011})


class Row(NamedTuple):
    model: Model
    sequences: int
    prompt_tokens: int
    output_tokens: int
    targets: tuple[float, float] | None  # the ratios that prefill and decode aim for
    peer_settings: tuple[str, ...] = ("-b 4096 -ub 2048", "-b 4096 -ub 4096")
    expert_cache_bytes: int | None = None
    host_expert_cache_bytes: int | None = None


ROWS = {
    "deep-32k": Row(DEEP, 1, 32768, 16, (4, 1.5)),
    "deep-32": Row(DEEP, 32, 512, 32, (2, 3)),
    "deep-ram": Row(
        DEEP, 32, 128, 16, (2, 1.5), ("-b 4096 -ub 4096 --cpu-moe --moe-cache-mib 12000",), 12000 * 2**20
    ),
    # About 90% of the experts are in memory. Keep $HALOQ_CACHE on the disk to be measured.
    "shallow-disk": Row(SHALLOW, 16, 16, 16, None, (), 4300 * 2**20, 256 * 2**20),
    "qwen4exp-32k": Row(FLASH_NEXT, 1, 32768, 16, (1.5, 1.5)),
    "qwen4exp-32": Row(FLASH_NEXT, 32, 512, 32, (1.5, 1.5)),
    "granite-64": Row(GRANITE, 64, 128, 32, (1.2, 1)),
    "granite-8k": Row(GRANITE, 1, 8192, 32, (1.2, 1)),
}
JOB, JOB_TARGET = LongDocumentsJob(documents=8), 4


def _small_row(architecture, weight_type):
    model = Model(architecture, "real-widths", {"weight_type": weight_type})
    return Row(model, 32, 512, 32, (1, 1), ("-b 4096 -ub 4096",))


FAMILIES = {name: _small_row(name, "Q4_K") for name in WIRED_ARCHITECTURES}
TYPES = {name: _small_row("qwen3moe", name) for name in WEIGHT_TYPES if name not in FLOAT_TYPES}
ROWS |= FAMILIES | TYPES
GROUPS = {"families": FAMILIES, "types": TYPES}


class CountingBackend(GpuBackend):
    """Counts the multiplications of products with weights, and the time from a replay to its results."""

    multiplies = 0
    waiting_seconds = 0.0
    _replayed_at = None
    _last_step = ()

    def matmul(self, out, x, weight):
        self.multiplies += x.rows * weight.rows * weight.width
        super().matmul(out, x, weight)

    def matmuls(self, outs, x, weights):
        self.multiplies += sum(x.rows * weight.rows * weight.width for weight in weights)
        super().matmuls(outs, x, weights)

    def experts(self, out, *rest):
        self.multiplies += 3 * out.rows * out.width * rest[6]
        super().experts(out, *rest)

    def replay(self, graph):
        super().replay(graph)
        self._last_step = [*self._last_step, graph] if self._replayed_at else [graph]
        self._replayed_at = self._replayed_at or time.perf_counter()

    def seconds_of_last_step(self):
        """On the GPU, with no host between its graphs. This spoils the sequences' state."""
        self.start_timer()
        for graph in 5 * self._last_step:
            super().replay(graph)
        return self.stop_timer() / 5

    def download(self, tensor):
        values = super().download(tensor)
        if self._replayed_at:
            self.waiting_seconds += time.perf_counter() - self._replayed_at
            self._replayed_at = None
        return values


def memory_rate(backend):
    """Bytes read and written in a second."""
    target, source = (backend.allocate(2**28).view(Type.U8, 1, 2**28) for _ in range(2))
    seconds = []
    for _ in range(5):
        backend.start_timer()
        backend.copy([(target, source)])
        seconds.append(backend.stop_timer())
    return 2**29 / min(seconds)


def one_pass(engine, row, seed, by_kernel=False):
    """For each phase: its seconds, tokens, steps and counts, and perhaps those of each kernel."""
    backend, counters = engine.model.backend, engine.counters
    phases = {"prefill": Counter(), "decode": Counter()}

    def totals():
        names = (
            "sweeps",
            "decode_tokens",
            "expert_hits",
            "expert_transfer_bytes",
            "expert_read_bytes",
            "read_stall_seconds",
        )
        own = {
            "seconds": time.perf_counter(),
            "multiplies": backend.multiplies,
            "waiting": backend.waiting_seconds,
        }
        return own | {name: getattr(counters, name) for name in names}

    for job in random_jobs(
        engine, row.prompt_tokens, 2 if by_kernel else row.output_tokens, row.sequences, seed
    ):
        engine.submit(job)
    while not engine.idle:
        if by_kernel:
            backend.start_profile()
        before = totals()
        engine.step()
        made = {name: total - before[name] for name, total in totals().items()}
        phase = phases["prefill" if made["sweeps"] else "decode"]
        phase.update(made | {"steps": 1})
        for name, (count, seconds) in backend.stop_profile().items() if by_kernel else ():
            phase.update({(name, "launches"): count, (name, "seconds"): seconds})
    if table := engine.model.expert_table:
        hits = counters.expert_hits
        table.report()
        phases["decode"]["expert_hits"] += counters.expert_hits - hits
    phases["prefill"]["tokens"] = row.sequences * row.prompt_tokens
    phases["decode"]["tokens"] = phases["decode"]["decode_tokens"]
    return phases


def print_profile(phases):
    """Timing each kernel adds some microseconds to it."""
    for phase, counts in phases.items():
        names = sorted(
            {key[0] for key in counts if isinstance(key, tuple)}, key=lambda name: -counts[name, "seconds"]
        )
        each = (
            f"{name} {counts[name, 'launches']}x {1e3 * counts[name, 'seconds']:.2f}" for name in names[:20]
        )
        launches, seconds = (sum(counts[name, part] for name in names) for part in ("launches", "seconds"))
        print(f"  {phase}, {launches} launches in {1e3 * seconds:.1f} ms: {', '.join(each)}")


def ours(row, model, options):
    """For prefill and for decode: tokens a second, and the share of the limit."""
    sizes = {"context": row.prompt_tokens + row.output_tokens, "max_sequences": row.sequences}
    sizes |= {name: getattr(row, name) for name in ("expert_cache_bytes", "host_expert_cache_bytes")}
    settings = EngineSettings(model, uses_tokenizer=False, **sizes)
    started = time.perf_counter()
    with mock.patch.object(opening, "GpuBackend", CountingBackend), open_engine(settings) as engine:
        if engine.info.backend == "cpu":
            sys.exit(engine.info.backend_reason)
        print(
            f"  loaded in {time.perf_counter() - started:.1f} s; sweeps of {engine.info.sweep_tokens} tokens"
        )
        engine.model.backend.fuses_rows = not options.unfused
        one_pass(engine, row, seed=0)
        prefill, decode = one_pass(engine, row, seed=1).values()
        if not row.expert_cache_bytes:
            print(
                f"  the last step's kernels take {1e3 * engine.model.backend.seconds_of_last_step():.2f} ms"
            )
        if options.profile:
            print_profile(one_pass(engine, row, seed=2, by_kernel=True))
        layout, bytes_per_second = engine.model.layout, memory_rate(engine.model.backend)
    dense_bytes = sum(info.nbytes for name, info in layout.dense.items() if name != "token_embd")
    one_expert = sum(info.nbytes for info in next(iter(layout.experts.values()), ())) / max(
        layout.expert_count, 1
    )
    read_bytes = decode["steps"] * dense_bytes + decode["expert_hits"] * one_expert
    host_seconds = decode["seconds"] - decode["waiting"]
    step, host, disk = (
        1e3 * each / decode["steps"]
        for each in (decode["seconds"], host_seconds, decode["read_stall_seconds"])
    )
    bus_rate, disk_rate = (
        decode[f"expert_{kind}_bytes"] / decode["seconds"] / 1e9 for kind in ("transfer", "read")
    )
    print(f"  a step takes {step:.2f} ms, with {host:.2f} before the GPU starts and {disk:.2f} for reads")
    print(f"  memory can move {bytes_per_second / 1e12:.2f} TB/s", end="; ")
    print(f"the bus moved {bus_rate:.1f} GB/s, and the disk {disk_rate:.2f}")
    least_seconds = 2 * prefill["multiplies"] / (options.peak_tflops * 1e12), read_bytes / bytes_per_second
    return [
        (phase["tokens"] / phase["seconds"], least / phase["seconds"])
        for phase, least in zip((prefill, decode), least_seconds, strict=True)
    ]


def theirs(row, model, settings):
    context = row.sequences * math.ceil((row.prompt_tokens + row.output_tokens) / 256) * 256
    command = [peer_program("llama-batched-bench", "gpu"), "-m", model, "-c", context]
    passes = ",".join([str(row.sequences)] * (1 if row.expert_cache_bytes else 2))  # that one takes a minute
    command += ["-npp", row.prompt_tokens, "-ntg", row.output_tokens, "-npl", passes]
    try:
        output = output_of(
            [*command, "-ngl", 99, "-fa", "on", "--output-format", "jsonl", *shlex.split(settings)]
        )
    except SystemExit as failure:  # the other rows are still worth having
        print(f"  llama.cpp has no figure: {failure}")
        return 0, 0
    last = [json.loads(line) for line in output.splitlines() if line.startswith("{")][-1]
    print(f"  llama.cpp {settings}: {last['speed_pp']:.0f} / {last['speed_tg']:.1f}")
    return last["speed_pp"], last["speed_tg"]


def run_job(options):
    job, model, threads = JOB.shrunk() if options.tiny else JOB, DEEP.file(options.tiny), os.cpu_count()
    print(f"whole-job: {job}", flush=True)
    rate = job.ours(model, threads, [])["haloq"]()["job"]
    settings = () if options.alone else options.peer_settings or job.PEER_SETTINGS
    best = max((job.peer(model, threads, shlex.split(each))["job"] for each in settings), default=None)
    beside = f", llama.cpp {best:.1f}: {rate / best:.2f}x (target {JOB_TARGET}x)" if best else ""
    print(f"  haloq {rate:.1f}{beside}", flush=True)


def run_row(name, options):
    row, model = ROWS[name], ROWS[name].model.file(options.tiny)
    if options.tiny:
        row = row._replace(
            sequences=2,
            prompt_tokens=5,
            output_tokens=3,
            expert_cache_bytes=None,
            host_expert_cache_bytes=None,
        )
    print(
        f"{name}: {row.sequences} x ({row.prompt_tokens} + {row.output_tokens}) tokens; tokens a second",
        flush=True,
    )
    results = ours(row, model, options)
    gc.collect()  # the peer needs the GPU's memory
    peers = [
        theirs(row, model, each)
        for each in (() if options.alone else options.peer_settings or row.peer_settings)
    ]
    for index, (phase, (rate, share)) in enumerate(zip(("prefill", "decode"), results, strict=True)):
        best = max((rates[index] for rates in peers), default=None)
        beside = f", llama.cpp {best:.1f}: {rate / best:.2f}x" if best else ""
        beside += f" (target {row.targets[index]}x)" if best and row.targets else ""
        print(f"  {phase:8} haloq {rate:.1f}, {share:.0%} of the limit{beside}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = ["whole-job", *ROWS]  # the job comes first: an engine in this process keeps the GPU's lock
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join([*GROUPS, *known])}; or all")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, on tiny models")
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    parser.add_argument("--unfused", action="store_true", help="give each step on a row its own launch")
    parser.add_argument("--profile", action="store_true", help="also show each kernel's time, in ms")
    parser.add_argument("--peer-settings", action="append", help="try only these: --peer-settings='-ub 2048'")
    parser.add_argument(
        "--peak-tflops", type=float, default=790, help="of 16-bit products; an H100's by default"
    )
    options = parser.parse_args()
    wanted = {name for each in options.rows or known for name in GROUPS.get(each, [each])}
    if unknown := wanted - set(known):
        parser.error(f"there is no row {min(unknown)}")
    for name in filter(wanted.__contains__, known):
        run_row(name, options) if name in ROWS else run_job(options)


if __name__ == "__main__":
    main()
