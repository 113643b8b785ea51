"""The parsers of a model's text, on tokens in any order. No grammar keeps these in shape."""

import random
from itertools import pairwise

import pytest

from haloq.api.wire.bodies import parse_body
from haloq.api.wire.source import ENDPOINTS
from haloq.worker.frontend.options import with_options
from haloq.worker.frontend.parser import Phase
from support.chat import USER, tiny_frontend

PIECES = [
    *["\n", "\n\n", " ", "<", "</", ">", '"', "\\", "{", "}", "[", "é", "한", "a", "1", "```", "END", "f"],
    *['invoke name="f">', 'parameter name="a" string="', 'true">', 'false">', " calls>", "1e999"],
    *[
        "<function=f>\n",
        "<parameter=a>\n",
        "\n</parameter>\n",
        "</function>\n",
        '{"name": "f", "arguments": ',
    ],
]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "array"}}}}}


@pytest.mark.parametrize("rounds", [60, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", ["llama", "deepseek41", "deepseek4", "qwen3", "qwen35", "glm5-next"])
def test_any_tokens_parse_and_what_was_streamed_stands(architecture, rounds):
    frontend, chance = tiny_frontend(architecture), random.Random(architecture)
    tokenizer, phases = frontend.tokenizer, set()
    markers = [[token] for token in tokenizer.markers.values() if token not in tokenizer.end_tokens]
    texts = [tokenizer.encode(piece) for piece in PIECES]
    for _ in range(rounds):
        body = {
            "messages": [USER],
            "stop": chance.sample(["END", "\n<", "a1", "한a", *tokenizer.markers][:8], 1),
        }
        if architecture != "llama":
            body |= {"tools": [TOOL], "thinking": {"type": chance.choice(["enabled", "disabled"])}}
        request = parse_body(ENDPOINTS[0], body)
        parser, streamed = with_options(frontend.format.reply(request), request).new_parser(), []
        stretches = (chance.choice(chance.choice([markers, texts, texts, texts])) for _ in range(60))
        for token in [token for stretch in stretches for token in stretch]:
            parser.feed(token)
            parser.seek_marker_stop(token)
            if parser.stopped:
                break
            streamed.append(parser.settled())
        parser.close()
        parsed = parser.result()
        phases.add(parser.phase)
        for earlier, later in pairwise([*streamed, parsed]):
            assert later.content.startswith(earlier.content) and later.reasoning.startswith(earlier.reasoning)
        for text in (parsed.content, parsed.reasoning, *(call.arguments for call in parsed.calls)):
            text.encode()  # no stand-in for a marker is left in it
    assert architecture == "llama" or Phase.CALLS in phases


def test_a_marker_within_a_call_s_arguments_is_spelled_out():
    frontend = tiny_frontend("qwen3")
    body = {"messages": [USER], "tools": [TOOL], "thinking": {"type": "disabled"}}
    parser = frontend.format.reply(parse_body(ENDPOINTS[0], body)).new_parser()
    text = '<tool_call>\n{"name": "f", "arguments": {"a": ["<think>"]}}\n</tool_call>'
    for token in frontend.tokenizer.encode_segments(frontend.tokenizer.with_markers(text)):
        parser.feed(token)
    assert [call.arguments for call in parser.result().calls] == ['{"a": ["<think>"]}']
