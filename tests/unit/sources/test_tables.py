import pytest

from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.source import BadLine

CLEAN = 'id,text,city\n1,"Late, again",Köln\n2,"He said ""no""\ntwice",Zürich\n3,Fine,\n'
PROMPTS = ["Late, again in Köln", 'He said "no"\ntwice in Zürich', "Fine in"]


def asked(tmp_path, data, prompt="{text} in {city}", name="a.csv", **options):
    """What the model reads for each row, or why the row fails."""
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [
        f"line {item.line}: {item.error}"
        if isinstance(item, BadLine)
        else "\n".join(part["text"] for part in item.body["messages"][0]["content"]).strip()
        for item in Recipe([str(tmp_path / name)], [Question("answer", prompt)], **options).open()
    ]


SEMICOLONS = 'id;text;city\n1;Late, again;Köln\n2;"He said ""no""\ntwice";Zürich\n3;Fine;\n'
SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r").encode("mac_roman"),
    "windows": CLEAN.encode("cp1252"),
    "semicolons": SEMICOLONS,
    "declared": "sep=;\n" + SEMICOLONS,
    "unicode text": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title": "Tickets\nExported 3 May, by the desk\n\n" + CLEAN,
    "padded title": "Tickets;;\nExported;3 May;\n;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n3", "\n,,\n\n  \n3") + ",,\n\n",
    "trailing delimiters": CLEAN.replace("y\n", "y,\n").replace("ln\n", "ln,\n"),
    "spaces": CLEAN.replace("id,text,", "id, text , ").replace('1,"', '1, "').replace('n",K', 'n" , K'),
    "joined": CLEAN.replace("\n3", "\n\ufeffid,text,city\n3"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, name):
    assert asked(tmp_path, SAVED[name]) == PROMPTS
    assert asked(tmp_path, SAVED[name], "Why?")[0] == "id: 1\ntext: Late, again\ncity: Köln\nWhy?"


def test_columns_match_whatever_their_case_and_an_index_needs_no_name(tmp_path):
    table = ",Full Name\n0,Ann\n1,Bo\n"
    assert asked(tmp_path, table, "{full_name}") == ["Ann", "Bo"]
    assert asked(tmp_path, table, "Who?") == [
        f"column 1: {n}\nFull Name: {w}\nWho?" for n, w in enumerate(["Ann", "Bo"])
    ]


@pytest.mark.parametrize("prompt", ["{text}", "Why?"])
def test_one_column_keeps_its_commas(tmp_path, prompt):
    rows = ["Late, again", "Fine, thanks", "Good", "Slow, but kind"]
    expected = rows if "{" in prompt else [f"text: {row}\nWhy?" for row in rows]
    assert asked(tmp_path, "\n".join(["text", *rows]), prompt) == expected
    assert asked(tmp_path, "\n".join(["text", *(f'"{row}"' for row in rows)]), prompt) == expected


def test_cells_and_json_in_a_prompt_stay_text(tmp_path):
    prompt = '{a} {b} as {"x": {"y": 1}} {} {{a}}'
    assert asked(tmp_path, "a,b\n{b},\\1\n", prompt) == ['{b} \\1 as {"x": {"y": 1}} {} {a}']


def test_a_bad_row_fails_alone_with_its_line(tmp_path):
    table = 'id,text\n1,a\n2,b,c\n3\n4,\n5,"Best" ever\n6,5" nail\n7,e\n8,"open\n9,f\n'
    good, long, short, empty, *quoted, _, unclosed = asked(tmp_path, table, "{text}")
    assert (good, quoted) == ("a", ['"Best" ever', '5" nail'])
    assert long.startswith("line 3: the row has 3 cells and the header 2")
    assert short.startswith("line 4: the row has only 1")
    assert empty == "line 5: the row has nothing under text"
    assert unclosed == 'line 9: a quoted cell has no proper closing ", and runs on to line 10'


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id;body;city\n1;a;b\n", "no such column. Its header reads 'id', 'body', 'city'"),
        ("Report\n\nid;body\n1;a\n2;b\n3;a;b\n", "Its header reads 'id', 'body'"),
        ("text,text,city\n1,2,3\n", "2 columns named 'text'"),
        ("\n \n", "is empty"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_table_that_cannot_be_used_names_the_cause(tmp_path, data, message):
    with pytest.raises(HaloqError, match=message):
        asked(tmp_path, data)


def test_a_limit_takes_the_first_rows(tmp_path):
    assert asked(tmp_path, CLEAN, limit=2) == PROMPTS[:2]
