import time
from dataclasses import asdict

import pytest

from haloq.api.wire.results import Failure, Result
from haloq.api.wire.status import Worker
from haloq.monitoring.work import Vitals, WorkMetrics
from haloq.worker.memory.counters import Counters
from support.monitoring import values_of


def metrics_of(state="working", problem=None, silent_seconds=0, loop_seconds=0, counters=None):
    counters = asdict(Counters()) | {"engine_restarts": 0} | (counters or {})
    worker, now = Worker("w", ["m"], state, 0.0, problem=problem, counters=counters), time.monotonic()
    pid = None if state == "unloaded" else 77
    return WorkMetrics(Vitals(worker, pid, now - silent_seconds, now - loop_seconds), stall_seconds=600)


@pytest.mark.parametrize(
    ("situation", "healthy", "ready"),
    [
        ({}, True, True),
        ({"silent_seconds": 90}, False, False),
        ({"state": "idle", "silent_seconds": 90}, False, False),
        ({"state": "loading", "silent_seconds": 90}, True, False),
        ({"state": "loading", "problem": "the engine ended"}, False, False),
        ({"state": "unloaded", "silent_seconds": 9000}, True, True),
        ({"state": "unloaded", "loop_seconds": 90}, False, False),
    ],
)
def test_health_follows_progress(situation, healthy, ready):
    metrics = metrics_of(**situation)
    assert (not metrics.why_unhealthy(), not metrics.why_unready()) == (healthy, ready)
    assert values_of(metrics.collect())["haloq_worker_healthy"] == healthy


def test_every_counter_of_the_engine_is_exported():
    names = sorted(asdict(Counters()).keys() - {"ledger_bytes", "loaded_share", "progress"})
    marks = {name: 1000 + index for index, name in enumerate(names)}
    values = set(values_of(metrics_of(counters=marks).collect()).values())
    assert [name for name, mark in marks.items() if mark not in values] == []


def test_outcomes_are_bounded_and_durations_reach_hours():
    metrics = metrics_of()
    before = values_of(metrics.collect())
    for status_code in (400, 400, 500):
        metrics.count(Result("a", 1, failure=Failure("any code", "", status_code=status_code)), -1, 3 * 3600)
    metrics.count(Result("b", 2, {"choices": [{"finish_reason": "length"}]}), 90 * 3600, 1)
    after = values_of(metrics.collect())
    assert after.keys() == before.keys()
    outcomes = ["succeeded", "cut_off", "refused", "failed"]
    assert [after[f"haloq_requests_total:{outcome}"] for outcome in outcomes] == [0, 1, 2, 1]
    assert [after[f"haloq_request_duration_seconds_bucket:{hours * 3600.0}"] for hours in (2, 4)] == [1, 4]
    assert [after[f"haloq_request_wait_seconds_bucket:{hours * 3600.0}"] for hours in (48, 96)] == [3, 4]
