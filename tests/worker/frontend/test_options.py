"""Requests mean what their senders meant, whichever client wrote them."""

import json
import re

import pytest
from openai.types.responses import Response

from haloq.api.sources.jsonl import JsonlSource
from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.api.wire.endpoints import RESPONSES_URL
from haloq.api.wire.errors import RequestError
from haloq.api.wire.results import Result
from haloq.worker.frontend.deepseek.markup import ASSISTANT, BOS, DSML, END_THINK, USER
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.tokenizer import Marker
from support.chat import SUBMITTED_AT, noise, prepare, respond, scripted, tiny_frontend, vocabulary_file
from support.shared import fixture_path

OFF = {"reasoning_effort": "none"}
PING = {"type": "function", "function": {"name": "ping"}}
PONG = {"type": "function", "function": {"name": "pong"}}
CALL = ["\n\n<", DSML, " calls>\n<", DSML, ' invoke name="ping">\n</', DSML, " invoke>\n</", DSML, " calls>"]


@pytest.fixture
def deepseek():
    return tiny_frontend("deepseek41")


@pytest.fixture
def llama():
    return tiny_frontend("llama")


def choice(frontend, script, **body):
    return respond(prepare(frontend, temperature=0, **body), scripted(frontend, *script))["choices"][0]


def a_marker(frontend):
    tokenizer = frontend.tokenizer
    return next(
        Marker(name) for name, token in tokenizer.markers.items() if token not in tokenizer.end_tokens
    )


@pytest.mark.parametrize(("before", "after", "text"), [("", "", "a\n"), ("\n", "", "a"), ("", "b", "a\n")])
def test_a_stop_string_may_spell_a_marker(llama, before, after, text):
    marker = a_marker(llama)
    stop = before + marker.spelling + after
    answer = choice(llama, ["a\n", marker, "b c"], prompt="x", stop=stop, logprobs=0)
    assert (answer["text"], answer["finish_reason"]) == (text, "stop")
    assert "".join(answer["logprobs"]["tokens"]) == text


def test_a_stop_string_may_spell_the_end_of_reasoning_or_an_ignored_end(deepseek):
    message = choice(deepseek, ["Hm", END_THINK, "Yes"], stop=END_THINK.spelling)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm", "")
    end = deepseek.tokenizer.spelling(deepseek.tokenizer.eos)
    assert choice(deepseek, ["a"], prompt="x", stop=end, ignore_eos=True)["finish_reason"] == "stop"


@pytest.mark.parametrize("stop", ["\n", "\n\n", "<", ".\n", "invoke", DSML.spelling])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_stop_string_never_matches_the_markup_of_a_call(deepseek, stop, tool_choice):
    said = ["So."] if tool_choice == "auto" else []
    answer = choice(
        deepseek, ["Hm", END_THINK, *said, *CALL], tools=[PING], tool_choice=tool_choice, stop=stop
    )
    assert answer["finish_reason"] == "tool_calls"
    assert answer["message"]["tool_calls"][0]["function"] == {"name": "ping", "arguments": "{}"}


@pytest.mark.parametrize("script", ["So.\n\nBut", "So.\n\n<b>", "So.\n"])
def test_a_stop_string_still_ends_text_that_only_looked_like_a_call(deepseek, script):
    answer = choice(deepseek, [script], tools=[PING], stop="\n", **OFF)
    assert (answer["message"]["content"], answer["finish_reason"]) == ("So.", "stop")


def test_a_templated_prompt_is_warned_of_or_taken_as_markers(deepseek):
    text = f"{BOS.spelling}{USER.spelling}Hi{ASSISTANT.spelling}"
    plain, marked = prepare(deepseek, prompt=text), prepare(deepseek, prompt=text, parse_special=True)
    assert "parse_special" in respond(plain, noise(deepseek))["warnings"][0]
    assert marked.job.prompt.tolist() == deepseek.tokenizer.encode_segments([BOS, USER, "Hi", ASSISTANT])
    assert not marked.warnings and not prepare(deepseek, prompt=text, parse_special=False).warnings


def test_a_templated_prompt_is_warned_of_in_a_chat_too(deepseek):
    def warnings(text):
        return prepare(deepseek, messages=[{"role": "user", "content": text}]).warnings

    assert "parse_special" in warnings(f"\n{USER.spelling}Hi{ASSISTANT.spelling}")[0]
    assert not warnings(f"What does {USER.spelling} mean?")
    assert prepare(deepseek, messages=[{"role": "system", "content": USER.spelling}, USUAL]).warnings


