"""The manual is current, holds together, and stays short."""

import re
import shlex
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from haloq.worker.cli.commands import all_commands
from support.shared import CHECKOUT

DOCS = CHECKOUT / "docs"
PAGES = sorted([*CHECKOUT.glob("*.md"), *DOCS.rglob("*.md")])
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


def prose(page):
    return CODE.sub("", page.read_text())


def links(page):
    """The files in the checkout that a page points to, each with an anchor or an empty string."""
    for target in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(page))):
        if not target.scheme:
            yield (page.parent / target.path).resolve() if target.path else page, target.fragment


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def example_commands(page):
    for language, code in CODE.findall(page.read_text()):
        if language in ("sh", "console"):
            call = r"(?:^|^\$ |\$\(|\.venv/bin/)haloq ([^\n]*)"
            for line in re.findall(call, code.replace("\\\n", " "), re.MULTILINE):
                yield shlex.split(line.partition(" | ")[0], comments=True)


def flags_of(command):
    return {flag for option in command.params for flag in option.opts + option.secondary_opts}


def words(pages):
    return sum(len(page.read_text().split()) for page in pages)


def test_the_generated_pages_are_current():
    check = subprocess.run([sys.executable, DOCS / "generate.py", "--check"], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_lists_every_page():
    readme = CHECKOUT / "README.md"
    assert set(PAGES) - {file for file, _ in links(readme)} == {readme}


def test_examples_use_real_commands_and_options():
    root, examples = all_commands(), [each for page in PAGES for each in example_commands(page)]
    assert len(examples) > 50
    for arguments in examples:
        command = root
        for name in arguments:
            if hasattr(command, "commands"):
                command = command.commands[name]
        known = flags_of(command) | (flags_of(root.commands["worker"]) if arguments[0] == "serve" else set())
        assert {word for word in arguments if word.startswith("--")} <= known, arguments


@each_page
def test_the_paths_that_a_page_names_exist(page):
    named = re.findall(r"[` ]((?:api|worker|native|tests|docs|examples)/[\w/.-]*[\w/])", page.read_text())
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


def test_a_new_user_can_finish_it():
    assert words([DOCS / "first-run.md"]) < 1000
    assert words((DOCS / "guides").glob("*.md")) < 8000
