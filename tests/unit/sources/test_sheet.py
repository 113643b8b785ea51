import pytest

from haloq.api.sources.sheet import Layout, Sheet
from haloq.api.wire.results import Failure, Result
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


def rows(layout, results):
    sheet = Sheet(layout)
    return read_sheet(b"".join(map(sheet.add, results)) + sheet.end())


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