USUAL = {"role": "user", "content": "Hi"}


def said(**message):
    return {"messages": [USUAL, {"role": "assistant", **message}, USUAL]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (said(content=None, refusal="No."), said(content="No.")),
        (said(content=None, reasoning="Cut off"), said(content=[], reasoning_content="Cut off")),
        (said(content=[{"type": "refusal", "refusal": "No."}]), said(content="No.")),
        (said(content="a", reasoning="b", parsed={}, refusal=None), said(content="a", reasoning_content="b")),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"thinking": {"type": "disabled"}}),
        ({"prompt_cache_options": {"mode": "explicit"}, "use_beam_search": False, "echo": False}, {}),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "text", "text": "Hi", "prompt_cache_breakpoint": {}}],
                    }
                ]
            },
            {},
        ),
        ({"guided_json": "{}"}, {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}),
        ({"length_penalty": 1.2, "vllm_xargs": {}, "documents": [], "logits_processors": []}, {}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        (
            {"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": True},
            {"messages": [{"role": "assistant", "content": "a", "prefix": True}]},
        ),
    ],
)
def test_another_clients_wording_is_the_same_request(theirs, ours):
    assert parse_body(CHAT_URL, {"messages": [USUAL], **theirs}) == parse_body(
        CHAT_URL, {"messages": [USUAL], **ours}
    )


@pytest.mark.parametrize("name", ["other-url", "template-kwargs", "past-refusal"])
def test_the_shared_requests_run(llama, name):
    (request,) = JsonlSource.from_path(fixture_path(f"../../inputs/request-{name}.jsonl"))
    prepared = llama.prepare("a", request.url, request.body, seed=0, submitted_at=0)
    assert re.search("Name a knot|I can't help", llama.tokenizer.decode(prepared.job.prompt))


@pytest.mark.parametrize("start", ["", "/openai/v1", "/openai/deployments/night-2"])
@pytest.mark.parametrize("query", ["", "?api-version=2025-04-01-preview"])
def test_azures_url_is_ours(start, query):
    url = f"{start}/chat/completions{query}"
    (request,) = JsonlSource.from_requests([{"custom_id": "a", "url": url, "body": {}}])
    assert request.url == CHAT_URL


def test_only_the_allowed_tools_are_called(deepseek):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PONG]}}
    body = parse_body(CHAT_URL, {"messages": [USUAL], "tools": [PING, PONG], "tool_choice": allowed})
    assert body.must_call and [tool.name for tool in body.active_tools] == ["pong"]


def test_vllms_fields_shape_the_answer(llama):
    def text(script, **body):
        return choice(llama, script, prompt="x", **body)["text"]

    marker, (comma,) = a_marker(llama), llama.tokenizer.encode(",")
    assert text(["a,b"], stop=",", include_stop_str_in_output=True) == "a,"
    assert text(["a,b"], stop_token_ids=[comma]) == "a"
    assert text(["a,b,c"], stop=",", min_tokens=2) == "a,b"
    assert text(["a", marker], skip_special_tokens=False) == "a" + marker.spelling
    assert text(["a"], allowed_token_ids=[comma], max_tokens=3) == ",,,"
    assert text(["a,;"], bad_words=[",;"], max_tokens=3).startswith("a,") and ";" not in text(
        ["a,;"], bad_words=[",;"]
    )
    assert text(["a"], guided_choice=['y"es', "n/o"]) in ('y"es', "n/o")
    assert re.fullmatch(r"\d{2}/x", text(["a"], guided_regex=r"[0-9]{2}/x"))
    assert len(choice(llama, [], prompt="x", min_tokens=3, return_token_ids=True)["token_ids"]) == 4
    assert prepare(llama, prompt=[5, 6, 7], truncate_prompt_tokens=2).job.prompt.tolist() == [6, 7]
    with pytest.raises(RequestError, match="structured_outputs"):
        prepare(llama, prompt="x", guided_regex="(")


