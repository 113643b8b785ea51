import gzip
import io
import json
import random
import tracemalloc

import pytest

from haloq.api.sources import jsonl
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.store.records import PackedRequest
from haloq.api.store.routes import Router
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Result
from haloq.api.wire.source import BadLine, Request
from support.service import chat_line, chat_lines, write_jsonl

LINES = [chat_line("a", "Grüße\u2028\u0085\x1c 😀"), chat_line("b", "second")]
TEXTS = [json.dumps(line, ensure_ascii=False) for line in LINES]
CLEAN = "\n".join(TEXTS) + "\n"


def read(content):
    return list(JsonlSource(io.BytesIO(content), "input"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.encode() + b"\x1a",
        ("\n \t\n" + "\n\n".join(TEXTS) + "\n\n").encode(),
        b"".join((text + "\n").encode("utf-8-sig") for text in TEXTS),
        "\n".join(json.dumps(line) for line in LINES).encode(),
        json.dumps(LINES).encode(),
        json.dumps(LINES, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
        json.dumps({"requests": LINES}, indent=1).encode("utf-8-sig"),
        "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
        "".join(f"{text},\n" for text in TEXTS).encode(),
        f"```jsonl\n// two requests\n{TEXTS[0][:-1]},}}\n{TEXTS[1]}\n```".encode(),
        f"```json\n{json.dumps(LINES, indent=1)}\n```".encode(),
    ],
    ids=range(20),
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    items = read(content)
    assert [(item.custom_id, item.body) for item in items] == [(x["custom_id"], x["body"]) for x in LINES]
    assert [item.seed for item in items] == [item.seed for item in read(CLEAN.encode())]
    assert JsonlSource(io.BytesIO(content), "input").measure().requests == 2


@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        (b"{not json", "invalid_json_line", "column 2"),
        (b"[1]", "invalid_json_line", "one JSON object"),
        (b'{"custom_id": "x", "body": NaN}', "invalid_json_line", "NaN"),
        (b'{"custom_id": ' + b"1" * 5000 + b"}", "invalid_json_line", "digits"),
        ('{"custom_id": "é"}'.encode("cp1252"), "invalid_json_line", "UTF-8"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, "invalid_json_line", "100 levels"),
        (b"[" * 100_000, "invalid_json_line", "100 levels"),
        (chat_line("a"), "duplicate_custom_id", "line 1"),
        (chat_line("x") | {"custom_id": 7}, "invalid_request", "custom_id"),
        (chat_line("x" * 513), "invalid_request", "512"),
        (chat_line("x") | {"url": "/v1/embeddings"}, "invalid_url", "/v1/embeddings"),
        (chat_line("x") | {"method": "GET"}, "invalid_request", "POST"),
        (chat_line("x") | {"body": []}, "invalid_request", "body"),
        (chat_line("x", model="\ud800"), "invalid_request", "model"),
    ],
    ids=range(14),
)
def test_a_bad_line_fails_alone_with_its_number(bad, code, words):
    bad = bad if isinstance(bad, bytes) else json.dumps(bad).encode()
    first, failed, last = read(b"\n".join([TEXTS[0].encode(), b"", bad, TEXTS[1].encode()]))
    assert (first.line, failed.line, last.line) == (1, 3, 4)
    assert isinstance(first, Request) and isinstance(last, Request)
    assert failed.error.code == code and words in failed.error.message


def test_a_line_past_the_limit_is_skipped_whole(monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARACTERS", len(TEXTS[1]))
    too_long, fitting = read((TEXTS[1] + " " * 3 * 2**20 + "x\n" + TEXTS[1] + "\n").encode())
    assert too_long.error.code == "line_too_long"
    assert (fitting.custom_id, fitting.line) == ("b", 2)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(HaloqError, match=r"absent\.jsonl: No such file"):
        JsonlSource.from_path(tmp_path / "absent.jsonl")
    with pytest.raises(HaloqError, match="unpack it first"):
        read(gzip.compress(CLEAN.encode()))


def test_the_seed_depends_on_the_id_and_the_content():
    lines = [chat_line("a"), chat_line("b"), chat_line("a", "Other")]
    assert len({read(json.dumps(line).encode())[0].seed for line in lines}) == 3


def test_memory_does_not_grow_with_the_lines(tmp_path):
    source = JsonlSource.from_path(write_jsonl(tmp_path / "in.jsonl", chat_lines(10_000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in source) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rounds", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_any_damage_gives_items_that_can_be_stored(rounds):
    generator = random.Random(1)
    splinters = [b"\n", b"\0", b'"', b"\\ud800", b"\xff", b"{", b"[", b"]", b"null", b"1e999", b"true", b":"]
    kinds, texts = set(), [CLEAN, json.dumps(LINES, indent=1)]
    for _ in range(rounds):
        content = bytearray(
            generator.choice(texts).encode(generator.choice(["utf-8", "utf-8", "utf-16", "utf-32"]))
        )
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(content) + 1)
            content[at : at + generator.choice([0, 1, 9])] = generator.choice(splinters)
        for item in read(bytes(content[: generator.choice([len(content), generator.randrange(300)])])):
            kinds.add(type(item))
            if isinstance(item, BadLine):
                assert json.loads(Result.of_bad_line(item).output_line())["error"]["message"].startswith(
                    "line"
                )
            else:
                assert PackedRequest.of(item).unpack() == (item, item.seed)
                assert Router().route(item, 0)["tokens"] > 0
    assert kinds == {Request, BadLine}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "damage", ['"a "quote"', '"open', "[" * 5000, "1" * 5000, json.dumps("x" * 300_000)], ids=range(5)
)
def test_a_bad_request_of_an_array_fails_alone(monkeypatch, indent, damage):
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARACTERS", 200_000)
    lines = [chat_line(str(n), "bad" if n == 300 else "é" * 20_000 * (n == 5)) for n in range(600)]
    items = read(json.dumps(lines, indent=indent).replace('"bad"', damage).encode())
    assert [item.custom_id for item in items] == [None if n == 300 else str(n) for n in range(600)]


def test_an_array_that_is_cut_short_says_so():
    *whole, end = read(json.dumps(LINES)[:-1].encode())
    assert len(whole) == 2 and "cut short" in end.error.message
