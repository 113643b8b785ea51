"""Runs the walk-through of docs/guides/schedules.md as it is written."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.documents import picture, read_sheet, write_docx, write_pdf
from support.vision import SMOLVLM, tiny_vision

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "schedules.md"


def fill(inbox):
    (inbox / "photos").mkdir(parents=True)
    (inbox / "notes.txt").write_bytes("The team meets in Zürich on Monday.".encode("cp1252"))
    (inbox / "boat.html").write_text("<h1>For sale</h1><p>A green boat, moored in Lisbon.")
    write_docx(inbox / "letter.docx", "Dear Ann,", "the yellow house in Dublin is sold.")
    write_pdf(inbox / "bill.pdf", "Invoice from Bergen: 40 m of rope, 90 euros.")
    write_pdf(inbox / "scan.pdf", picture("PARIS", size=(420, 594)))
    picture(colour="red").save(inbox / "photos" / "one.jpg")
    picture(colour="blue").save(inbox / "photos" / "two.png")


def walk_through(haloq, redis_server, **settings):
    """Returns the rows of the full run by file."""
    section = PAGE.read_text().partition("## Walk-through")[2].partition("\n## ")[0]
    exports, *steps = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert SMOLVLM in exports
    fill(haloq.folder / "inbox")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"HALOQ_REDIS": redis_server.url, "HALOQ_THREADS": "1", "PATH": path} | settings
    shell = haloq.start("-ec", "".join(steps), program=["bash"], env=environment, cwd=haloq.folder)
    try:
        assert shell.process.wait(850) == 0, shell.stderr
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.process.pid, signal.SIGKILL)
    assert "21 of 21 requests can run" in shell.stdout
    assert "(6 reused" in shell.stderr
    assert re.search(r"last .* completed: .*[67] unchanged.*\n  next .* 02:00:00 CES?T", shell.stdout)

    answers = read_sheet(haloq.folder / "answers.csv")
    assert list(answers[0]) == ["file", "subject", "colour", "facts.city", "facts.invoice", "status", "notes"]
    assert len(answers) == 7 and all(row["status"] != "error" for row in answers)
    assert read_sheet(haloq.folder / "sample.csv") == answers[:2]
    first, second = map(read_sheet, sorted((haloq.folder / "results").iterdir()))
    assert first == answers
    assert [(row["file"], row["status"] == "error") for row in second] == [("notes.txt", False)]
    return {row["file"]: row for row in answers}


def test_the_walk_through_with_a_tiny_model(haloq, redis_server):
    model, vision = tiny_vision("llama")
    walk_through(haloq, redis_server, HALOQ_MODEL=str(model), HALOQ_VISION=str(vision))


@pytest.mark.slow
def test_the_walk_through_with_a_real_model(haloq, redis_server):
    rows = walk_through(haloq, redis_server, HALOQ_MODEL=SMOLVLM)
    assert "red" in rows["photos/one.jpg"]["colour"].lower()
    assert "blue" in rows["photos/two.png"]["colour"].lower()
    assert "green" in rows["boat.html"]["colour"].lower()
    assert "paris" in (rows["scan.pdf"]["subject"] + rows["scan.pdf"]["facts.city"]).lower()
    assert all(row["facts.invoice"] in ("true", "false") for row in rows.values())
