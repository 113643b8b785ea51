import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.deepseek.markup import ASSISTANT, BOS, DSML, END_THINK, MARKERS, USER, VERSIONS
from support.chat import noise, prepare, respond, scripted, tiny_frontend

OFF = {"reasoning_effort": "none"}
PING = {"type": "function", "function": {"name": "ping"}}
TIDES = {
    "type": "object",
    "properties": {
        "harbour name": {"type": "string", "description": "Raw text"},
        "unit": {"type": "string", "enum": ["m", "ft"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"$ref": "#/$defs/code"},
    },
    "required": ["harbour name", "days", "code"],
    "additionalProperties": False,
    "$defs": {"code": {"type": ["string", "null"], "pattern": "^[A-Z]{3}$"}},
}
STRICT = {"type": "function", "function": {"name": "tides", "parameters": TIDES, "strict": True}}
DIGIT = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}


@pytest.fixture(params=list(VERSIONS))
def architecture(request):
    return request.param


@pytest.fixture
def frontend(architecture):
    return tiny_frontend(architecture)


def prompt_text(frontend, **body):
    return frontend.tokenizer.decode(prepare(frontend, **body).job.prompt)


def choice_of(frontend, logits_after, **body):
    response = respond(prepare(frontend, **body), logits_after)
    return ChatCompletion.model_validate(response).choices[0]


def call_block(architecture, *calls):
    tags = VERSIONS[architecture]
    segments = ["\n\n<", DSML, f"{tags.calls}>\n"]
    for name, parameters in calls:
        segments += ["<", DSML, f'{tags.invoke} name="{name}">\n']
        for key, flag, value in parameters:
            segments += ["<", DSML, f'{tags.parameter} name="{key}" string="{flag}">{value}</']
            segments += [DSML, f"{tags.parameter}>\n"]
        segments += ["</", DSML, f"{tags.invoke}>\n"]
    return [*segments, "</", DSML, f"{tags.calls}>"]


@pytest.mark.parametrize("dialect", ["ds4", "llama.cpp"])
def test_v41_writes_the_level_and_drops_past_reasoning(dialect):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "A knot?"},
        {"role": "assistant", "content": "Bowline.", "reasoning_content": "Hm."},
        {"role": "user", "content": "More?"},
    ]
    assert prompt_text(tiny_frontend("deepseek41", dialect=dialect), messages=messages, think_level=12) == (
        "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 12 (range 1-100, the higher the value, the "
        "more thorough the reasoning)\n\nBe brief.<｜User｜>A knot?<｜Assistant｜></think>Bowline."
        "<｜end▁of▁sentence｜><｜User｜>More?<｜Assistant｜><think>"
    )


def test_v4_moves_system_text_to_the_front_and_has_few_levels():
    frontend = tiny_frontend("deepseek4")
    messages = [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]
    expected = "<｜begin▁of▁sentence｜>b<｜User｜>a<｜Assistant｜><think>"
    assert prompt_text(frontend, messages=messages, reasoning_effort="low") == expected
    with pytest.raises(RequestError, match="think_level"):
        prepare(frontend, think_level=12)


def test_text_that_spells_a_marker_stays_text(frontend):
    text = "".join(marker.spelling for marker in MARKERS)
    prompt = prepare(frontend, messages=[{"role": "user", "content": text}], **OFF).job.prompt
    markers = [
        frontend.tokenizer.spelling(token) for token in prompt if token in frontend.tokenizer.markers.values()
    ]
    assert markers == [marker.spelling for marker in (BOS, USER, ASSISTANT, END_THINK)]
    assert text in frontend.tokenizer.decode(prompt)


def test_reasoning_is_kept_apart_and_counted(frontend):
    prepared = prepare(frontend, stop="END", logprobs=True)
    response = respond(prepared, scripted(frontend, "END </think>\n", END_THINK, "\nYes END no"))
    choice = response["choices"][0]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("END </think>", "Yes ")
    count = len(frontend.tokenizer.encode("END </think>\n")) + 1
    assert response["usage"]["completion_tokens_details"]["reasoning_tokens"] == count
    assert len(choice["logprobs"]["reasoning_content"]) == count


def test_reasoning_is_kept_when_the_limit_is_hit(frontend):
    choice = choice_of(frontend, scripted(frontend, "~" * 9), max_tokens=2)
    assert (choice.message.reasoning_content, choice.message.content) == ("~~", "")
    assert choice.finish_reason == "length"


def test_thinking_gets_a_larger_default_limit():
    frontend = tiny_frontend("deepseek41", context_length=65536)
    assert [prepare(frontend, **body).job.max_tokens for body in ({}, OFF)] == [8192, 2048]
    assert prepare(frontend, reasoning_budget=20_000).job.max_tokens == 22_048


@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_closes_the_reasoning(frontend, budget):
    choice = choice_of(frontend, scripted(frontend, "~" * 9), reasoning_budget=budget)
    assert (choice.message.reasoning_content, choice.message.content) == ("~" * budget, "~" * (8 - budget))
    with pytest.raises(RequestError, match="no room"):
        prepare(frontend, reasoning_budget=budget, max_tokens=budget + 1)


def test_a_schema_binds_only_after_the_reasoning(frontend):
    choice = choice_of(frontend, scripted(frontend, "Not JSON", END_THINK, "Nor this"), response_format=DIGIT)
    assert choice.message.reasoning_content == "Not JSON"
    assert json.loads(choice.message.content) in ([1], [2])


