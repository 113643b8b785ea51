import json
import math
import random
import tracemalloc
from functools import partial

import numpy as np
import pytest

from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.sheet import rows_of
from haloq.api.wire.evidence import Span
from haloq.worker.frontend.documents.question import prepare_request
from haloq.worker.frontend.evidence.numbers import Figures
from haloq.worker.frontend.evidence.passages import LONGEST_PASSAGE, Passages, bears_out
from haloq.worker.frontend.evidence.picking import PICK_TOKENS, Picker
from haloq.worker.frontend.evidence.values import Value, scalars
from haloq.worker.frontend.frontend import Frontend
from support.chat import SUBMITTED_AT, USER, noise, prepare, respond, scripted, tiny_frontend, varied_texts
from support.documents import long_text, picture, write_pdf
from support.engines import engine_for
from support.inquiries import inquire
from support.vision import tiny_vision

CONTEXT = 1024


def value(answer):
    return Value.of(list(scalars(json.dumps(answer).encode())))


def passages_of(text):
    return Passages(text, [Span(start=0, end=len(text))])


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def object_of(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("answer", "supporting", "other"),
    [
        (1234.5, ["EUR 1,234.50", "1.234,50 €", "1 234,5", "CHF 1'234.50"], ["12,345", "1234.55", "1,234"]),
        (120, ["120.00", "x120", "2 120"], ["1200", "1,120", "120.5", "0.120", "1.120,00"]),
        (1_500_000, ["$1.5 million", "15,00,000", "1,5 Mio."], ["1.5", "1.5 miles"]),
        (0.19, ["19%", "19 percent", "0,19"], ["19"]),
        (21, ["twenty-one days"], ["twenty days"]),
        (60, ["~~30~~ 60 days"], ["~~60~~ 30 days"]),
        (-75, ["-75.00", "(75)", "75.00-"], ["75"]),
        (
            "2027-03-31",
            ["31 March 2027", "31.03.2027", "3/31/27", "2027-03-31"],
            ["31 May 2027", "March 2027"],
        ),
        ("It costs 1,200 for 3 days", ["3 days: 1200"], ["3 days: 120"]),
        ([5, 7], ["5 and 7"], ["5 and 8"]),
    ],
)
def test_a_number_is_borne_out_however_it_is_written(answer, supporting, other):
    figures = value(answer).figures()
    assert [text for text in supporting + other if bears_out(Figures.of(text), figures)] == supporting


def test_a_value_is_found_whole_with_the_passages_around_it():
    text = "Subtotal: 1,120.00\nTotal:\n120\nAnnual report of Ann\nBerg. It ends. Item 5\nItem 7\nPaid: no"
    passages = passages_of(text)
    for answer, found in [
        (120, ["Total:\n120"]),
        ("ann berg", ["Annual report of Ann\nBerg."]),
        ("Annu", []),
        ([5, 7], ["Item 5\nItem 7"]),
        ("No", []),
    ]:
        assert list(map(passages.text_of, passages.bearing(value(answer).claims()))) == found


def test_the_passages_of_a_table_of_figures_take_a_few_bytes_for_each_character():
    text = "".join(f"{number}.25\n" for number in range(1000, 4000))
    passages_of("1").bearing(value(1).claims())  # so that all is imported
    tracemalloc.start()
    passages = passages_of(text)
    found = passages.bearing(value(2345.25).claims())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(map(passages.text_of, found)) == ["2345.25"] and peak_bytes < 10 * len(text)


@pytest.mark.parametrize("run", ["1", "1,", "1 ", " ", ". ", "a", "\n", '"', "\\", "語", "- "])
def test_a_long_run_of_one_kind_is_cut_and_searched(run):
    passages = passages_of(text := run * 100_000)
    assert all(each.end - each.start <= LONGEST_PASSAGE for each in passages)
    assert all(text[each.start : each.end].strip() for each in passages.bearing(value(run * 30).claims()))
    assert not bears_out(Figures.of(text), value(77).figures())


