"""What a request makes the engine's process hold is bounded, or the request is refused."""

import tracemalloc

import pytest

from haloq.api.store.records import PackedRequest, PackedResult, unpack_result, without_body
from haloq.api.wire.errors import RequestError
from haloq.api.wire.results import Result
from haloq.api.wire.source import ENDPOINTS, Request
from haloq.worker.engine.job import Outcome
from haloq.worker.engine.sampling import Drawn
from support.chat import prepare, tiny_frontend


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("asked", [{"logprobs": True, "top_logprobs": 20}, {"prompt": "Hi", "logprobs": 20}])
def test_a_response_is_packed_without_being_held_whole(asked):
    prepared = prepare(tiny_frontend("llama"), n=2, max_tokens=1000, ignore_eos=True, **asked)
    for answer in prepared.answers:
        for step in range(1000):
            top = [(300 + (step + rank) % 50, -rank / 8) for rank in range(20)]
            answer.accept(Drawn(token=top[0][0], logprob=0.0, masked_logprob=0.0, top=top, checksum=0))
    outcome = Outcome(prepared.job)
    whole, whole_bytes = peak_of(lambda: prepared.response(outcome, "model", "print"))
    packed, packed_bytes = peak_of(
        lambda: PackedResult.around(Result("a", 1, prepared.response(outcome, "model", "print", iter)))
    )
    assert unpack_result(packed.record, in_full=True).body == whole
    assert packed.tally() == Result("a", 1, whole).tally()
    assert packed_bytes < min(whole_bytes / 2, 3 * 2**20)
    assert prepared.logprobs_bytes == 2 * 1000 * (4 + 20 * 8)


def test_more_log_probabilities_than_the_limit_are_refused():
    asked = {"logprobs": True, "top_logprobs": 20, "max_tokens": 2048}
    prepare(tiny_frontend("llama"), n=12, **asked)
    with pytest.raises(RequestError, match="559104 log-probabilities, and the limit is 524288"):
        prepare(tiny_frontend("llama"), n=13, **asked)


@pytest.mark.parametrize(
    ("body", "label"),
    [({"prompt": [1000] * 500_000}, None), ({"messages": [{"role": "user"}] * 25_000}, {"a": 1, "body": 2})],
)
def test_a_huge_body_is_measured_and_named_without_being_parsed(body, label):
    packed = PackedRequest.of(Request("id", ENDPOINTS[1], body, 7, label))
    characters, peak_bytes = peak_of(lambda: packed.long_text_characters(10**6))
    assert characters > 10**6 and peak_bytes < 2 * 2**20
    assert without_body(packed.record) == Request("id", ENDPOINTS[1], {}, 7, label)


@pytest.mark.parametrize("architecture", ["deepseek41", "qwen35"])
def test_a_strict_tools_grammar_grows_as_its_schema_does(architecture):
    def grammar_characters(count):
        properties = {f"p{number}": {"type": "integer"} for number in range(count)}
        parameters = {"type": "object", "properties": properties, "additionalProperties": False}
        tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}
        answer = prepare(tiny_frontend(architecture), tools=[tool], max_tokens=1).answers[0]
        return sum(map(len, answer._rules.reply.grammars.values()))

    assert grammar_characters(100) < 11 * grammar_characters(10)
