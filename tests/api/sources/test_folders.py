import json
import os

import pytest

from haloq.api.sources.listing import list_files
from haloq.api.sources.questions import Asking, Question, questions_of_prompts, read_questions
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.errors import HaloqError
from support.documents import picture

SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "string"}}}
QUESTIONS = [Question("topic", "What about?"), Question("facts", "Which facts?", SCHEMA)]


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("Text")
    return folder


def test_a_folder_is_walked_in_order_without_clutter_results_or_loops(tmp_path):
    clutter = [
        ".DS_Store",
        ".git/config",
        "~$a.docx",
        "Thumbs.db",
        "b.pdf.crdownload",
        "__MACOSX/a",
        "out/r.csv",
    ]
    make(tmp_path, "b.txt", "a/z.txt", "a/[1] *.txt", *clutter)
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert list(list_files([str(tmp_path)], [tmp_path / "out"])) == ["a/[1] *.txt", "a/z.txt", "b.txt"]
    assert list(list_files([f"{tmp_path}/*/*.csv"], [tmp_path / "out"])) == []


def test_patterns_and_lists_name_files_from_their_common_folder(tmp_path):
    root = make(tmp_path / "[2026]", "x/a.pdf", "x/b.txt", "y/deep/c.pdf")
    assert list(list_files([f"{root}/**/*.pdf"])) == ["x/a.pdf", "y/deep/c.pdf"]
    assert list(list_files([f"{root}/x/b.txt", f"{root}/x/a.pdf", f"{root}/x/a.pdf"])) == ["a.pdf", "b.txt"]
    for missing in (f"{root}/z", f"{root}/z/*.pdf"):
        with pytest.raises(HaloqError, match=r"cannot read .*/z: No such"):
            list_files([missing])


def test_a_name_changes_nothing_but_the_name(tmp_path):
    names = ["plain.txt", '=1+1 "é"\n#.TXT', os.fsdecode(b"caf\xe9"), "-rf"]
    requests = list(Recipe([str(make(tmp_path, *names))], QUESTIONS[:1]).open())
    assert {request.custom_id for request in requests} == {"plain.txt", names[1], "caf\\xe9", "-rf"}
    assert len({(request.digest, request.seed) for request in requests}) == 1


def test_the_document_comes_before_each_question_and_its_schema(tmp_path):
    picture().save(make(tmp_path, "a.txt") / "b.png")
    (tmp_path / "c.txt").touch()
    source = Recipe([str(tmp_path)], QUESTIONS, Asking("Be brief.", 9, detail="low")).open()
    topic, facts, image, _, *empty = source
    assert source.measure().requests == 6
    assert (facts.custom_id, facts.label) == ("a.txt#facts", {"file": "a.txt", "question": "facts"})
    system, user = facts.body["messages"]
    assert (system["content"], [part["text"] for part in user["content"]]) == (
        "Be brief.",
        ["Text", "Which facts?"],
    )
    assert facts.body["schema_position"] == "last"
    assert [topic.body[name] for name in ("reasoning_effort", "temperature", "max_tokens")] == ["none", 0, 9]
    assert image.body["messages"][1]["content"][0]["image_url"]["detail"] == "low"
    assert [bad.error.code for bad in empty] == ["empty_file"] * 2


def test_identity_follows_content_and_questions_but_not_times(tmp_path):
    def identity(questions=QUESTIONS):
        return Recipe([str(tmp_path)], questions).open().identity()

    first = identity() and make(tmp_path, "a.txt") and identity()
    os.utime(tmp_path / "a.txt", (0, 0))
    assert identity() == first != identity(QUESTIONS[:1])
    (tmp_path / "a.txt").write_text("Tent")
    assert identity() != first


LISTED = [
    {"name": "topic", "prompt": "What about?"},
    {"name": "facts", "question": "Which facts?", "schema": SCHEMA},
]
FORMS = {
    "list.json": json.dumps(LISTED).encode("utf-16"),
    "wrapped.json": json.dumps({"questions": LISTED}).encode("utf-8-sig"),
    "named.json": b'{"topic": "What about?", "facts": {"prompt": "Which facts?", "schema": "schema.json"}}',
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, LISTED)).encode(),
    "named.toml": b'topic = "What about?"\n[facts]\nprompt = "Which facts?"\nschema = "schema.json"',
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_questions_file_gives_the_same(tmp_path, name):
    (tmp_path / "schema.json").write_text(json.dumps({"name": "facts", "schema": SCHEMA}))
    (tmp_path / name).write_bytes(FORMS[name])
    assert repr(read_questions(tmp_path / name)) == repr(QUESTIONS)  # the order of properties counts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"name": "a", "prompt": "?", "shema": {}}]', "question 1: `shema` is unknown"),
        ('[{"name": "a"}]', "needs a name and a prompt"),
        ('{"a": "?", "a": "!"}', "'a' occurs 2 times"),
        ('[{"name": "a", "prompt": "?"}, {"name": "a", "prompt": "!"}]', "2 questions are named 'a'"),
        ('{"a": " "}', "is empty"),
        ('{"a": "?" "b"}', "line 1 column 11"),
        ("[" * 10**5, "is not JSON"),
    ],
    ids=range(7),
)
def test_a_bad_questions_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "q.json").write_text(text)
    with pytest.raises(HaloqError, match=message):
        Recipe([str(tmp_path)], read_questions(tmp_path / "q.json")).open()


def test_options_that_do_not_suit_the_source_are_refused(tmp_path):
    lines = str(make(tmp_path, "a.jsonl") / "a.jsonl")
    for recipe, message in [
        (Recipe([str(tmp_path)]), "Give --prompt"),
        (Recipe([lines], QUESTIONS), "JSONL holds whole requests"),
        (Recipe([lines], asking=Asking(max_tokens=5)), "JSONL holds whole requests"),
        (Recipe([str(tmp_path)], QUESTIONS, Asking(temperature=9)), "temperature"),
        (
            Recipe([str(tmp_path)], questions_of_prompts(["?"], '{"type": "string"}'), encoding="zip"),
            "unknown",
        ),
    ]:
        with pytest.raises(HaloqError, match=message):
            recipe.open()
