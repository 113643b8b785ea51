"""Measures haloq beside llama.cpp, on the same GGUF file and threads, in alternating runs.

The first round tries each of llama.cpp's settings, and later rounds repeat those that won a phase.
A ratio is haloq's median over the best median of llama.cpp. A share is the least time that the machine's
limits allow for the same operations, over haloq's time. Run this on an idle machine.
"""

import argparse
import json
import os
import shlex
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.versus.batches import Batch
from benchmarks.versus.jobs import Job
from benchmarks.versus.limits import Limits, measure_limits
from benchmarks.versus.profiles import describe, least_seconds
from benchmarks.versus.programs import output_of

from haloq.worker.files.folders import cache_folder
from haloq.worker.tools.synthetic.model import write_synthetic
from support.memory_cap import memory_cap
from support.models import WIRED_ARCHITECTURES, granite, smollm, tiny_model

PEER = "llama.cpp"
RESULT = (
    "  {phase:8} {ratio:5.2f}x (target {target}x), {share:.0%} of the limit: "
    "haloq {haloq:.1f}, {against} {theirs:.1f}"
)


class Row(NamedTuple):
    model: str
    work: Batch | Job
    targets: dict[str, float]  # the ratio that each phase aims for


ROWS = {
    "granite-32": Row("granite", Batch(32, 128, 32), {"prefill": 2, "decode": 1.5}),
    "granite-1": Row("granite", Batch(1, 128, 32), {"decode": 0.9}),
    "granite-capped": Row("granite", Batch(32, 128, 32, cap_bytes=1300 * 2**20), {"decode": 3}),
    "granite-8k": Row("granite", Batch(1, 8192, 4), {"prefill": 1.5}),
    "smollm-1": Row("smollm", Batch(1, 128, 32), {"prefill": 1, "decode": 1}),
    "smollm-32": Row("smollm", Batch(32, 128, 32), {"prefill": 1, "decode": 1}),
    "v41-prefill": Row("v41", Batch(1, 4096, 2), {"prefill": 3}),
    "v41-decode": Row("v41", Batch(16, 16, 16), {"decode": 2}),
    **{name: Row(name, Batch(16, 32, 16), {"prefill": 1, "decode": 1}) for name in WIRED_ARCHITECTURES},
    "whole-job": Row("granite", Job(documents=20, lone_requests=40), {"job": 2}),
}


def model_file(name, tiny):
    architecture = {"granite": "granitemoe", "smollm": "llama", "v41": "deepseek41"}.get(name, name)
    if tiny:
        return tiny_model(architecture, dialect="llama.cpp")
    if name in ("granite", "smollm"):
        return granite() if name == "granite" else smollm()
    path = cache_folder() / f"{name}-real-widths.gguf"
    if not path.exists():
        print(f"Writing {path} (up to 8.4 GiB)", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        weight_type = None if name == "v41" else "Q4_K"
        write_synthetic(path, architecture, "real-widths", dialect="llama.cpp", weight_type=weight_type)
    return path


def measure(row, work, model, options):
    """Each contestant's runs, as a list of rates by phase."""
    ours = work.ours(model, options.threads, shlex.split(options.haloq_options))
    peers = {
        f"{PEER} {settings}": partial(work.peer, model, options.threads, shlex.split(settings))
        for settings in options.peer_settings or work.PEER_SETTINGS
    }
    runs = {name: [] for name in ours | peers}
    contestants = ours | peers
    for _ in range(options.rounds):
        for name, run in contestants.items():
            runs[name].append(rates := run())
            shown = ", ".join(f"{phase} {rate:.1f}" for phase, rate in rates.items())
            print(f"  {name}: {shown} (load {os.getloadavg()[0]:.1f})", file=sys.stderr)
        winners = {best_of(peers, runs, phase) for phase in row.targets}
        contestants = ours | {name: run for name, run in peers.items() if name in winners}
    return runs


def median_rate(runs, phase):
    return median(rates[phase] for rates in runs)


def best_of(names, runs, phase):
    return max(names, key=lambda name: median_rate(runs[name], phase))


def profile_of(name, options):
    """From a run of its own, since counting takes time."""
    command = [sys.executable, __file__, name, "--profile", "--json", "--threads", options.threads]
    command += ["--tiny"] * options.tiny
    if not (cap_bytes := ROWS[name].work.cap_bytes):
        return json.loads(output_of(command))
    with memory_cap(cap_bytes) as cap:
        return json.loads(output_of(cap.wrap(command)))


def comparisons(row, work, runs, phases, limits):
    peers = [name for name in runs if name.startswith(PEER)]
    pairs = [(phase, best_of(peers, runs, phase), target) for phase, target in row.targets.items()]
    if "haloq, no cap" in runs:
        pairs.append(("whole", "haloq, no cap", 0.8))
    for phase, other, target in pairs:
        ours, theirs = median_rate(runs["haloq"], phase), median_rate(runs[other], phase)
        parts = [phase] if phase in phases else list(phases)
        amount = sum(map(work.amount, parts)) if phase == "whole" else work.amount(phase)
        yield {
            "phase": phase,
            "haloq": ours,
            "against": other,
            "theirs": theirs,
            "ratio": ours / theirs,
            "target": target,
            "share": ours * sum(least_seconds(phases[part], limits) for part in parts) / amount,
        }


def print_profile(phases, limits):
    for phase, operations in phases.items():
        print(f"  where {phase} spends {sum(work['seconds'] for work in operations.values()):.2f} s:")
        print("\n".join(describe(operations, limits)), flush=True)


def run_row(name, options):
    row, model = ROWS[name], model_file(ROWS[name].model, options.tiny)
    work = row.work.shrunk() if options.tiny else row.work
    if options.profile and options.json:
        print(json.dumps(work.profile(model, options.threads)))
        return
    limits = measure_limits(options.threads, model)
    print(f"{name}, {options.threads} threads: {work}\n  limits: {limits}", flush=True)
    phases = profile_of(name, options)
    if not options.profile:
        runs = measure(row, work, model, options)
        limits = Limits(*map(max, limits, measure_limits(options.threads, model)))
        print(f"  limits, the better of before and after: {limits}")
        for result in comparisons(row, work, runs, phases, limits):
            print(RESULT.format(**result))
    print_profile(phases, limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peer-settings", action="append", help="try only these: --peer-settings='-fa on'")
    parser.add_argument("--haloq-options", default="", help="add these: --haloq-options='--exact'")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, on tiny models")
    parser.add_argument("--profile", action="store_true", help="only show where haloq spends its time")
    parser.add_argument("--json", action="store_true", help="with --profile: the raw counts, and no cap")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    for name in options.rows or ROWS:
        run_row(name, options)


if __name__ == "__main__":
    main()
