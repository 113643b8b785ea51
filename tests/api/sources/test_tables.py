import io
import random
import tracemalloc
import zipfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.tables import delimited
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
    "copied from a chat": f"```csv\n{CLEAN}```\n",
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
    good, long, short, empty, *quoted, _, unclosed, last = asked(tmp_path, table, "{text}")
    assert (good, quoted) == ("a", ['"Best" ever', '5" nail'])
    assert long.startswith("line 3: the row has 3 cells and the header 2")
    assert short.startswith("line 4: the row has only 1")
    assert empty == "line 5: the row has nothing under text"
    assert unclosed == 'line 9: a quoted cell has no proper closing "' and last == "f"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id;body;city\n1;a;b\n", "no such column. Its header reads 'id', 'body', 'city'"),
        ("Report\n\nid;body\n1;a\n2;b\n3;a;b\n", "Its header reads 'id', 'body'"),
        ("text,text,city\n1,2,3\n", "2 columns named 'text'"),
        ("\n \n", "is empty"),
        (b"PK\x03\x04", "no workbook"),
        (b"\xd0\xcf\x11\xe0", "no workbook"),
    ],
)
def test_a_table_that_cannot_be_used_names_the_cause(tmp_path, data, message):
    with pytest.raises(HaloqError, match=message):
        asked(tmp_path, data)


def test_a_limit_takes_the_first_rows(tmp_path):
    assert asked(tmp_path, CLEAN, limit=2) == PROMPTS[:2]


@pytest.mark.parametrize("later", ["ticket", '"quoted, as usual"', 'x","y'])
def test_an_unclosed_quote_takes_no_later_row(tmp_path, later):
    rows = [f'{n},"Best ever' if n in (3, 40) else f"{n},{later if n % 7 == 0 else n}" for n in range(1, 60)]
    got = asked(tmp_path, "\n".join(["id,text", *rows]), "{text}")
    assert len(got) == 59 and got[2] == 'line 4: a quoted cell has no proper closing "'
    assert all(got[n - 1] == str(n) for n in range(1, 60) if n % 7 and n not in (3, 40))
    assert got[6] == later.strip('"') or later == 'x","y'


