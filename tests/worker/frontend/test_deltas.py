"""A stream adds up to the plain answer, as OpenAI's client puts it together, also if deltas are lost."""

import json
from random import Random

import pytest
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from haloq.api.http.chunks import Chunks
from haloq.api.http.response_events import ResponseEvents
from haloq.api.wire.deltas import SCORE_COLUMNS, Delta, Transcript
from haloq.api.wire.endpoints import RESPONSES_URL
from haloq.api.wire.responses_output import as_completion
from haloq.worker.frontend.tagged.markup import END_THINK, THINK
from support.chat import SUBMITTED_AT, feed, prepare, respond, scripted, tiny_frontend
from support.tool_calls import ARGUMENTS, PARAMETERS, tool, written_call

FAMILIES = ["deepseek41", "qwen3", "qwen35", "glm5-next"]
PIECES = ["a", "b", "e", "é", "🌊", " ", "\n", "<", "```", "{", THINK, END_THINK]


def streamed(prepared, script, events, loss=0.0):
    """The events while the answer was written, those after its end, and the plain answer."""
    (answer,), transcript, chance = prepared.answers, Transcript(), Random(0)
    early = list(events.begin(prepared.head("model", "print")))
    while not answer.finished:
        feed(prepared.job, answer, script(answer.tokens))
        for delta in [Delta(*each) for each in json.loads(json.dumps(list(prepared.deltas())))]:
            if chance.random() >= loss:
                new = transcript.add(delta)
                assert new == delta or loss
                assert transcript.add(delta) is None
                early += events.add(new) if new else []
    whole = respond(prepared, script)
    rest = transcript.complete(as_completion(whole)["choices"][0])
    late = [*(event for delta in rest for event in events.add(delta)), *events.end(whole)]
    return decoded(early), decoded(late), whole


def decoded(events):
    return [json.loads(text.partition("data: ")[2]) for text in events if "[DONE]" not in text]


def assert_adds_up(chunks, whole):
    (choice,), pieces = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    for name in SCORE_COLUMNS if "text" in choice else ("content", "reasoning_content"):
        scores = [entry for piece in pieces for entry in (piece["logprobs"] or {}).get(name, [])]
        assert scores == (choice["logprobs"] or {}).get(name, [])
    if "text" in choice:
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        return
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    joined = state.current_completion_snapshot.choices[0].message.to_dict()
    for name in ("content", "reasoning_content"):
        assert joined.get(name, "") == (choice["message"].get(name) or "")
    assert list(map(named, joined["tool_calls"] or [])) == list(
        map(named, choice["message"].get("tool_calls", []))
    )


def named(call):
    return call["id"], call["type"], call["function"]["name"], call["function"]["arguments"]


