import random

import pytest

from haloq.api.sources.questions import Asking, text_part
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import ENDPOINTS, Request
from haloq.worker.engine.sequence import common_length
from haloq.worker.frontend.documents.question import TooLong, prepare_request
from haloq.worker.frontend.documents.rounds import PartAnswer, Rounds
from haloq.worker.frontend.documents.splitting import split_document, split_text
from haloq.worker.frontend.frontend import Frontend
from support.documents import long_text
from support.models import tiny_model
from support.vision import data_url, noise_image, tiny_vision

CONTEXT = 1024


@pytest.fixture(scope="module", params=["llama", "deepseek41"])
def frontend(request):
    model, vision = tiny_vision(request.param)
    return Frontend(model, CONTEXT, vision)


def prepared(frontend, document, question="Why?", schema=None, max_tokens=20):
    parts = [text_part(document)] if isinstance(document, str) else document
    body = Asking(max_tokens=max_tokens).body(parts, question, schema)
    return prepare_request(frontend, Request("a", ENDPOINTS[0], body), 0, 0.0)


def begun(too_long):
    rounds, question = Rounds(too_long), too_long.question
    parts = list(split_document(question.document, rounds.budget_tokens, question.frontend, lambda: None))
    rounds.begin(parts)
    return rounds, parts


def test_any_text_is_split_within_the_budget_and_nothing_is_lost():
    tokenizer, chance = Frontend(tiny_model("llama")).tokenizer, random.Random(1)
    for _ in range(200):
        alphabet = chance.sample(["the ", "a", "\n", "\n\n", ". ", "語", "😀", " " * 30, "1234"], 3)
        text, budget = "".join(chance.choices(alphabet, k=chance.randrange(1, 300))), chance.randrange(4, 90)
        fragments = list(split_text(text, budget, tokenizer))
        assert "".join(fragment for fragment, _ in fragments) == text
        assert all(len(tokenizer.encode(fragment)) == tokens <= budget for fragment, tokens in fragments)


def test_cuts_fall_between_paragraphs_or_else_between_sentences():
    tokenizer, text = Frontend(tiny_model("llama")).tokenizer, long_text(60)
    for document, ending in [(text, ".\n\n"), (text.replace("\n\n", " "), ". ")]:
        *fragments, _ = split_text(document, 300, tokenizer)
        assert fragments and all(fragment.endswith(ending) and tokens > 150 for fragment, tokens in fragments)


def test_all_questions_mark_the_same_end_of_their_document(frontend):
    image = {"type": "image_url", "image_url": {"url": data_url(noise_image(0)), "detail": "low"}}
    for document in (long_text(3), [image]):
        first = prepared(frontend, document, "What is it?").job
        second = prepared(frontend, document, "1. Name it.", {"type": "string"}).job
        assert first.fork_points == second.fork_points == (common_length(first.prompt, second.prompt),)


def test_rounds_go_on_until_one_answer_is_left_and_each_fits(frontend):
    rounds, parts = begun(prepared(frontend, long_text(300), schema={"type": "integer"}, max_tokens=100))
    sizes = []
    while not rounds.is_last:
        sizes.append(len(rounds))
        prompts = [frontend.tokenizer.decode(rounds.prepare(at).job.prompt) for at in range(len(rounds))]
        if rounds.round:
            assert all(f"<{at}>" in "".join(prompts) for at in range(sizes[-2]))
        for at in reversed(range(len(rounds))):
            rounds.accept(at, PartAnswer(f"<{at}>" + "z" * 95, at == 0))
    assert len(sizes) >= 2 and sizes == sorted(sizes, reverse=True)
    assert rounds.prepare(0).job.max_tokens == 100
    assert rounds.whole_response({}) == {
        "split": {"parts": len(parts), "rounds": len(sizes), "cut_off": len(sizes)},
    }


def test_questions_of_different_lengths_get_the_same_parts(frontend):
    short, long = (
        begun(prepared(frontend, long_text(80), question))[1] for question in ("Why?", "How so? " * 5)
    )
    assert short == long


def test_scanned_pages_are_split_in_their_order(frontend):
    urls = [{"url": data_url(noise_image(seed)), "detail": "low"} for seed in range(150)]
    pages = [{"type": "image_url", "image_url": url} for url in urls]
    rounds, parts = begun(prepared(frontend, pages))
    assert [page for part in parts for page in part] == pages
    assert all(len(rounds.prepare(at).job.prompt) + 20 <= CONTEXT for at in range(len(parts)))


def test_a_document_that_would_squeeze_out_its_answer_is_split(frontend):
    fitting = [prepared(frontend, long_text(count), max_tokens=None) for count in range(1, 30)]
    assert isinstance(fitting[-1], TooLong)
    assert min(each.job.max_tokens for each in fitting if not isinstance(each, TooLong)) >= CONTEXT // 8


def test_what_splitting_cannot_help_fails_with_the_numbers(frontend):
    with pytest.raises(RequestError, match=f"the context is {CONTEXT}"):
        Rounds(prepared(frontend, "Short", "Why? " * 1000))
    rounds, _ = begun(prepared(frontend, long_text(30)))
    with pytest.raises(RequestError, match="no two answers"):
        for at in range(len(rounds)):
            rounds.accept(at, PartAnswer("語" * 200, False))
