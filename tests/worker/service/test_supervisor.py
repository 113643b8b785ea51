from pathlib import Path

import pytest

from haloq.api.wire.errors import HaloqError
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.service import messages
from haloq.worker.service.engine_process import Exited
from haloq.worker.service.settings import WorkerSettings
from haloq.worker.service.supervisor import MOST_FAILED_LOADS, Supervisor
from haloq.worker.settings import EngineSettings

READY = messages.Ready(EngineInfo("f", "cpu", "", context=64, max_sequences=1, sweep_tokens=64))


def supervisor_after(*events):
    supervisor = Supervisor(WorkerSettings("redis://", EngineSettings(Path("m")), ("m",)))
    for event in events:
        supervisor.observe(event)
    return supervisor


def test_a_first_load_that_is_refused_ends_the_worker():
    with pytest.raises(HaloqError, match="no room"):
        supervisor_after(messages.Failed("no room", may_pass=True), Exited(1))


def test_a_later_load_waits_for_room_as_long_as_it_takes():
    refusals = [messages.Failed("no room", may_pass=True), Exited(1)] * 100
    assert supervisor_after(READY, Exited(0), *refusals).problem == "no room"
    assert supervisor_after(READY, Exited(0), *refusals, READY).problem is None


def test_a_model_that_no_longer_loads_ends_the_worker():
    with pytest.raises(HaloqError, match="gone"):
        supervisor_after(READY, Exited(0), *[messages.Failed("gone"), Exited(1)] * MOST_FAILED_LOADS)


def test_totals_go_on_over_a_restart_and_levels_do_not():
    report = messages.Report(Counters(decode_tokens=5, running_sequences=2), 0, 0, [])
    supervisor = supervisor_after(READY, report, Exited(-9), READY, report)
    assert (supervisor.counters["decode_tokens"], supervisor.counters["running_sequences"]) == (10, 2)
    assert supervisor.restarts == 1