def test_a_model_cannot_end_in_its_reasoning_when_a_schema_waits(frontend):
    choice = choice_of(frontend, scripted(frontend), response_format=DIGIT, reasoning_budget=4)
    assert json.loads(choice.message.content) in ([1], [2])


def test_no_marker_gets_into_a_json_string(frontend):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    prepared = prepare(frontend, response_format=schema, max_tokens=4, **OFF)
    respond(prepared, scripted(frontend, '"', END_THINK, USER, DSML))
    assert not set(prepared.job.choices[0].tokens) & set(frontend.tokenizer.markers.values())


def test_a_prefix_is_continued(frontend):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "prefix": True}]
    assert prompt_text(frontend, messages=messages).endswith("<think></think>b")
    assert choice_of(frontend, scripted(frontend, "\nc"), messages=messages).message.content == "\nc"


@pytest.mark.parametrize("extra", [{}, {"tool_choice": "required"}, {"response_format": DIGIT}])
def test_calls_come_back_as_json_and_render_as_they_were_written(frontend, architecture, extra):
    parameters = [("harbour name", "true", 'a "b" </c>\n<'), ("unit", "true", "ft"), ("days", "false", "2")]
    free = [("list", "false", '[1, {"k": null}]'), ("empty", "true", "")]
    block = call_block(architecture, ("tides", [*parameters, ("code", "false", "null")]), ("ping", free))
    choice = choice_of(frontend, scripted(frontend, "Hm", END_THINK, *block), tools=[STRICT, PING], **extra)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls
    ] == [
        ("tides", {"harbour name": 'a "b" </c>\n<', "unit": "ft", "days": 2, "code": None}),
        ("ping", {"list": [1, {"k": None}], "empty": ""}),
    ]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in choice.message.tool_calls
    ]
    history = prompt_text(frontend, messages=[choice.message.model_dump(), *results], tools=[STRICT, PING])
    assert "<think>Hm</think>\n\n<｜DSML｜" in history
    assert (
        frontend.tokenizer.decode(
            frontend.tokenizer.encode_segments(call_block(architecture, ("ping", free))[3:-3])
        )
        in history
    )


@pytest.mark.parametrize("thinking", [OFF, {"reasoning_budget": 3}])
def test_a_random_model_makes_one_call_that_meets_a_strict_tools_schema(frontend, thinking):
    lean = noise(frontend, favourites=["<", "/"], strength=5)

    def logits_after(tokens):
        logits = lean(tokens)
        logits[frontend.tokenizer.marker_id(DSML)] += 8
        return logits

    named = {"type": "function", "function": {"name": "tides"}}
    body = {"tools": [PING, STRICT], "tool_choice": named, "parallel_tool_calls": False, "n": 8, **thinking}
    for choice in respond(prepare(frontend, **body), logits_after)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"]["name"], choice["finish_reason"]) == ("tides", "tool_calls")
        jsonschema.validate(json.loads(call["function"]["arguments"]), TIDES)


def test_a_call_cannot_name_an_unknown_tool(frontend, architecture):
    script = scripted(frontend, "Now.", *call_block(architecture, ("pong", [])))
    choice = choice_of(frontend, script, tools=[PING], max_tokens=80, **OFF)
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == ("Now.", "ping")


def test_with_tools_a_model_may_still_answer(frontend):
    assert choice_of(frontend, scripted(frontend, "a < b"), tools=[PING], **OFF).message.content == "a < b"
    choice = choice_of(frontend, scripted(frontend, "[2]"), tools=[PING], response_format=DIGIT, **OFF)
    assert (choice.message.content, choice.finish_reason) == ("[2]", "stop")


def test_a_strict_tool_with_a_rule_that_cannot_be_enforced_is_refused(frontend):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    with pytest.raises(RequestError, match=r"tools: .*uniqueItems"):
        prepare(frontend, tools=[{"type": "function", "function": function}])


@pytest.mark.parametrize("is_1017", [False, True])
def test_only_1017_keeps_the_reasoning_of_the_open_turn_across_tool_results(is_1017):
    call = {"id": "a", "function": {"name": "ping", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Earlier."},
        {"role": "user", "content": "Two?"},
        {"role": "assistant", "reasoning_content": "Open.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "pong"},
    ]
    text = prompt_text(tiny_frontend("deepseek41", is_1017=is_1017), messages=messages)
    assert "Earlier." not in text
    assert ("<｜Assistant｜><think>Open.</think>" in text) == is_1017


def test_a_tool_in_a_namespace_is_shown_called_and_remembered_with_it():
    frontend = tiny_frontend("deepseek41", is_1017=True)
    tools = [PING | {"namespace": {"name": "net", "description": "Wires."}}, PING | {"namespace": "sonar"}]
    script = scripted(frontend, *call_block("deepseek41", ("sonar::ping", [])))
    message = respond(prepare(frontend, tools=tools, **OFF), script)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert (call["namespace"], call["function"]["name"]) == ("sonar", "ping")
    result = {"role": "tool", "tool_call_id": call["id"], "content": "pong"}
    text = prompt_text(frontend, tools=tools, messages=[{"role": "user", "content": "Go"}, message, result])
    assert '{"name": "net::ping", "description": "Wires.\\n", "parameters": {}}' in text
    assert 'invoke name="sonar::ping">' in text
    only = {"type": "function", "function": {"name": "net::ping"}}
    assert "sonar" not in prompt_text(frontend, tools=tools, tool_choice=only)
