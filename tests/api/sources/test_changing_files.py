"""Files that are written to while they are read."""

import os

import pytest

from haloq.api.documents.reader import DocumentReader
from haloq.api.documents.stamps import FileStamp
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.errors import FileChangedError
from support.service import chat_lines, wait_until, write_jsonl


def rewrite_keeping_its_time(path):
    before = path.stat()

    def write():
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns != before.st_ctime_ns  # the kernel's clock moves in ticks

    wait_until(write, every=0.001)


def replace_by_rename(path):
    (other := path.with_name("other")).write_bytes(b"new")
    other.replace(path)


@pytest.mark.parametrize(
    ("act", "while_open", "by_name"),
    [
        (lambda path: path.write_bytes(b"longer"), True, True),
        (rewrite_keeping_its_time, True, True),
        (replace_by_rename, False, True),
        (lambda path: path.unlink(), False, False),
        (lambda path: path.rename(path.with_name("moved")), False, False),
        (lambda path: path.chmod(0o400), False, False),
        (lambda path: path.with_name("link").hardlink_to(path), False, False),
    ],
)
def test_only_other_bytes_count_as_a_change(tmp_path, act, while_open, by_name):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("rb") as file:
        stamps = FileStamp(path, file.fileno()), FileStamp(path)
        act(path)
        assert [stamp.has_changed() for stamp in stamps * 2] == [while_open, by_name] * 2


@pytest.mark.parametrize("lines_left", [0, 3000])
def test_jsonl_that_is_rewritten_is_neither_mixed_nor_cut(tmp_path, lines_left):
    items = iter(JsonlSource.from_path(write_jsonl(tmp_path / "in.jsonl", chat_lines(2000))))
    next(items)
    write_jsonl(tmp_path / "in.jsonl", chat_lines(lines_left))
    with pytest.raises(FileChangedError, match=r"in\.jsonl changed"):
        next(items)


def test_a_table_that_is_replaced_is_not_read_under_its_old_header(tmp_path):
    (path := tmp_path / "table.csv").write_text("id,text\n1,one\n")
    source = Recipe([str(path)], [Question("answer", "{text}")]).open()
    path.write_text("text,id\nthree,3\n")
    with pytest.raises(FileChangedError):
        list(source)


def test_a_document_that_is_being_written_fails_alone(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("A beginning")
    read = DocumentReader.read

    def read_beside_a_writer(reader, path):
        document = read(reader, path)
        (tmp_path / "a.txt").write_text("A beginning, and the rest")
        return document

    monkeypatch.setattr(DocumentReader, "read", read_beside_a_writer)
    changed, sound = Recipe([str(tmp_path)], [Question("answer", "What?")]).open()
    assert changed.error.code == "file_changed" and sound.body