def test_a_model_that_writes_at_random_can_only_pick_a_passage_or_none():
    frontend, picked = tiny_frontend("llama"), set()
    texts = ['"Quoted" start', "Total", "Total 5", "Total 55", "a\\b /x/ \x7f", *varied_texts(30)]
    passages = passages_of("\n\n".join(texts))
    for seed in range(80):
        picker = Picker(passages, candidates := random.Random(seed).sample(list(passages), 6))
        body = {"messages": [USER], "logprobs": True, "max_tokens": PICK_TOKENS}
        prepared = frontend.prepare(
            "a", "/v1/chat/completions", body, seed=seed, submitted_at=SUBMITTED_AT, grammar=picker.grammar()
        )
        response = respond(prepared, noise(frontend, seed))
        passage, written = picker.pick(response).passage, response["choices"][0]["message"]["content"]
        assert passage in (None, *candidates)
        assert f' "{passages.text_of(passage) if passage else ""}"'.startswith(written.rstrip("\ufffd"))
        picked.add(passage)
    assert None in picked and len(picked) > 10


def test_confidence_is_the_probability_of_a_value_among_those_allowed():
    frontend = tiny_frontend("llama")
    tokenizer, answer = frontend.tokenizer, '{"a": 7, "b": 3}'
    script, (seven,), (eight,), (letter,) = (tokenizer.encode(text) for text in (answer, "7", "8", "x"))

    def logits_after(tokens):
        logits = np.zeros(tokenizer.size, np.float32)
        logits[script[len(tokens)]] = 50
        if script[len(tokens)] == seven:
            logits[eight], logits[letter] = 50 - math.log(3), 55
        return logits

    schema = object_of(a={"type": "integer"}, b={"type": "integer"})
    prepared = prepare(frontend, response_format=json_format(schema), evidence=True, temperature=0)
    response = respond(prepared, logits_after)
    assert response["evidence"] == {"a": {"confidence": 0.75}, "b": {"confidence": 1.0}}
    assert response["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(("wanted", "flagged"), [("Oslo", False), ("Osl", False), ("Oslofjord", True)])
def test_a_string_is_flagged_only_if_its_limit_cut_it(wanted, flagged):
    frontend = tiny_frontend("llama")
    schema = object_of(
        cities={"type": "array", "items": {"$ref": "#/$defs/city"}, "minItems": 1, "maxItems": 1}
    )
    schema["$defs"] = {"city": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]}}
    script = f'{{"cities": ["{wanted}"]}}'

    def logits_after(tokens):
        logits, written = np.zeros(frontend.tokenizer.size, np.float32), frontend.tokenizer.decode(tokens)
        logits[[frontend.tokenizer.encode(text)[0] for text in '"]}']] = 20
        if script.startswith(written):
            logits[frontend.tokenizer.encode(script[len(written)])] = 50
        return logits

    response = respond(prepare(frontend, response_format=json_format(schema), temperature=0), logits_after)
    assert json.loads(response["choices"][0]["message"]["content"]) == {"cities": [wanted[:4]]}
    assert response.get("flags") == ([{"code": "max_length", "field": "cities"}] if flagged else None)


def test_an_answer_that_repeats_itself_is_stopped_if_that_is_asked_for():
    frontend, counting = tiny_frontend("llama"), " ".join(map(str, range(80)))

    def answer(text, **body):
        response = respond(prepare(frontend, max_tokens=600, temperature=0, **body), scripted(frontend, text))
        choice = response["choices"][0]
        return choice["message"]["content"], choice["finish_reason"], response.get("flags")

    looping = "Well. " + "It is a rope, and " * 30
    assert answer(looping) == (looping, "stop", None)
    assert answer(counting, stop_repeats=True) == (counting, "stop", None)
    text, *ending = answer(looping, stop_repeats=True)
    assert 4 <= text.count("rope") <= 8 and ending == ["length", [{"code": "repetition", "field": None}]]


@pytest.fixture(scope="module", params=["llama", "deepseek41"])
def model(request):
    path, vision = tiny_vision(request.param)
    with engine_for(path, context=CONTEXT, vision=vision) as engine:
        yield engine, Frontend(path, CONTEXT, vision)


