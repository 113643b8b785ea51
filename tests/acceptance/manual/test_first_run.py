"""Runs docs/first-run.md as it is written, from the line after the installation, with a tiny model."""

import os
import re
import shutil
import sys
from pathlib import Path

from openpyxl import load_workbook

from support.shared import CHECKOUT


def rows_of(path):
    return list(load_workbook(path).active.values)


def test_a_folder_becomes_a_sheet_and_then_a_schedule(haloq, model):
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/first-run.md").read_text(), re.DOTALL)
    _install, _export, questions, run, serve, add, fire = blocks
    shutil.copytree(CHECKOUT / "examples/invoices", haloq.folder / "inbox")
    settings = {"HALOQ_MODEL": str(model), "HALOQ_THREADS": "1", "HALOQ_PORT": "0"}
    settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def shell(script):
        return haloq.start("-ec", script, program=["bash"], env=settings, cwd=haloq.folder)

    shell(questions + run).finish()
    answers = rows_of(haloq.folder / "answers.xlsx")
    assert answers[0] == ("file", "sender", "summary", "status", "notes")
    assert [row[0] for row in answers[1:]] == ["paint.html", "rope.txt", "sails.eml"]

    shell(f"exec {serve}").wait_for("serving")
    fired = shell(add + fire).finish()
    assert "02:00:00" in fired.stdout and "no scheduler" not in fired.stdout
    (nightly,) = (haloq.folder / "results").glob("*.xlsx")
    assert rows_of(nightly) == rows_of(haloq.folder / "all.xlsx") == answers