@pytest.mark.parametrize("seeds", [8, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "body",
    [
        {"stop": ["e\n", "é<x"], "tools": [tool()], "reasoning_budget": 9, "logprobs": True},
        {"stop": ["ab", "<think>a"], "reasoning_effort": "none", "logprobs": True, "top_logprobs": 1},
        {"include_reasoning": False, "reasoning_budget": 4, "logprobs": True},
        {"messages": [{"role": "assistant", "content": "So"}], "echo": True},
        {"response_format": {"type": "json_object"}, "reasoning_effort": "none"},
        {"prompt": "x", "echo": True, "stop": "\n\n"},
        {"prompt": "x", "logprobs": 1, "stop": ["b<think>e", "🌊a"]},
    ],
)
@pytest.mark.parametrize("architecture", ["deepseek41", "qwen3"])
def test_any_text_adds_up(architecture, body, seeds):
    frontend = tiny_frontend(architecture)
    for seed in range(seeds):
        call = written_call(architecture, "weather", {"zip": "1"}) * (seed % 2)
        script = scripted(frontend, *Random(seed).choices(PIECES, k=20), *call)
        prepared = prepare(frontend, temperature=0, max_tokens=30 + 7 * (seed % 16), **body)
        early, late, whole = streamed(prepared, script, Chunks(1, False), loss=0.1 * (seed % 3 == 2))
        assert_adds_up(early + late, whole)


@pytest.mark.parametrize("every", [97, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_calls_come_piece_by_piece_wherever_they_are_cut_off(architecture, strict, every):
    frontend, arguments = tiny_frontend(architecture), ARGUMENTS | {"note": "None of these"}
    arguments = {key: arguments[key] for key in ("city", "days", "hours")} if strict else arguments
    second = ["\n" * (architecture != "glm5-next"), *written_call(architecture, "weather", {"note": None})]
    more = [] if strict or architecture == "deepseek41" else second
    script = scripted(frontend, "So `", *written_call(architecture, "weather", arguments), *more)
    tools = [tool(strict=strict, parameters=PARAMETERS | {"required": []})]
    body = {"tools": tools, "reasoning_effort": "none", "temperature": 0}
    early, late, whole = streamed(prepare(frontend, **body), script, Chunks(1, False))
    assert_adds_up(early + late, whole)
    assert json.loads(whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == arguments
    calls = [call for chunk in early for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert len(late) == 1 and not any("Zoë's" in call["function"]["arguments"] for call in calls)
    for limit in range(every, whole["usage"]["completion_tokens"], every):
        prepared = prepare(frontend, max_tokens=limit, **body)
        early, late, whole = streamed(prepared, script, Chunks(1, False), loss=0.02 * (limit % 2))
        assert_adds_up(early + late, whole)


def test_log_probabilities_keep_pace_with_their_text():
    frontend = tiny_frontend("llama")
    prepared = prepare(frontend, temperature=0, logprobs=True, stop="END")
    early, _, _ = streamed(prepared, scripted(frontend, "one\ntwo ENvy END"), Chunks(1, False))
    text = scored = ""
    for (piece,) in (chunk["choices"] for chunk in early[1:]):
        text += piece["delta"].get("content", "")
        scored += "".join(entry["token"] for entry in (piece["logprobs"] or {}).get("content", []))
        # A token may be partly held back, since a stop string could begin within it.
        assert text.startswith(scored.rstrip()) and len(frontend.tokenizer.encode(text[len(scored) :])) <= 1
    assert len(early) > 3 and text == "one\ntwo ENvy "


@pytest.mark.parametrize("loss", [0, 0.2])
@pytest.mark.parametrize("architecture", ["deepseek41", "qwen35"])
def test_a_responses_events_add_up(architecture, loss):
    frontend, function = tiny_frontend(architecture), tool()["function"] | {"type": "function"}
    body = {"input": "Hi", "tools": [function], "temperature": 0, "top_logprobs": 1}
    script = scripted(
        frontend, "Hm, so", END_THINK, "I see.", *written_call(architecture, "weather", ARGUMENTS)
    )
    prepared = frontend.prepare("a", RESPONSES_URL, body, seed=0, submitted_at=SUBMITTED_AT)
    early, late, whole = streamed(prepared, script, ResponseEvents(body), loss)
    state, adapter = ResponseStreamState(input_tools=omit, text_format=omit), TypeAdapter(ResponseStreamEvent)
    for event in early + late:
        state.handle_event(adapter.validate_python(event))

    def deltas(kind, events=early + late):
        return [event for event in events if event["type"] == f"response.{kind}.delta"]

    reasoning, message, call = whole["output"]
    texts = (reasoning["content"][0]["text"], message["content"][0]["text"], call["arguments"])
    for kind, text in zip(("reasoning_text", "output_text", "function_call_arguments"), texts, strict=True):
        assert "".join(event["delta"] for event in deltas(kind)) == text
        assert loss or len(deltas(kind, early)) > 1
    scored = "".join(entry["token"] for event in deltas("output_text") for entry in event["logprobs"])
    assert "I see." in scored
