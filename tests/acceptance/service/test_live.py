"""One box, started by one command, and the stock OpenAI client."""

import base64
import json
import re
import signal
from pathlib import Path

import openai
import pydantic
import pytest

from haloq.api import Client
from support.service import Haloq, chat_line, has_ended, read_jsonl, wait_until
from support.vision import asking, noise_image, tiny_vision

USER = [{"role": "user", "content": "Name a knot."}]
PING = {"name": "ping", "parameters": {"type": "object", "additionalProperties": False}, "strict": True}
THINKING = {"max_tokens": 60, "seed": 1, "extra_body": {"reasoning_budget": 8}}
CHATS = {
    "reasoning": {"messages": USER, "n": 2, "logprobs": True, "top_logprobs": 2, **THINKING},
    "tools": {
        "messages": USER,
        "tools": [{"type": "function", "function": PING}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        **THINKING | {"max_tokens": 120},
    },
    "image": asking(noise_image(0), "What is it?", max_tokens=8, seed=2, reasoning_effort="none"),
}


class Box:
    def start(self, haloq):
        model, vision = tiny_vision("deepseek41")
        options = ["--vision", vision, "--name", "tiny", "--threads", 1, "--max-sequences", 2]
        self.haloq, self.command = haloq, haloq.start("serve", "--model", model, "--port", 0, *options)
        self.url = self.command.wait_for(r"serving (http\S+/v1)")[1]
        self.api = openai.OpenAI(base_url=self.url, api_key="unused", _strict_response_validation=True)
        self.client = Client(self.command.wait_for(r"embedded Redis is at (unix:[\w/.%-]+)")[1])

    def in_a_batch(self, url, body):
        body = {name: value for name, value in body.items() if name != "extra_body"} | body.get(
            "extra_body", {}
        )
        batch = self.client.submit([{"custom_id": "a", "url": url, "body": body}])
        self.client.wait(batch.id)
        return next(self.client.results(batch.id)).body


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Haloq(tmp_path_factory.mktemp("box")) as haloq:
        box = Box()
        box.start(haloq)
        yield box


def test_the_models_are_listed_and_an_unknown_one_is_refused_with_them(box):
    assert "tiny" in [model.id for model in box.api.models.list()]
    assert all(box.api.models.retrieve(model.id).id == model.id for model in box.api.models.list())
    with pytest.raises(openai.NotFoundError, match=r"'gpt-4o'.*tiny"):
        box.api.chat.completions.create(model="gpt-4o", messages=USER)


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_the_same_plain_streamed_and_in_a_batch(box, name):
    asked = CHATS[name] | {"model": "tiny"}
    batched = box.in_a_batch("/v1/chat/completions", asked)
    assert box.api.chat.completions.create(**asked).to_dict()["choices"] == batched["choices"]
    *chunks, last = box.api.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage.completion_tokens == batched["usage"]["completion_tokens"]
    for whole in batched["choices"]:
        pieces = [
            each for chunk in chunks for each in chunk.to_dict()["choices"] if each["index"] == whole["index"]
        ]
        for field in ("content", "reasoning_content"):
            assert "".join(each["delta"].get(field, "") for each in pieces) == (
                whole["message"].get(field) or ""
            )
            scores = [entry for each in pieces for entry in (each["logprobs"] or {}).get(field, [])]
            assert scores == (whole["logprobs"] or {}).get(field, [])
        assert pieces[-1]["finish_reason"] == whole["finish_reason"]
        calls = [call for each in pieces for call in each["delta"].get("tool_calls", [])]
        assert bool(calls) == (name == "tools")
        for call in whole["message"].get("tool_calls", []):
            assert (calls[0]["id"], calls[0]["function"]["name"]) == (call["id"], "ping")
            assert "".join(each["function"]["arguments"] for each in calls) == call["function"]["arguments"]


@pytest.mark.parametrize("tools", [{}, {"tools": [{"type": "function", **PING}], "tool_choice": "required"}])
def test_a_response_is_the_same_plain_streamed_and_in_a_batch(box, tools):
    asked = {"model": "tiny", "input": "Hi", "max_output_tokens": 100, "parallel_tool_calls": False, **tools}
    asked["extra_body"] = {"seed": 3, "reasoning_budget": 8}

    def said(response):
        return [{key: value for key, value in item.items() if key != "id"} for item in response["output"]]

    batched = box.in_a_batch("/v1/responses", asked)
    assert [item["type"] for item in batched["output"]] == [
        "reasoning",
        "function_call" if tools else "message",
    ]
    plain = box.api.responses.create(**asked)
    assert said(plain.to_dict()) == said(batched)
    events = list(box.api.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert said(events[-1].response.to_dict()) == said(batched)
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[
        -1
    ].response.output
    assert (
        "".join(each.delta for each in events if each.type == "response.output_text.delta")
        == plain.output_text
    )


def test_the_clients_helpers_parse_a_schema_from_a_stream(box):
    class Boat(pydantic.BaseModel):
        floats: bool

    asked = {"model": "tiny", "temperature": 0}
    with box.api.chat.completions.stream(
        messages=USER, response_format=Boat, reasoning_effort="none", **asked
    ) as chat:
        assert isinstance(chat.get_final_completion().choices[0].message.parsed, Boat)
    with box.api.responses.stream(
        input=USER, text_format=Boat, reasoning={"effort": "none"}, **asked
    ) as response:
        assert isinstance(response.get_final_response().output_parsed, Boat)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_echo_scores_the_prompt_as_it_was_scored_when_it_was_written(box):
    asked = {"model": "tiny", "temperature": 0, "logprobs": 1}
    more = {"return_token_ids": True, "ignore_eos": True}
    (written,) = box.api.completions.create(prompt=[5, 6], max_tokens=4, extra_body=more, **asked).choices
    prompts = [[7], [5, 6, *written.token_ids]]
    lax = box.api.with_options()
    lax._strict_response_validation = False  # its types lack the null that OpenAI gives the first token
    scored = lax.completions.create(prompt=prompts, max_tokens=0, echo=True, **asked)
    assert [choice.logprobs.token_logprobs[0] for choice in scored.choices] == [None, None]
    assert scored.choices[1].logprobs.token_logprobs[2:] == written.logprobs.token_logprobs
    assert (scored.usage.prompt_tokens, scored.usage.completion_tokens) == (7, 0)
    (as_vllm,) = lax.completions.create(prompt=prompts[1], extra_body={"prompt_logprobs": 1}, **asked).choices
    last = as_vllm.prompt_logprobs[-1][str(written.token_ids[-1])]
    assert (last["logprob"], last["rank"]) == (written.logprobs.token_logprobs[-1], 1)
    long = {"prompt": [5 + n % 90 for n in range(3000)], "max_tokens": 3, "echo": True, "logprobs": 20}
    (whole,) = lax.completions.create(**asked | long).choices
    pieces = [chunk.choices[0].logprobs for chunk in lax.completions.create(**asked | long, stream=True)]
    assert [top for each in pieces if each for top in each.top_logprobs] == whole.logprobs.top_logprobs
    texts = ["", ""]
    for chunk in lax.completions.create(
        prompt=[[7], [5, 6]], max_tokens=4, stream=True, extra_body=more, **asked
    ):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts[1] == written.text


def test_a_refusal_of_the_worker_is_the_status_of_a_stream(box):
    with pytest.raises(openai.BadRequestError) as raised:
        box.api.responses.create(model="tiny", input="Hi", max_output_tokens=10**7, stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_a_huge_prompt_is_refused_without_entering_the_engines_memory(box):
    def peak_bytes():
        return (
            int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{box.command.engine().pid}/status").read_text())[1])
            * 1024
        )

    box.api.chat.completions.create(model="tiny", messages=USER, max_tokens=1)
    before = peak_bytes()
    for text in ("12.50,7.25," * 90_000, "a" * 999_000, "계약 " * 3_000_000):
        with pytest.raises(openai.BadRequestError, match=r"\d{6} characters, about"):
            box.api.chat.completions.create(model="tiny", messages=[{"role": "user", "content": text}])
    assert peak_bytes() - before < 24 * 2**20


def test_a_call_passes_a_full_batch_streams_and_ends_when_its_client_leaves(box):
    endless = {"max_tokens": 8000, "ignore_eos": True}
    batch = box.client.submit([chat_line(number, **endless) for number in range(20)], priority=100)
    wait_until(lambda: box.client.status(batch.id).running >= 4)
    options = {"max_tokens": 8000, "reasoning_effort": "none", "extra_body": {"ignore_eos": True}}
    with box.api.chat.completions.create(model="tiny", messages=USER, stream=True, **options) as stream:
        assert next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert box.client.status(batch.id).counts.done == 0
        box.client.cancel(batch.id)
    wait_until(lambda: box.client.workers()[0].state == "idle")
    assert box.client.workers()[0].counters["decode_tokens"] < 8000


def test_a_schedule_fires_with_no_other_command_running(box):
    (inbox := box.haloq.folder / "inbox").mkdir()
    (inbox / "a.txt").write_text("A rope.")
    results = box.haloq.folder / "results"
    options = ["--prompt", "What?", "--max-tokens", 2, "--settle", "0s", "--cron", "* * * * * *"]
    box.haloq("schedule", "add", "often", inbox, "--output", results, *options)
    (written,) = wait_until(lambda: list(results.glob("*.jsonl")))
    assert read_jsonl(written)[0]["response"]["status_code"] == 200
    box.haloq("schedule", "remove", "often")


def test_other_commands_find_the_box_and_it_keeps_its_batches_over_a_restart(box):
    batch = box.client.wait(box.client.submit([chat_line("kept")]).id)
    assert json.loads(box.haloq("status", batch.id, "--json").stdout)["status"] == "completed"
    assert "another `haloq serve`" in box.haloq("serve", "--model", "m", "--port", 0, status=2).stderr
    children = box.command.descendants()
    box.command.process.send_signal(signal.SIGTERM)
    box.command.finish()
    assert all(map(has_ended, children))
    box.start(box.haloq)
    assert box.api.batches.retrieve(batch.id).status == "completed"


def test_an_inline_file_is_read_and_its_notes_come_back(box):
    page = base64.b64encode(b"<html><p>Due: 120<p hidden>Secret").decode()
    answers = [
        box.api.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": [part]}], max_tokens=4, temperature=0
        ).to_dict()
        for part in (
            {"type": "file", "file": {"filename": "a.html", "file_data": f"data:text/html;base64,{page}"}},
            {"type": "text", "text": "Due: 120"},
        )
    ]
    assert answers[0]["choices"] == answers[1]["choices"]
    assert answers[0]["warnings"] == ["a.html: hidden text is left out"]
