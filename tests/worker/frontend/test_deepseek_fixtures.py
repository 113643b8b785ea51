"""The cases that DeepSeek's own library gave the answers for."""

import json
from functools import cache

from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.api.wire.messages import ImageUrl
from haloq.worker.engine.sampling import Sampling
from haloq.worker.files.gguf import open_gguf
from haloq.worker.frontend.answer import Answer, AnswerRules
from haloq.worker.frontend.deepseek.markup import MARKERS, VERSIONS
from haloq.worker.frontend.deepseek.parser import DeepSeekParser
from haloq.worker.frontend.deepseek.prompts import DeepSeekFormat
from haloq.worker.frontend.formats import Reply
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.grammar import Grammars
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.tokenizer import Marker, Tokenizer
from support.chat import prepare, spelled
from support.shared import fixture_path

IMAGE = Marker("<｜deepseek_image｜>")


@cache
def real_tokenizer():
    return Tokenizer(open_gguf(fixture_path("chat/vocab.gguf")), [*MARKERS, IMAGE])


def cases(name):
    found = json.loads(fixture_path(f"chat/{name}.json").read_text())
    assert found
    return found


def render(architecture, request):
    return DeepSeekFormat(real_tokenizer(), VERSIONS[architecture]).render(parse_body(CHAT_URL, request), 0)


def test_texts_give_the_reference_ids_and_come_back():
    tokenizer = real_tokenizer()
    for case in cases("tokenize"):
        assert tokenizer.encode(case["text"]) == case["ids"], case["text"]
        assert tokenizer.decode(case["ids"]) == case["text"]
        assert tokenizer.decode(case.get("ids_with_specials", case["ids"])) == case["text"]


def test_v41_prompts_equal_the_reference():
    for case in cases("render"):
        segments = render("deepseek41", case["request"])
        assert spelled(segments, IMAGE.spelling) == case["prompt"], case["name"]
        assert [part.url for part in segments if isinstance(part, ImageUrl)] == case.get("images", [])
        written = [IMAGE if isinstance(part, ImageUrl) else part for part in segments]
        assert real_tokenizer().encode_segments(written) == case["ids"], case["name"]


def test_every_text_request_is_accepted_on_a_file_with_only_a_vocabulary():
    frontend = Frontend(fixture_path("chat/vocab.gguf"))
    for case in cases("render"):
        if not case.get("images"):
            assert prepare(frontend, **case["request"]).job.prompt.tolist() == case["ids"], case["name"]


def test_v4_prompts_equal_the_reference():
    for case in cases("render-v4"):
        prompt = spelled(render("deepseek4", case["request"]), "[Unsupported Image]")
        assert prompt == case["prompt"], case["name"]


def test_answers_are_read_as_the_reference_reads_them():
    tokenizer = real_tokenizer()
    for case in cases("parse"):
        options = case["options"]
        phase = Phase.REASONING if options["thinking"] else Phase.CONTENT
        parser = DeepSeekParser(
            tokenizer,
            options["stop"],
            Phase.CALLS if options["starts_in_calls"] else phase,
            begun=False,
            tools=options["tools"],
            json_object=options["json_object"],
        )
        tokens = case["ids"] + [tokenizer.eos] * (case["ended_by"] == "eos")
        reply = Reply(lambda parser=parser: parser)
        rules = AnswerRules(tokenizer, Grammars(tokenizer), reply, len(tokens), None, None, False)
        answer = Answer(rules, Sampling())
        for token in tokens:
            if not answer.finished:
                answer.replay({"tokens": [token], "logprobs": []})
        parsed = parser.result()
        assert {
            "reasoning": parsed.reasoning,
            "content": parsed.content,
            "tool_calls": [vars(call) for call in parsed.calls],
            "finish_reason": answer.finish_reason,
        } == case["expected"], case["name"]
