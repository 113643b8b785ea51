import json

import pytest

from haloq.api.sources.grading import Difference, grade, is_same
from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_writer
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Failure, Result

SCHEMA = {"properties": {"total": {"type": "number"}, "due": {"type": "string", "format": "date"}}}
ANSWERS = {
    "a.pdf": ("Rope.", {"total": 1200.5, "due": "2027-03-31"}),
    "b.pdf": ("=Nets", {"total": 7, "due": None}),
    "c.pdf": None,
    "d.pdf": ("Not expected", {}),
}
EXPECTED = (
    "Right answers\n\nFile;Topic;bill.total;bill.due;notes\n"
    "a.pdf;rope;1.200,50;31.03.2027;seen\nb.pdf;=nets;70;;\nc.pdf;;;;\ne.pdf;x;1;;\n"
)


def write_results(path):
    layout = Layout.of("file", [], {"topic": None, "bill": SCHEMA}, evidence=True)
    with path.open("wb") as file, format_writer(file, layout, path.suffix[1:]) as write:
        for name, answers in ANSWERS.items():
            texts = answers and (answers[0], json.dumps(answers[1]))
            for question, text in zip(layout.answers, texts or (None, None), strict=True):
                body = text and {
                    "id": "c",
                    "choices": [{"message": {"content": text}, "finish_reason": "stop"}],
                }
                failure = None if text else Failure("empty_file", "it is empty")
                write(Result(f"{name}#{question}", None, body, failure, {"file": name, "question": question}))
    return path


@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet", "jsonl"])
def test_each_field_has_its_accuracy_and_the_rows_that_differ_are_named(tmp_path, form):
    (expected := tmp_path / "expected.csv").write_text(EXPECTED)
    grades = grade(results := write_results(tmp_path / f"results.{form}"), expected)
    assert (grades.rows, grades.missing) == (3, ["e.pdf"])
    assert grades.right == {"Topic": 2, "bill.total": 1, "bill.due": 2}
    assert grades.differences[0] == Difference("b.pdf", "bill.total", "70", "7", "ok")
    assert {(each.key, each.status) for each in grades.differences[1:]} == {("c.pdf", "error")}
    if form != "jsonl":
        assert grade(results, results).right == {"topic": 3, "bill.total": 3, "bill.due": 3}


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        ("name,topic\na.pdf,x\n", "do not share the column 'name'"),
        ("file,colour\na.pdf,x\n", "names no column of"),
        ("file,topic\na.pdf,x\na.pdf,y\n", "line 3: 'a.pdf' has an earlier row"),
        ("file,topic\nz.pdf,x\n", "no file of"),
    ],
)
def test_a_sheet_that_cannot_be_matched_names_the_cause(tmp_path, expected, message):
    (tmp_path / "expected.csv").write_text(expected)
    with pytest.raises(HaloqError, match=message):
        grade(write_results(tmp_path / "results.csv"), tmp_path / "expected.csv")


def test_values_are_the_same_only_if_they_mean_the_same():
    for expected, answer in [
        ("Yes", "true"),
        ("1,200", "1200.0"),
        ("31 March 2027", "2027-03-31"),
        ("a  b", "A b."),
        ("1250.5 €", "1250.50"),
        ("-$1,200", "-1200"),
    ]:
        assert is_same(expected, answer)
    for expected, answer in [
        ("007", "7"),
        ("1200", "1.200"),
        ("01/02/2027", "2027-02-01"),
        ("1", "true"),
        ("", "0"),
        ("$5", "€5"),
        ("€", ""),
    ]:
        assert not is_same(expected, answer)
