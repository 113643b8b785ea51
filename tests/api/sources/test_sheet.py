import io
import zipfile
from datetime import date, datetime

import openpyxl
import pyarrow.parquet as pq
import pytest

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_of, format_writer, workbook
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.status import Counts
from haloq.worker.cli.progress import summary
from support.chat import noise, prepare, respond, tiny_frontend
from support.documents import read_sheet

SCHEMA = {
    "properties": {"total": {}, "tags": {}, "seller": {"$ref": "#/$defs/party"}},
    "$defs": {"party": {"properties": {"name": {}, "local": {}}}},
}


def result(file, question, text=None, finish_reason="stop", **body):
    label = {"file": file, "question": question}
    if text is None:
        return Result(file, None, failure=Failure("empty_file", "it is empty"), label=label)
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return Result(file, None, {"choices": [choice], **body}, label=label)


def written(layout, results, form):
    file = io.BytesIO()
    with format_writer(file, layout, form) as write:
        for each in results:
            write(each)
    file.seek(0)
    return file


def rows(layout, results):
    return read_sheet(written(layout, results, "csv").read())


def one_answer(text, schema=None, form="csv", **body):
    layout = Layout.of("file", [], {"answer": schema})
    results = [result("a", "answer", text, **body)]
    return rows(layout, results)[0] if form == "csv" else written(layout, results, form)


def test_a_file_is_a_row_and_whatever_went_wrong_is_marked():
    answer = '{"total": 12.50, "tags": ["a", "b"], "seller": {"name": "Å", "local": true}}'
    whole, cut, failed, unfinished = rows(
        Layout.of("file", [], {"topic": None, "bill": SCHEMA}),
        [
            *(result("a", "topic", 'Ropes,\n"knots"', split={"parts": 3}), result("a", "bill", answer)),
            *(result("b", "topic", " Nets"), result("b", "bill", '{"total": 1', "length")),
            *(result("c", "topic"), result("c", "bill")),
            result("d", "bill", '{"total": -3, "seller": {"name": "B", "age": 4}}'),
        ],
    )
    assert whole == {
        "file": "a",
        "topic": 'Ropes,\n"knots"',
        "bill.total": "12.50",
        "bill.tags": "a; b",
        "bill.seller.name": "Å",
        "bill.seller.local": "true",
        "status": "ok",
        "notes": "topic: too long for the context, so answered in 3 parts and combined",
    }
    assert (cut["status"], cut["topic"], cut["bill.total"]) == ("cut off", "Nets", "")
    assert cut["notes"] == 'bill: cut off at the token limit\nbill: the answer so far: {"total": 1'
    assert (failed["status"], failed["notes"]) == ("error", "c: it is empty")
    assert (unfinished["status"], unfinished["bill.total"]) == ("unfinished", "-3")
    assert 'also in the answer: {"seller": {"age": 4}}' in unfinished["notes"]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r\n =1", "＝1", "- a list"])
def test_no_cell_becomes_a_formula(text):
    (row,) = rows(Layout.of("file", [], {text: None}), [result(text, text, text)])
    assert row["file"] == row[list(row)[1]] == list(row)[1]
    assert row["file"].startswith("'") and row["file"].replace("'", "") == text


def test_nor_does_one_where_semicolons_divide_cells():
    assert rows(Layout(), [Result("a;=1+1", 1, failure=Failure("x", "y"))])[0]["custom_id"] == "a;'=1+1"


def test_columns_of_the_same_name_are_told_apart():
    layout = Layout.of("row", ["status", "total"], {"answer": SCHEMA})
    assert layout.header()[:4] == ["row", "status (2)", "total", "total (2)"]
    assert layout.header()[-2:] == ["status", "notes"]


def test_an_answer_under_a_schema_is_its_value_and_not_its_json():
    assert one_answer('"caf\\u00e9"', {"enum": ["café"]})["answer"] == "café"
    assert one_answer('["a", "b"]', {"type": "array"})["answer"] == "a; b"
    assert one_answer("[1.50, 1e999]", {"type": "array"})["answer"] == "[1.50, 1e999]"
    assert one_answer('"quoted"')["answer"] == '"quoted"'
    enum = {"type": "json_schema", "json_schema": {"schema": {"enum": ["late"]}}}
    body = respond(prepare(frontend := tiny_frontend("llama"), response_format=enum), noise(frontend))
    assert rows(Layout(), [Result("a line of JSONL", 1, body)])[0]["answer"] == "late"


