import json
import math
import pickle

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from haloq.api.wire.errors import RequestError
from haloq.worker.errors import ModelError
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.tokenizer import Marker
from support.chat import SUBMITTED_AT, noise, prepare, respond, scripted, tiny_frontend
from support.models import tiny_model
from support.sampling import feed


@pytest.fixture
def frontend():
    return tiny_frontend("llama")


def first(frontend, script, **body):
    return respond(prepare(frontend, **body), scripted(frontend, *script))["choices"][0]


def test_a_chat_response_has_openais_shape_and_usage(frontend):
    prepared = prepare(frontend, n=2, logprobs=True, top_logprobs=3)
    response = ChatCompletion.model_validate(respond(prepared, scripted(frontend, "né 🌊")))
    written = len(frontend.tokenizer.encode("né 🌊"))
    assert (response.created, response.model, response.system_fingerprint) == (SUBMITTED_AT, "model", "print")
    assert response.usage.completion_tokens == 2 * (written + 1)
    assert response.usage.total_tokens == len(prepared.job.prompt) + 2 * (written + 1)
    for index, choice in enumerate(response.choices):
        assert (choice.index, choice.message.content, choice.finish_reason) == (index, "né 🌊", "stop")
        assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "né 🌊"
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_a_completion_has_offsets_and_distinct_names_for_parts_of_characters(frontend):
    response = respond(prepare(frontend, prompt="a", logprobs=2), scripted(frontend, "🌊~"))
    choice = Completion.model_validate(response).choices[0]
    assert choice.text == "🌊~"
    assert (choice.logprobs.tokens[0], choice.logprobs.tokens[-1]) == ("bytes:\\xf0", "~")
    assert (choice.logprobs.text_offset[0], choice.logprobs.text_offset[-1]) == (0, 1)


def test_echo_repeats_the_prompt(frontend):
    assert first(frontend, [" two"], prompt="one", echo=True)["text"] == "one two"
    assert first(frontend, [" two"], prompt=frontend.tokenizer.encode("one"), echo=True)["text"] == "one two"


def test_logprobs_are_the_models_own_whatever_the_sampling(frontend):
    logits = noise(frontend)([])
    body = {
        "max_tokens": 1,
        "logprobs": True,
        "top_logprobs": 5,
        "temperature": 0.3,
        "logit_bias": {"70": 100},
    }
    (entry,) = respond(prepare(frontend, **body), noise(frontend))["choices"][0]["logprobs"]["content"]
    expected = logits.astype(float) - math.log(np.exp(logits.astype(float)).sum())
    assert entry["logprob"] == pytest.approx(expected[70], abs=1e-5)
    assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(
        np.sort(expected)[:-6:-1], abs=1e-5
    )


@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("o, t", "one, tw"),
        (["two, three", "o,"], "one, tw"),
        ("one", ""),
        ("🌊", "one, two, three "),
        ("x", None),
    ],
)
def test_the_stop_string_that_completes_first_ends_the_answer(frontend, stop, content):
    text = "one, two, three 🌊!"
    choice = first(frontend, [text], stop=stop, logprobs=True)
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        text if content is None else content,
        "stop",
    )
    tokens = [bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]]
    kept = choice["message"]["content"].encode()
    assert b"".join(tokens).startswith(kept)
    assert not tokens or len(b"".join(tokens[:-1])) < len(kept)


def test_the_token_limit_ends_an_answer_even_inside_a_character(frontend):
    choice = first(frontend, ["🌊"], max_tokens=1)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("\ufffd", "length")


def test_control_tokens_are_not_content_and_ignore_eos_runs_to_the_limit(frontend):
    response = respond(
        prepare(frontend, max_tokens=9, ignore_eos=True), scripted(frontend, "a", Marker("<|im_start|>"), "b")
    )
    assert (response["choices"][0]["message"]["content"], response["usage"]["completion_tokens"]) == ("ab", 9)