def test_two_stray_quotes_that_make_one_cell_are_noted(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"Best\n2,b\n3,a nail of 5"\n4,"Dear Ann,\nthank you"\n')
    swallowing, proper = Recipe([str(tmp_path / "a.csv")], [Question("answer", "{text}")]).open()
    assert "runs from line 2 to 4" in swallowing.label["notes"][0] and "notes" not in proper.label


def test_a_row_that_is_too_long_or_badly_encoded_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_TEXT_CHARACTERS", 50)
    monkeypatch.setattr(delimited, "SAMPLE_BYTES", 64)  # the damage lies past it
    table = f"\ufeffid,text\n1,a\n2,{'b' * 99}\n3,?\n4,d\n".encode("utf-16-le").replace(b"?\0", b"\0\xdc")
    first, long, damaged, last = asked(tmp_path, table, "{text}")
    assert (first, last) == ("a", "d") and "over 50 characters" in long and "not valid utf-16" in damaged


@pytest.mark.parametrize(
    ("table", "first", "rows"),
    [
        (
            "The rope was frayed.\nVery good service from the yard.\nWrong size.\n",
            "column 1: The rope was",
            3,
        ),
        ("1,Pump leaks\n2,Lamp broken\n", "column 1: 1\ncolumn 2: Pump leaks", 2),
        ("id,text,\n1,Pump,\n2,Lamp,urgent\n3,Door,\n", "id: 1\ntext: Pump\ncolumn 3: \n", 3),
        ("id,text,\n1,Pump,soon\n2,Lamp,urgent\n", "id: 1\ntext: Pump\ncolumn 3: soon", 2),
        ("who,text,\nAnn,Pump,\nBo,Lamp,urgent\nCy,Door,\n", "who: Ann\n", 3),
        ("port,2025,2026\nKiel,3,4\nOslo,5,6\n", "port: Kiel\n2025: 3", 2),
        ("age,The staff were very helpful.\n31,Agree\n45,Disagree\n", "age: 31", 2),
        (",,\n,id,text\n,1,Pump\n", "id: 1\ntext: Pump", 1),
    ],
)
def test_a_missing_or_ragged_header_loses_no_row(tmp_path, caplog, table, first, rows):
    got = asked(tmp_path, table, "Why?")
    assert got[0].startswith(first) and len(got) == rows
    assert ("no header" in caplog.text) == first.startswith("column 1")


def test_the_header_can_be_named(tmp_path):
    assert asked(tmp_path, "Oslo\nKiel\n", "{column 1}", header_row=0) == ["Oslo", "Kiel"]
    assert asked(tmp_path, "a,b\n1,2\n3,4\n", "Why?", header_row=2) == ["1: 3\n2: 4\nWhy?"]


@pytest.mark.parametrize("run", ['"', '"\n', 'x","y\n', '" ', " ", "1", "1,", "a ", "{", "@", "\n"])
def test_long_runs_of_one_kind_are_read(tmp_path, run):
    assert asked(tmp_path, f"id,text\n1,a\n2,{run * 20_000}\n", "{text} {" + " " * 20_000)[0].startswith(
        "a {"
    )


def test_any_damage_gives_rows_or_a_clear_error(tmp_path, caplog):
    chance, splinters = random.Random(1), ['"', ",", "\n", ";", "\0", "\r", '""', "sep=", " ", "1"]
    for _ in range(150):
        text = list(CLEAN)
        for _ in range(chance.randint(1, 6)):
            text[chance.randrange(len(text))] = chance.choice(splinters)
        try:
            caplog.clear()
            assert asked(tmp_path, "".join(text) + "\n9,last,row\n", "Why?") or "utf-16" in caplog.text
        except HaloqError as error:
            assert "a.csv" in str(error)


def workbook(fill):
    """Written as Excel writes it, with shared strings."""
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        fill(book)
    return file.getvalue()


def test_a_sheet_reads_like_the_same_csv(tmp_path, caplog):
    def fill(book):
        book.add_worksheet("Cover").write_column(0, 0, ["Read me", "From the desk"])
        sheet = book.add_worksheet("Tickets")
        sheet.write(0, 0, "Tickets of May")
        rows = [
            ["id", "text", "city"],
            [1, "Late, again", "Köln"],
            [2, 'He said "no"\r\ntwice', "Zürich"],
            [3, "Fine"],
        ]
        for at, row in enumerate(rows):
            sheet.write_row(at + 2, 1, row)
        book.add_worksheet("Other").write_column(0, 0, ["text", "elsewhere"])

    assert asked(tmp_path, workbook(fill), name="a.xlsx") == PROMPTS
    assert "'Tickets' is read, and not 'Cover', 'Other'" in caplog.text
    assert (
        asked(tmp_path, workbook(fill), "Why?", "a.xlsx")[0] == "id: 1\ntext: Late, again\ncity: Köln\nWhy?"
    )
    assert asked(tmp_path, workbook(fill), "{text}", "a.xlsx", sheet="other") == ["elsewhere"]
    with pytest.raises(HaloqError, match="It has 'Cover', 'Tickets', 'Other'"):
        asked(tmp_path, workbook(fill), name="a.xlsx", sheet="Sums")


def test_an_old_workbook_is_a_table_too(tmp_path):
    data = (Path(__file__).parents[1] / "documents/samples/costs.xls").read_bytes()
    rows = asked(tmp_path, data, "{item}: {price} {share} {day}", "a.xls")
    assert (rows[0], rows[2]) == ("Rope: 1234.5 € 25% 2026-03-01", "Old: ~~60~~")


def test_a_cell_reads_as_what_it_shows(tmp_path):
    cells = [
        (46477, "dd.mm.yyyy", "2027-03-31"),
        (46477.5, "m/d/yy h:mm", "2027-03-31 12:00:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (0.075, "0.0%", "7.5%"),
        (501, "00000", "00501"),
        (1200.5, "#,##0.00\\ [$€-407];[Red]-0", "1200.5 €"),
        (0.1 + 0.2, "0.0", "0.3"),
        (True, "General", "true"),
        ("a_x0041_", "@", "a_x0041_"),
    ]

    def fill(book):
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["port", "text"])
        sheet.merge_range(1, 0, len(cells) + 1, 0, "Kiel")
        for at, (value, code, _) in enumerate(cells, start=1):
            sheet.write(at, 1, value, book.add_format({"num_format": code}))
        sheet.write_rich_string(len(cells) + 1, 1, "10", book.add_format({"font_script": 1}), "6")

    shown = [*(text for *_, text in cells), "10^6"]
    assert asked(tmp_path, workbook(fill), "{port} {text}", "a.xlsx") == [f"Kiel {text}" for text in shown]


def test_a_formula_that_was_never_calculated_fails_its_row(tmp_path):
    book = openpyxl.Workbook()
    for row in [["id", "text"], [1, "=1+1"], [2, "b"]]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    failed, good = asked(tmp_path, file.getvalue(), "{text}", "a.xlsx")
    assert failed.startswith("line 2: the cell B2 has a formula that was never calculated") and good == "b"


def test_a_workbook_that_is_cut_short_inside_is_refused(tmp_path):
    whole = zipfile.ZipFile(
        io.BytesIO(workbook(lambda book: book.add_worksheet().write_column(0, 0, ["text", "a"])))
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name).rpartition(b"<row")[0] or whole.read(name))
    with pytest.raises(HaloqError, match="is damaged"):
        asked(tmp_path, file.getvalue(), "{text}", "a.xlsx")


