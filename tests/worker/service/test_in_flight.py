import pytest

from haloq.api.store.leases import LeasedRequest
from haloq.api.store.records import PackedRequest
from haloq.api.wire.source import Request
from haloq.worker.memory.counters import EngineInfo
from haloq.worker.service.in_flight import STRIKES_TO_FAIL, InFlight
from support.service import made_up_answer

ENGINE = EngineInfo("f", "cpu", "", context=4096, max_sequences=4, sweep_tokens=1000)


def leased(key, tokens=10, strikes=0, lease="batch:1:w"):
    return LeasedRequest(lease, str(key), PackedRequest.of(Request(str(key), "/", {})), 0.0, tokens, strikes)


def test_room_is_bounded_by_sequences_and_by_prompts_not_yet_begun():
    in_flight = InFlight()
    assert in_flight.room(ENGINE, 10**6) == (8, 2000, 10**6)
    in_flight.add([leased(0, tokens=1500), leased(1, tokens=600)])
    assert len(in_flight.take_for_engine()) == 2
    assert in_flight.room(ENGINE, 10**6) is None
    in_flight.note_begun(1)
    assert in_flight.room(ENGINE, 10**6)[:2] == (6, 1400)
    assert in_flight.room(ENGINE, 100) is None


def test_a_suspect_waits_for_an_empty_engine_and_has_it_alone():
    in_flight = InFlight()
    in_flight.add([leased(0)])
    (running,) = in_flight.take_for_engine()
    in_flight.add([leased(1), leased(2, strikes=2)])
    assert in_flight.take_for_engine() == [] and in_flight.room(ENGINE, 10**6) is None
    in_flight.answer(running.ticket, made_up_answer(running)[1])
    assert [request.key for request in in_flight.take_for_engine()] == ["2"]
    assert in_flight.take_for_engine() == []


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_request_that_keeps_crashing_the_engine_fails_alone(culprit):
    in_flight, crashes = InFlight(), 0
    in_flight.add(leased(key) for key in range(4))
    while taken := in_flight.take_for_engine():
        if str(culprit) in [request.key for request in taken]:
            crashes += 1
            in_flight.hand_back("signal 11")
            in_flight.add(request for request, _ in in_flight.returned)
            in_flight.returned.clear()
        else:
            for request in taken:
                in_flight.answer(request.ticket, made_up_answer(request)[1])
    failures = {result.custom_id: result.failure and result.failure.code for _, result in in_flight.answered}
    assert failures == {str(key): "engine_crashed" if key == culprit else None for key in range(4)}
    assert crashes == STRIKES_TO_FAIL


def test_a_clean_stop_blames_nobody():
    in_flight = InFlight()
    in_flight.add([leased(0, strikes=1)])
    in_flight.take_for_engine()
    in_flight.hand_back()
    assert [request.strikes for request, _ in in_flight.returned] == [1]


def test_a_late_answer_for_a_lost_lease_is_dropped():
    in_flight = InFlight()
    in_flight.add([leased(0), leased(1, lease="batch:2:w")])
    lost, _ = in_flight.take_for_engine()
    assert in_flight.forget({"batch:1:w"}) == [lost.ticket]
    in_flight.answer(lost.ticket, made_up_answer(lost)[1])
    assert not in_flight.answered and in_flight.leases == {"batch:2:w"}