def test_flags_show_in_the_row_and_are_counted():
    cut = {"flags": [{"code": "max_length", "field": "total"}]}
    row = one_answer('{"total": "ab"}', SCHEMA, **cut)
    assert (row["status"], row["notes"]) == ("flagged", "total: cut short by the schema's maxLength")
    assert [one_answer(text)["status"] for text in ("", " \n", "0")] == ["flagged", "flagged", "ok"]
    assert one_answer("aaa", finish_reason="length", flags=[{"code": "repetition"}])["status"] == "flagged"
    tally = result("a", "answer", "", usage={"prompt_tokens": 1, "completion_tokens": 1}).tally()
    counts = Counts.of_tally(tally)
    assert (counts.succeeded, counts.flagged, counts.flags) == (1, 1, {"empty": 1})
    assert "flagged: 1. The answer is empty (1)" in summary(counts, 1, {})


def test_a_row_of_another_model_says_so():
    results = [
        result(name, "answer", "x", model="m", system_fingerprint=name[0]) for name in ("a", "b", "a2")
    ]
    first, other, same = (row["notes"] for row in rows(Layout("file"), results))
    assert (first, same) == ("", "") and other.endswith("build than the first row: m (b), not m (a)")


TYPED = {
    "properties": {
        "total": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "count": {"$ref": "#/$defs/count"},
        "paid": {"type": "boolean"},
        "due": {"type": "string", "format": "date"},
        "code": {"type": "string"},
        "serial": {"type": "integer"},
    },
    "$defs": {"count": {"enum": [1, 2]}},
}
TYPED_ANSWER = (
    f'{{"total": 12.50, "count": 2, "paid": false, "due": "2027-03-31", "code": "007", "serial": {10**20}}}'
)


def test_a_workbook_has_typed_cells_a_frozen_header_and_a_filter():
    sheet = openpyxl.load_workbook(one_answer(TYPED_ANSWER, TYPED, "xlsx")).active
    header, row = sheet.values
    assert header == ("file", *TYPED["properties"], "status", "notes")
    assert row == ("a", 12.5, 2, False, datetime(2027, 3, 31), "007", str(10**20), "ok", None)
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("B2", "A1:I2")


def test_parquet_has_typed_columns_and_names_what_they_cannot_hold():
    (row,) = pq.read_table(one_answer(TYPED_ANSWER, TYPED, "parquet")).to_pylist()
    assert list(row.values())[:-1] == ["a", 12.5, 2, False, date(2027, 3, 31), "007", None, "ok"]
    assert row["notes"].startswith(f"serial is {10**20}")


@pytest.mark.parametrize("text", ["=1+1", "{=A1}", "http://a.example", "<r><t>a</t></r>", "<r>&</r>", "12"])
def test_text_stays_text_in_a_workbook(text):
    file = one_answer(text, form="xlsx")
    cell = openpyxl.load_workbook(file).active["B2"]
    assert (cell.value, cell.data_type, cell.hyperlink) == (text, "s", None)
    assert b"<f" not in zipfile.ZipFile(file).read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("text", ["ab" * 40_000, "a" + "😀" * 20_000], ids=["letters", "pairs"])
def test_a_cell_over_the_limit_of_excel_is_kept_whole_on_another_sheet(text):
    book = openpyxl.load_workbook(one_answer(text, form="xlsx"))
    _, (_, cell, _, notes) = book["Results"].values
    _, *pieces = book["Long cells"].values
    assert "".join(piece for _, _, piece in pieces) == text and pieces[0][:2] == ("a", "answer")
    assert max(len(each.encode("utf-16-le")) for each in [cell, *(p[2] for p in pieces)]) <= 2 * 32_767
    assert "Long cells" in cell[-50:] and notes.startswith("answer: too long for a cell")


def test_rows_past_the_limit_of_excel_go_on_in_another_sheet(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    book = openpyxl.load_workbook(written(Layout("file"), [result(n, "answer", n) for n in "abc"], "xlsx"))
    assert [[row[0] for row in sheet.values] for sheet in book] == [["file", "a", "b"], ["file", "c"]]


@pytest.mark.parametrize("form", ["csv", "tsv", "xlsx", "parquet"])
def test_no_answer_stops_the_sheet(form):
    layout = Layout.of("file", [], {"answer": {"type": "number"}})
    texts = [
        "1" * 300_000 + "x",
        "9" * 300_000,
        "1e999999999",
        "[" * 900 + "]" * 900,
        '"\\ud800\\u0000"',
        ";" * 300_000,
    ]
    assert written(layout, [result(str(n), "answer", text) for n, text in enumerate(texts)], form).read()


def test_a_name_that_promises_another_format_is_refused():
    assert [format_of(name) for name in ("a.XLSX", "a.parquet", "a.out", "-")] == [
        "xlsx",
        "parquet",
        "jsonl",
        "jsonl",
    ]
    for name, as_csv in [("a.xls", False), ("a.xlsx", True)]:
        with pytest.raises(HaloqError, match=name):
            format_of(name, as_csv)