def test_the_memory_of_a_workbook_does_not_grow_with_its_rows(tmp_path):
    texts = ["text", *(f"{number} " * 40 for number in range(8000))]
    (tmp_path / "a.xlsx").write_bytes(workbook(lambda book: book.add_worksheet().write_column(0, 0, texts)))
    recipe = Recipe([str(tmp_path / "a.xlsx")], [Question("answer", "{text}")])
    recipe.open()  # for its imports
    tracemalloc.start()
    try:
        assert recipe.open().measure().requests == 8000
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, texts))
    finally:
        tracemalloc.stop()


def test_parquet_is_read_with_its_types(tmp_path):
    columns = {
        "id": [1, None],
        "price": pa.array([0.1, float("nan")], pa.float32()),
        "sum": [Decimal("1.50"), None],
        "day": [date(2027, 3, 31), None],
        "at": pa.array([datetime(2027, 3, 31, 8), None], pa.timestamp("ns")),
        "tags": [["a", "ö"], []],
        "text": pa.array(["Late", "Fine"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=1)
    assert asked(tmp_path, file.getvalue(), "|".join(f"{{{name}}}" for name in columns), "a.parquet") == [
        '1|0.1|1.50|2027-03-31|2027-03-31 08:00:00|["a", "ö"]|Late',
        "|||||[]|Fine",
    ]
    layout = Recipe([str(tmp_path / "a.parquet")], [Question("answer", "Why?")]).open().layout()
    assert layout.column_kinds == ["integer", "number", "text", "date", "datetime", "text", "text"]
    with pytest.raises(HaloqError, match="as Parquet"):
        asked(tmp_path, file.getvalue()[:-20], "Why?", "a.parquet")


def test_a_column_in_a_prompt_about_a_folder_is_warned_of(tmp_path, caplog):
    Recipe([str(tmp_path)], [Question("answer", 'Is {colour} in {"a": 1}?')]).open()
    assert [record.message.split()[0] for record in caplog.records] == ["{colour}"]


def test_a_damaged_group_of_parquet_rows_fails_alone(tmp_path):
    pq.write_table(pa.table({"text": list("abcde")}), file := io.BytesIO(), row_group_size=2)
    at, data = pq.read_metadata(file).row_group(1).column(0).data_page_offset, bytearray(file.getvalue())
    data[at : at + 8] = b"\xff" * 8
    got = asked(tmp_path, bytes(data), "{text}", "a.parquet")
    assert [*got[:2], got[4]] == ["a", "b", "e"] and got[3].startswith("line 4: its row group is damaged")
