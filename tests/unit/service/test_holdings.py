import pytest

from haloq.api.store.leases import LeasedRequest
from haloq.api.store.records import PackedRequest
from haloq.api.wire.source import Request
from haloq.worker.memory.counters import EngineInfo
from haloq.worker.service.holdings import STRIKES_TO_FAIL, Holdings
from support.service import made_up_answer

ENGINE = EngineInfo("f", "cpu", "", context=4096, max_sequences=4, sweep_tokens=1000)


def leased(key, tokens=10, strikes=0, lease="batch:1:w"):
    return LeasedRequest(lease, str(key), PackedRequest.of(Request(str(key), "/", {})), 0.0, tokens, strikes)


def test_room_is_bounded_by_sequences_and_by_prompts_not_yet_begun():
    holdings = Holdings()
    assert holdings.room(ENGINE, 10**6) == (8, 2000, 10**6)
    holdings.add([leased(0, tokens=1500), leased(1, tokens=600)])
    assert len(holdings.take_for_engine()) == 2
    assert holdings.room(ENGINE, 10**6) is None
    holdings.note_begun(1)
    assert holdings.room(ENGINE, 10**6)[:2] == (6, 1400)
    assert holdings.room(ENGINE, 100) is None


def test_a_suspect_waits_for_an_empty_engine_and_has_it_alone():
    holdings = Holdings()
    holdings.add([leased(0)])
    (running,) = holdings.take_for_engine()
    holdings.add([leased(1), leased(2, strikes=2)])
    assert holdings.take_for_engine() == [] and holdings.room(ENGINE, 10**6) is None
    holdings.answer(running.ticket, made_up_answer(running)[1])
    assert [request.key for request in holdings.take_for_engine()] == ["2"]
    assert holdings.take_for_engine() == []


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_request_that_keeps_crashing_the_engine_fails_alone(culprit):
    holdings, crashes = Holdings(), 0
    holdings.add(leased(key) for key in range(4))
    while taken := holdings.take_for_engine():
        if str(culprit) in [request.key for request in taken]:
            crashes += 1
            holdings.hand_back("signal 11")
            holdings.add(request for request, _ in holdings.returned)
            holdings.returned.clear()
        else:
            for request in taken:
                holdings.answer(request.ticket, made_up_answer(request)[1])
    failures = {result.custom_id: result.failure and result.failure.code for _, result in holdings.answered}
    assert failures == {str(key): "engine_crashed" if key == culprit else None for key in range(4)}
    assert crashes == STRIKES_TO_FAIL


def test_a_clean_stop_blames_nobody():
    holdings = Holdings()
    holdings.add([leased(0, strikes=1)])
    holdings.take_for_engine()
    holdings.hand_back()
    assert [request.strikes for request, _ in holdings.returned] == [1]


def test_a_late_answer_for_a_lost_lease_is_dropped():
    holdings = Holdings()
    holdings.add([leased(0), leased(1, lease="batch:2:w")])
    lost, _ = holdings.take_for_engine()
    assert holdings.forget({"batch:1:w"}) == [lost.ticket]
    holdings.answer(lost.ticket, made_up_answer(lost)[1])
    assert not holdings.answered and holdings.leases == {"batch:2:w"}
