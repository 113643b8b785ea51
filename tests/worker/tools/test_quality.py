import json
import math
import re

import numpy as np
import pytest

from haloq.api.wire.errors import HaloqError
from haloq.worker.tools.quality.panel import Case, ReferenceToken, read_panel
from haloq.worker.tools.quality.scoring import CaseScore, encode_case, score_case, summarize
from support.chat import tiny_frontend
from support.panels import write_panel

GENERAL = "deepseek-v4.1-flash-20260910-general"


def test_a_panel_is_read_from_its_checkout_or_copied_out_of_it(tmp_path):
    entry = {"token": "é", "logprob": -1, "bytes": [195], "top_logprobs": [{"token": "b", "bytes": None}]}
    response = {"choices": [{"logprobs": {"content": [entry]}}], "usage": {"prompt_tokens": 7}}
    folder = write_panel(tmp_path, [(" a\r\n", "b\n", response), ("c", "d", None)])
    cases = [
        Case("case_000", " a\r\n", "b\n", [ReferenceToken(b"\xc3", -1, b"b")], 7),
        Case("case_001", "c", "d", [], None),
    ]
    assert read_panel(folder).cases == read_panel(folder / "manifest.tsv").cases == cases
    assert read_panel(folder.rename(tmp_path / "copy")).cases == cases


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_spreadsheet_reads_the_same(tmp_path, encoding):
    manifest = write_panel(tmp_path, [("a", "b", None)]) / "manifest.tsv"
    panel = read_panel(manifest)
    quoted = re.sub(r"[^\t\n]+", r'"\g<0>"', manifest.read_text())
    manifest.write_text(quoted + "\t\n\n", encoding, newline="\r\n")
    assert read_panel(manifest) == panel


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("manifest.tsv", b"# nothing\n", "no cases"),
        ("manifest.tsv", b"\nid,a.txt,b.txt\n", "line 2: .*tabs"),
        ("manifest.tsv", b"id\tgone.txt\tgone.txt\n", "gone.txt"),
        ("prompts/case_000.txt", b"\xe9", "not UTF-8"),
        ("responses/case_000.json", json.dumps({"error": "busy"}).encode(), "case_000.json is not"),
    ],
)
def test_a_damaged_panel_is_refused_with_the_place(tmp_path, file, contents, message):
    folder = write_panel(tmp_path, [("a", "b", {"choices": [{}]})])
    (folder / file).write_bytes(contents)
    with pytest.raises(HaloqError, match=message):
        read_panel(folder)


def test_only_the_whole_general_panel_counts_as_it(tmp_path):
    def is_general(name, count):
        return read_panel(write_panel(tmp_path, [("a", "b", None)] * count, name)).is_general_100

    assert (is_general(GENERAL, 100), is_general(GENERAL, 99), is_general("other", 100)) == (
        True,
        False,
        False,
    )


def test_the_measures_follow_their_definitions():
    frontend = tiny_frontend("deepseek41")
    reference = [
        ReferenceToken(b"1", -0.5, b"1"),
        ReferenceToken(b"2", -1, b"9"),
        ReferenceToken(b"3", -2, b"8"),
    ]
    logits = np.zeros((3, 512), np.float32)
    logits[range(3), frontend.tokenizer.encode("193")] = math.log(511)

    def score(continuation, reference):
        encoded = encode_case(frontend, Case("id", "Hi", continuation, reference, None))
        assert (
            frontend.tokenizer.decode(encoded.prompt)
            == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
        )
        return score_case(frontend.tokenizer, encoded, [logits[:2], logits[2:]])

    hit, miss = math.log(2), math.log(1022)
    assert summarize([score("123", reference), score("723", reference)], judged=False) == {
        "cases": 2,
        "tokens": 6,
        "mean_nll": pytest.approx((hit + miss) / 2),
        "compared_tokens": 3,
        "top1_matches": 2,
        "top1_agreement": 2 / 3,
        "target_mae": pytest.approx((hit - 0.5 + miss - 1 + 2 - hit) / 3),
        "first_matches": 1,
        "mean_greedy_prefix": 0.5,
        "passed": None,
    }


@pytest.mark.parametrize(
    ("tokens", "mean_nll", "top1", "passed"),
    [
        (2994, 0.375, 2680, True),
        (2993, 0.36, 2700, False),
        (2994, 0.376, 2700, False),
        (2994, 0.36, 2679, False),
    ],
)
def test_the_pass_mark_needs_all_three(tokens, mean_nll, top1, passed):
    score = CaseScore("id", 1, tokens, mean_nll * tokens, 0, tokens, top1, 0)
    assert summarize([score], judged=True)["passed"] is passed
