"""surface.txt lists the names that a release has promised. Lines are added to it, and never changed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.shared import CHECKOUT

PROMISED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def present():
    program = [sys.executable, "-P", CHECKOUT / "tests/support/surface.py"]
    return set(subprocess.run(program, capture_output=True, text=True, check=True).stdout.splitlines())


def test_no_promised_name_is_gone(present):
    assert sorted(PROMISED - present) == []


def test_a_new_name_is_added_to_the_list(present):
    """The classes may have more attributes than they promise."""
    assert sorted(line for line in present - PROMISED if not line.startswith("attribute ")) == []


def test_the_reference_has_every_promised_name():
    text = "".join(page.read_text() for page in (CHECKOUT / "docs/reference").glob("*.md"))
    words = set(re.findall(r"[\w/{}-]+", text)) | set(re.findall(r"\w+", text))

    def name_in(line):
        name = line.split()[2 if line.startswith("parameter ") else -1]
        return re.split(r"[=(]", name)[0].rpartition(".")[2]

    assert sorted(line for line in PROMISED if name_in(line) not in words) == []
