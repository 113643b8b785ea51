import json

import pytest

from haloq.api.wire.bodies import CHAT_URL, COMPLETIONS_URL, parse_body
from haloq.api.wire.errors import RequestError
from support.shared import fixture_path

USER = {"role": "user", "content": "Hi"}
PING = {"type": "function", "function": {"name": "ping"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "ping", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "pong"}


def chat(**fields):
    return parse_body(CHAT_URL, {"messages": [USER], **fields})


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stream": True}, "stream"),
        ({"mirostat": 2}, "mirostat"),
        ({"verbosity": "terse"}, "verbosity"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": 5, "max_completion_tokens": 6}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ""}, "stop[0]"),
        ({"stop": ["x"] * 17}, "stop"),
        ({"logit_bias": {"word": 1}}, "logit_bias.word"),
        ({"logit_bias": {"7": 101}}, "logit_bias.7"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"metadata": nested(5000)}, "metadata"),
        ({"think_level": 5, "reasoning_effort": "low"}, "think_level"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [PING, PING]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [PING], "tool_choice": "function"}, "tool_choice"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "cut \ud83d"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]"),
        ({"messages": [USER, RESULT]}, "messages[1].tool_call_id"),
        ({"messages": [USER, CALL, USER, RESULT]}, "messages"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}, USER]}, "messages[0].prefix"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, param):
    with pytest.raises(RequestError) as raised:
        chat(**fields)
    assert raised.value.param == param
    assert raised.value.message.startswith(f"{param}: ")


@pytest.mark.parametrize(
    ("url", "body", "param"),
    [
        ("/v1/embeddings", {}, "url"),
        (CHAT_URL, [], "body"),
        (CHAT_URL, {"prompt": "a"}, "messages"),
        (COMPLETIONS_URL, {"prompt": ["a", "b"]}, "prompt"),
        (COMPLETIONS_URL, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS_URL, {"prompt": "a", "best_of": 3}, "best_of"),
        (COMPLETIONS_URL, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_body_must_suit_its_url(url, body, param):
    with pytest.raises(RequestError) as raised:
        parse_body(url, body)
    assert raised.value.param == param


def test_nulls_and_fields_that_cannot_change_the_answer_are_ignored():
    assert chat(user="u", store=True, metadata={"a": 1}, stream=False, temperature=None, audio=None) == chat()


def test_usual_spellings_of_a_value_are_the_same():
    assert chat(stop="x", max_tokens=5.0) == chat(stop=["x"], max_tokens=5)
    assert parse_body(COMPLETIONS_URL, {"prompt": [[1, 2]]}).prompt == [1, 2]
    assert parse_body(COMPLETIONS_URL, {"prompt": ["a"]}).prompt == "a"


def test_what_deepseek_refuses_is_refused_unless_openai_clients_rely_on_it():
    accepted = set()
    for case in json.loads(fixture_path("chat/rejected.json").read_text()):
        try:
            parse_body(CHAT_URL, case["request"])
        except RequestError:
            continue
        accepted.add(case["name"])
    # The role there is `developer`. The other two are honoured by a grammar.
    assert accepted == {"unknown_role", "required_while_thinking", "json_object_without_the_word"}