def test_answers_depend_on_the_seed_and_the_choice_alone(frontend):
    def texts(seed, **body):
        prepared = prepare(frontend, seed, max_tokens=12, **body)
        return [choice["message"]["content"] for choice in respond(prepared, noise(frontend))["choices"]]

    three = texts(1, n=3)
    assert len(set(three)) == 3
    assert texts(1) == three[:1] != texts(2)


def test_the_bodys_seed_beats_the_submissions(frontend):
    def identity(seed, **body):
        body = {"prompt": "a", **body}
        return frontend.prepare(
            f"id{seed}", "/v1/completions", body, seed=seed, submitted_at=seed
        ).job.identity

    assert identity(1) != identity(2)
    assert frontend.prepare(
        "a", "/v1/completions", {"prompt": "a", "seed": 0}, seed=1, submitted_at=1
    ).job.identity == (
        frontend.prepare(
            "b", "/v1/completions", {"prompt": "a", "seed": 0}, seed=2, submitted_at=2
        ).job.identity
    )
    changes = [{}, {"prompt": "b"}, {"stop": "x"}, {"n": 2}, {"logprobs": 0}, {"top_k": 3}, {"max_tokens": 3}]
    assert len({identity(1, **change) for change in changes}) == len(changes)


@pytest.mark.parametrize("architecture", ["llama", "deepseek41"])
def test_a_replayed_answer_goes_on_as_the_first_did(architecture):
    frontend = tiny_frontend(architecture)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 4, "maxItems": 4}
    body = {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "frequency_penalty": 0.7,
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_budget": 5,
    }
    logits_after = noise(frontend)
    whole = prepare(frontend, **body)
    (choice,) = whole.job.choices
    records = []
    while not choice.finished:
        feed(whole.job, choice, logits_after(choice.tokens))
        records.append(choice.record())
    for record in records:
        resumed = prepare(frontend, **body)
        resumed.job.choices[0].replay(json.loads(json.dumps(record)))
        assert respond(resumed, logits_after) == respond(whole, logits_after)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_fails_the_request(frontend, value):
    logits = noise(frontend)([])
    logits[77] = value
    with pytest.raises(RequestError, match="not finite"):
        respond(prepare(frontend, temperature=0), lambda _: logits)


def test_a_request_past_the_context_fails_with_the_numbers():
    frontend = tiny_frontend("llama", 100)
    assert prepare(frontend, prompt=[9] * 90, max_tokens=10).job.max_tokens == 10
    with pytest.raises(RequestError, match=r"90 tokens.* 11, 101 in all.* 100 tokens") as raised:
        prepare(frontend, prompt=[9] * 90, max_tokens=11)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.needed_tokens) == ("context_length_exceeded", 101)
    with pytest.raises(RequestError, match=r"100 tokens.*at least 1"):
        prepare(frontend, prompt=[9] * 100)


def test_the_default_limit_shrinks_to_fit():
    assert prepare(tiny_frontend("llama")).job.max_tokens == 2048
    assert prepare(tiny_frontend("llama"), prompt="a").job.max_tokens == 16
    job = prepare(tiny_frontend("llama", 100)).job
    assert len(job.prompt) + job.max_tokens == 100


def test_a_huge_prompt_is_refused_on_a_sample(frontend):
    with pytest.raises(RequestError, match=r"50000000 characters, about \d+ tokens.* 8192"):
        prepare(frontend, prompt="word " * 10_000_000)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(ModelError, match=r"8192.*9000"):
        Frontend(tiny_model("llama"), 9000)


@pytest.mark.parametrize(
    ("body", "param"),
    [({"prompt": []}, "prompt"), ({"prompt": [-1]}, "prompt"), ({"logit_bias": {"512": 1}}, "logit_bias")],
)
def test_tokens_must_be_the_models(frontend, body, param):
    with pytest.raises(RequestError) as raised:
        prepare(frontend, **body)
    assert raised.value.param == param


@pytest.mark.parametrize("architecture", ["llama", "deepseek41", "deepseek4"])
def test_an_image_fails_by_name(architecture):
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    with pytest.raises(RequestError, match="no vision"):
        prepare(tiny_frontend(architecture), messages=[message])