def sheet(model, place, prompt, schema, known=None, max_tokens=400, **asking):
    """The weights are random, so the schemas here allow one value each."""
    questions = [Question("answer", prompt, schema)]
    if max_tokens < 400:  # too few for the spaces that such a model may put into an object
        questions = [
            Question(name, f"{prompt} {name}", rules) for name, rules in schema["properties"].items()
        ]
    source = Recipe([str(place)], questions, Asking(max_tokens=max_tokens, evidence=True, **asking)).open()
    results, layout = inquire(*model, source, known), source.layout()
    rows = [dict(zip(layout.header(), row.cells(layout), strict=True)) for row in rows_of(layout, results)]
    return rows, results


BILL = object_of(total={"const": 1250}, fee={"const": 77}, buyer={"const": None})


@pytest.mark.parametrize("filler_pages", [1, 5])
def test_a_quote_has_its_page_in_a_whole_or_a_split_document(model, tmp_path, filler_pages):
    pages = [long_text(4 if filler_pages > 1 else 1)] * filler_pages
    write_pdf(tmp_path / "bill.pdf", *pages, "Thank you.\nThe total is 1,250.00 euros.", "Or 770.5")
    ask = partial(sheet, model, tmp_path, "What is owed?", BILL, {}, 20 if filler_pages > 1 else 400)
    (row,), results = ask()
    assert ("split" in results[0].body) == (filler_pages > 1)
    assert (row["total.quote"], row["total.page"]) == ("The total is 1,250.00 euros.", str(filler_pages + 1))
    entry = next(iter(results[0].body["evidence"].values()))
    assert (entry["before"].strip(), entry["after"].strip()) == ("Thank you.", "")
    assert 0 <= float(row["total.confidence"]) <= 1 and (row["buyer.quote"], row["buyer.page"]) == ("", "")
    assert row["status"] in ("flagged", "cut off") and "fee: it states a number that" in row["notes"]
    assert row["notes"].count("it states a number") == 1
    assert ask()[0] == [row]  # from the answers to the parts, as after a crash


def test_quotes_share_the_prefill_and_change_no_answer(model, tmp_path):
    engine, frontend = model
    (tmp_path / "a.txt").write_text(text := "Unlike any other. " + long_text(2))
    schema = object_of(a={"type": "string", "maxLength": 8}, b={"type": "boolean"}, c={"enum": [1, 2, 3]})
    _, (result,) = sheet(model, tmp_path, "What?", schema)
    assert result.body["usage"]["prompt_tokens_details"]["cached_tokens"] >= 3 * len(
        frontend.tokenizer.encode(text)
    )
    (plain,) = Recipe([str(tmp_path)], [Question("answer", "What?", schema)], Asking(max_tokens=400)).open()
    prepared = prepare_request(frontend, plain, 0, 0.0)
    engine.submit(prepared.job)
    while not engine.idle:
        engine.step()
    assert prepared.answers[0].parser.result().content == result.text


@pytest.mark.parametrize("prompt", ["Is 1250 the total of {text}?", "Is 1250 the total?"])
def test_a_row_is_quoted_from_its_cells_and_never_from_the_prompt(model, tmp_path, prompt):
    (tmp_path / "t.csv").write_text("id,text\n1,Late again. We paid 1250 for it.\n2,Nothing to say\n")
    (first, second), (result, _) = sheet(model, tmp_path / "t.csv", prompt, {"const": 1250})
    assert (first["answer.quote"], first["status"]) == ("We paid 1250 for it.", "ok")
    assert result.body["evidence"]["answer"]["column"] == "text"
    assert second["answer.quote"] in ("", "2", "Nothing to say") and second["status"] == "flagged"


def test_a_value_from_an_image_has_no_quote_and_says_so(model, tmp_path):
    picture("1250").save(tmp_path / "a.png")
    (row,), _ = sheet(model, tmp_path, "What is owed?", {"const": 1250}, detail="low")
    assert (row["answer.quote"], row["status"]) == ("", "ok")
    assert row["notes"] == "read from an image, so there is no quote"