def test_vllms_fields_cut_the_prompt_and_word_the_response(llama):
    cut = {"truncate_prompt_tokens": 2, "truncation_side": "right"}
    assert prepare(llama, prompt=[5, 6, 7], **cut).job.prompt.tolist() == [5, 6]
    (token,), as_ids = llama.tokenizer.encode("a"), {"return_tokens_as_token_ids": True}
    assert choice(llama, ["a"], prompt="x", logprobs=0, **as_ids)["logprobs"]["tokens"] == [
        f"token_id:{token}"
    ]
    (entry,) = choice(llama, ["a"], logprobs=True, **as_ids)["logprobs"]["content"]
    assert (entry["token"], entry["bytes"]) == (f"token_id:{token}", [97])
    begun = {"messages": [USUAL, {"role": "assistant", "content": "One"}], "continue_final_message": True}
    assert choice(llama, [" two"], echo=True, **begun)["message"]["content"] == "One two"
    assert choice(llama, ["two"], echo=True)["message"]["content"] == "two"


@pytest.mark.parametrize("grammar", ['root ::= "x" d d\nd ::= [0-9]', 'start: "x" D D\nD: /[0-9]/'])
def test_a_grammar_holds_in_gbnf_and_in_lark(llama, grammar):
    assert choice(llama, ["x42"], prompt="x", guided_grammar=grammar)["text"] == "x42"
    assert re.fullmatch(r"x\d\d", choice(llama, ["no"], prompt="x", guided_grammar=grammar)["text"])


@pytest.mark.parametrize("grammar", ["?", "root ::= missing", "start: missing", "root ::= " + "(" * 20_000])
def test_a_bad_grammar_is_refused(llama, grammar):
    with pytest.raises(RequestError, match=r"^structured_outputs"):
        prepare(llama, prompt="x", structured_outputs={"grammar": grammar})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, r'\{ "a": 1\}'),
        ({"disable_any_whitespace": True}, r'\{"a":1\}'),
        ({"whitespace_pattern": "\t"}, r'\{\t?"a"\t?:\t?1\t?\}'),
    ],
)
def test_the_whitespace_of_json_can_be_chosen(llama, options, text):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    rules = {"json": schema | {"type": "object"}, **options}
    assert re.fullmatch(text, choice(llama, ['{ "a": 1}'], structured_outputs=rules)["message"]["content"])


def test_a_template_gets_the_variables_that_it_reads_and_no_others(tmp_path, deepseek):
    frontend = Frontend(
        vocabulary_file(tmp_path, "{{ documents[0].text }}/{{ tone }}/{{ messages[0].content }}")
    )
    marker = a_marker(frontend).spelling
    prompt = prepare(frontend, documents=[{"text": marker}], chat_template_kwargs={"tone": "dry"}).job.prompt
    assert prompt.tolist() == frontend.tokenizer.encode(f"{marker}/dry/Hi")
    for each in (frontend, deepseek, tiny_frontend("qwen3")):
        for name in ("tones", "messages"):
            with pytest.raises(RequestError, match=f"chat_template_kwargs.{name}: is not read"):
                prepare(each, chat_template_kwargs={name: "x"})


def test_a_response_is_the_chat_that_it_stands_for_and_can_be_sent_back(deepseek):
    def prepared(**body):
        return deepseek.prepare("a", RESPONSES_URL, body, seed=0, submitted_at=SUBMITTED_AT)

    asked = {"instructions": "Be brief.", "tools": [{"type": "function", "name": "ping"}], "temperature": 0}
    body = respond(prepared(input="Hi", **asked), scripted(deepseek, "Hm", END_THINK, "So.", *CALL))
    response = Response.model_validate(body)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert response.output_text == Result("a", 1, body).text == "So."
    assert Result("a", 1, body).tally()["completion_tokens"] == response.usage.output_tokens

    call_id = response.output[2].call_id
    result = {"type": "function_call_output", "call_id": call_id, "output": "pong"}
    history = [USUAL, *json.loads(response.model_dump_json(by_alias=True))["output"], result]
    call = {"id": call_id, "function": {"name": "ping", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        USUAL,
        {"role": "assistant", "reasoning_content": "Hm", "content": "So.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "pong"},
    ]
    chat = prepare(deepseek, messages=messages, tools=[PING])
    assert prepared(input=history, **asked).job.prompt.tolist() == chat.job.prompt.tolist()
    assert Result("a", 1, respond(prepared(input="Hi", max_output_tokens=2), noise(deepseek))).cut_off


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0].file_id",
        ),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
        ({"input": None}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
    ],
)
def test_what_a_response_cannot_do_is_refused_by_name(fields, param):
    with pytest.raises(RequestError) as raised:
        parse_body(RESPONSES_URL, {"input": "Hi", **fields})
    assert raised.value.param == param
    assert raised.value.message.startswith(f"{param}: ")
