"""Real processes against their plans, and under real limits."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from haloq.worker.memory.admission.watch import CALM_SECONDS
from haloq.worker.units import parse_size
from support.machine import GIB, MIB
from support.measured_batch import batch_command
from support.memory_cap import memory_cap
from support.models import real_sparse, tiny_model

BATCH = {"prompt_tokens": 120, "answer_tokens": 8, "sequences": 8, "max_sequences": 8}
# Takes so many MiB at 80 MiB a second, and holds them until its input ends.
NEIGHBOUR = """
import sys, time
held = []
for _ in range(int(sys.argv[1]) // 4):
    held.append(b"x" * 2**22)
    time.sleep(0.05)
print("full", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def usage_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("HALOQ_CACHE", str(tmp_path))


@pytest.fixture
def cap_of():
    with ExitStack() as stack:

        def make(limit_bytes):
            try:
                return stack.enter_context(memory_cap(limit_bytes))
            except OSError as error:
                pytest.skip(f"no cgroup can be made here: {error}")

        yield make


def large_model(architecture, expert_count):
    """Some hundred MiB of experts, so that Python's own memory is a small part."""
    return tiny_model(architecture, width=1024, feed_forward_width=1024, expert_count=expert_count)


def last_report(command):
    return json.loads(subprocess.check_output(command).splitlines()[-1])


@pytest.mark.parametrize(
    ("architecture", "experts"), [("granitemoe", 32), pytest.param("deepseek41", 64, marks=pytest.mark.slow)]
)
def test_peak_memory_is_just_inside_the_plan_while_the_subject_shifts(architecture, experts):
    model = large_model(architecture, experts)
    report = last_report(batch_command(model, available_bytes=448 * MIB, rounds=3, **BATCH))
    assert report["expert_misses"] > report["expert_slots"]
    assert 0.9 * report["planned_bytes"] <= report["peak_bytes"] <= report["planned_bytes"] < 448 * MIB
    assert report["oom_score_adj"] == 1000


@pytest.mark.parametrize("capped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_runs_with_just_enough_for_what_is_required(capped, cap_of):
    model, batch = tiny_model("deepseek41"), BATCH | {"max_sequences": None, "sequences": 3}
    refusal = subprocess.run(
        batch_command(model, available_bytes=MIB, **batch), capture_output=True, text=True
    )
    least = parse_size(re.search(r"needs (\S+) of memory", refusal.stderr)[1])
    command = batch_command(model, available_bytes=least, **batch)
    report = last_report(cap_of(least).wrap(command) if capped else command)
    assert (report["expert_slots"], report["ledger_bytes"]["saved_prefixes"]) == (2, 0)
    assert report["peak_bytes"] <= report["planned_bytes"]
    assert report["traces"] == last_report(batch_command(model, **batch))["traces"]


@pytest.mark.slow
def test_the_engine_gives_way_to_a_growing_process_and_grows_again(cap_of):
    model, cap = large_model("granitemoe", 48), cap_of(600 * MIB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    reports = []
    with subprocess.Popen(cap.wrap(batch_command(model, rounds=None, **BATCH)), **pipes) as engine:

        def slots_after_a_round():
            print(file=engine.stdin, flush=True)
            reports.append(json.loads(engine.stdout.readline()))
            return reports[-1]["expert_slots"]

        def work_for(seconds):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                slots_after_a_round()

        at_first = slots_after_a_round()
        with subprocess.Popen(cap.wrap([sys.executable, "-c", NEIGHBOUR, 320]), **pipes) as neighbour:
            work_for(6)
            assert neighbour.stdout.readline() == "full\n"
            assert slots_after_a_round() < at_first / 2
        work_for(CALM_SECONDS + 2)
        assert slots_after_a_round() >= 0.9 * at_first
    assert (engine.returncode, neighbour.returncode) == (0, 0)
    alone = subprocess.check_output(batch_command(model, rounds=len(reports), **BATCH)).splitlines()
    assert [report["traces"] for report in reports] == [json.loads(line)["traces"] for line in alone]


@pytest.mark.slow
def test_a_full_size_model_runs_a_small_batch_inside_its_plan(cap_of):
    """Holes read at no cost, so this says nothing about speed."""
    model = real_sparse("deepseek41")
    assert model.stat().st_size > 340 * GIB
    batch = {"prompt_tokens": 24, "answer_tokens": 4, "sequences": 2, "max_sequences": 2}
    report = last_report(cap_of(13 * GIB).wrap(batch_command(model, **batch)))
    print({name: value for name, value in report.items() if name != "traces"})
    assert report["expert_misses"] > 2 * report["expert_slots"]
    assert report["engram_reads"] > 0
    assert 0.9 * report["planned_bytes"] <= report["peak_bytes"] <= report["planned_bytes"]
