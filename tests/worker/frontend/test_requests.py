"""Request fields on the real engine and a real model."""

import json
import math
from collections import Counter

import jsonschema
import pytest

from haloq.worker.engine.loading import open_engine
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.settings import EngineSettings
from support import chat
from support.models import smollm, tiny_model

COUNTING = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def ask():
    frontend = Frontend(smollm(), 1024)
    with open_engine(EngineSettings(smollm(), context=1024)) as engine:
        yield lambda *bodies: chat.ask(engine, frontend, *bodies)


def question(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def texts(responses):
    return [choice["text"] for response in responses for choice in response["choices"]]


def test_a_chat_is_answered_and_ends_by_itself(ask):
    (response,) = ask(question("What is the capital of France?", temperature=0, max_tokens=60))
    assert "Paris" in response["choices"][0]["message"]["content"]
    assert response["choices"][0]["finish_reason"] == "stop"


def test_stop_and_bias_change_the_greedy_answer(ask):
    five = str(Frontend(smollm()).tokenizer.encode("5")[0])
    plain, stopped, biased = texts(
        ask(COUNTING, COUNTING | {"stop": ", 7"}, COUNTING | {"logit_bias": {five: -100}})
    )
    assert (plain, stopped) == (" 5, 6, 7, 8,", " 5, 6")
    assert "5" not in biased


@pytest.mark.parametrize("penalty", ["frequency_penalty", "repetition_penalty"])
def test_a_penalty_breaks_a_loop(ask, penalty):
    loop = {"prompt": "the cat " * 5 + "the", "temperature": 0, "max_tokens": 12}
    plain, penalised = texts(ask(loop, loop | {penalty: 2}))
    assert plain.count("cat") > penalised.count("cat")


def test_many_choices_follow_the_reported_probabilities(ask):
    body = {"prompt": "My favourite colour is", "max_tokens": 1, "n": 128, "top_k": 4, "logprobs": 4}
    responses = ask(*(body | {"seed": seed} for seed in range(4)))
    weights = {
        token: math.exp(value)
        for token, value in responses[0]["choices"][0]["logprobs"]["top_logprobs"][0].items()
    }
    counts = Counter(texts(responses))
    assert counts.keys() == weights.keys()
    for token, count in counts.items():
        assert count / 512 == pytest.approx(weights[token] / sum(weights.values()), abs=0.08)


def test_a_seed_gives_the_same_answer_and_logprobs_alone_and_in_a_batch(ask):
    body = question(
        "Write a line about the sea.", seed=7, top_p=0.9, max_tokens=12, logprobs=True, top_logprobs=2
    )
    (alone,) = ask(body)
    _, together, other = ask(COUNTING, body | {"n": 3}, body | {"seed": 8})
    assert together["choices"][0] == alone["choices"][0]
    assert len({choice["message"]["content"] for choice in together["choices"] + other["choices"]}) > 2


def test_answers_meet_their_schema(ask):
    properties = {
        "city": {"type": "string", "maxLength": 20},
        "share": {"type": "number", "minimum": 0.1, "maximum": 0.2},
        "founded": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": ["old", "large"]}, "maxItems": 2},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    (response,) = ask(
        question("Describe Paris in JSON.", response_format=response_format, n=6, max_tokens=150)
    )
    for choice in response["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(
            json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
        )


@pytest.mark.parametrize("architecture", ["deepseek41", "deepseek4"])
def test_deepseek_reasons_within_its_budget_and_then_answers_or_calls(architecture):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 2]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    tool = {"type": "function", "function": {"name": "count", "parameters": schema, "strict": True}}
    body = question("Count.", reasoning_budget=6, max_tokens=400)
    with open_engine(EngineSettings(tiny_model(architecture), context=4096)) as engine:
        answered, called = chat.ask(
            engine,
            chat.tiny_frontend(architecture),
            body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            body | {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False},
        )
    assert 0 < answered["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 7
    jsonschema.validate(json.loads(answered["choices"][0]["message"]["content"]), schema)
    (call,) = called["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), schema)
