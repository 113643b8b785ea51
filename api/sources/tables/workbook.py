"""One sheet of an XLSX workbook, read once into a database on disk.

openpyxl finds the sheets and the formats. Its own row reader keeps every text and a stub of every row in
memory, so the two parts that grow with the table are streamed here.
"""

import io
import json
import logging
import sqlite3
import warnings
import weakref
import zipfile
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, XMLPullParser

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.cell import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS

from haloq.api.documents.notation import Mark, cell_marks, has_marks, marked, spell
from haloq.api.documents.office.cell_values import NumberFormat, built_in_code
from haloq.api.sources.layout import Kind, common_kind
from haloq.api.sources.tables.header import SAMPLE_ROWS, find_header, named
from haloq.api.sources.tables.records import Record, column_key, tidy_cells
from haloq.api.wire.errors import HaloqError, RequestError

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_PIECE_BYTES = 32 * 2**20  # of a row, and of the parts that are read whole
_SCHEMA = """
CREATE TABLE texts (id INTEGER PRIMARY KEY, text TEXT);
CREATE TABLE rows (line INTEGER PRIMARY KEY, cells TEXT, kinds TEXT, problem TEXT);
"""
_log = logging.getLogger(__name__)


class WorkbookFile:
    def __init__(self, path: Path, sheet: str | None, columns: Collection[str]) -> None:
        """By default the first visible sheet that has the `columns`, and is a table rather than a cover."""
        self._path, self._columns, self._width = path, columns, 0
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(_SCHEMA)
        self._shared_text = lru_cache(maxsize=256)(self._look_up)
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
                self._read(file if file.read(2) == b"PK" else self._converted(file), sheet)
        except RequestError as error:
            raise HaloqError(f"{path}: {error.message}") from None
        except HaloqError:
            raise
        except sqlite3.OperationalError as error:
            raise HaloqError(f"cannot unpack {path} into the folder for temporary files: {error}") from None
        except Exception as error:  # a damaged file can fail the library in any way
            reason = f"{type(error).__name__}: {str(error)[:200]}"
            raise HaloqError(f"{path} is damaged, or no workbook ({reason}): save it again") from None

    def __iter__(self) -> Iterator[Record]:
        for line, cells, problem in self._database.execute(
            "SELECT line, cells, problem FROM rows ORDER BY 1"
        ):
            yield Record(line, json.loads(cells), self._width, problem)

    def kinds_below(self, line: int) -> list[Kind]:
        found: list[set[str]] = [set() for _ in range(self._width)]
        for (kinds,) in self._database.execute("SELECT DISTINCT kinds FROM rows WHERE line > ?", (line,)):
            for column, kind in zip(found, kinds.split(","), strict=False):
                column.add(kind)
        return [common_kind(column - {""}) for column in found]

    def _converted(self, file: IO[bytes]) -> IO[bytes]:
        from haloq.api.documents.office.xls import as_xlsx, open_xls

        file.seek(0)
        if len(data := file.read(MAX_PIECE_BYTES + 1)) > MAX_PIECE_BYTES:
            raise HaloqError(
                f"{self._path} is an XLS of over {MAX_PIECE_BYTES // 2**20} MiB: save it as XLSX"
            )
        return io.BytesIO(as_xlsx(open_xls(data)))

    def _read(self, file: IO[bytes], wanted: str | None) -> None:
        reader: Any = ExcelReader(file, read_only=True, keep_links=False)
        self._refuse_huge(reader.archive)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, book := reader.wb)
        self._epoch = book.epoch
        self._formats = [NumberFormat.of(_format_code(book, style.numFmtId)) for style in book._cell_styles]
        fonts = [cell_marks(font.name or "", font.vertAlign, font.strike) for font in book._fonts] or [[]]
        self._marks = {
            str(at): marks
            for at, style in enumerate(book._cell_styles)
            if any(marks := fonts[style.fontId % len(fonts)])
        }
        if part := reader.package.find(SHARED_STRINGS):
            texts = map(_text_of, _elements(reader.archive.open(part.PartName[1:]), {"si"}))
            self._database.executemany("INSERT INTO texts VALUES (?, ?)", enumerate(map(json.dumps, texts)))
        sheets = [each for each in reader.parser.find_sheets() if "chartsheet" not in each[1].Type]
        parts = {sheet.name: relation.target for sheet, relation in sheets}
        if wanted is None:
            names = [sheet.name for sheet, _ in sheets if sheet.state == "visible"]
        else:
            names = [name for name in parts if column_key(name) == column_key(wanted)]
        if not names:
            raise HaloqError(f"{self._path} has no sheet {wanted!r}. It has {', '.join(map(repr, parts))}")
        chosen = (
            max(names, key=lambda name: self._fit(reader.archive.open(parts[name])))
            if names[1:]
            else names[0]
        )
        if self._read_sheet(reader.archive.open(parts[chosen])):
            _log.warning("%s: hidden rows and columns are read like the others", self._path)
        if wanted is None and len(parts) > 1:
            others = ", ".join(repr(name) for name in parts if name != chosen)
            _log.warning(
                "%s: the sheet %r is read, and not %s. --sheet chooses another", self._path, chosen, others
            )

    def _fit(self, xml: IO[bytes]) -> tuple[int, bool, bool]:
        self._read_sheet(xml, SAMPLE_ROWS)
        if not (records := list(self)):
            return 0, False, False
        header = find_header(records, self._columns)
        has_rows = records[-1].line > header.line
        return named(header, self._columns), has_rows and header.filled > 1, has_rows

    def _refuse_huge(self, archive: zipfile.ZipFile) -> None:
        for part in archive.infolist():
            is_whole = part.filename.endswith(
                ("styles.xml", "workbook.xml", "Types].xml", "workbook.xml.rels")
            )
            if part.file_size > (limit := MAX_PIECE_BYTES if is_whole else MAX_UNPACKED_BYTES):
                raise HaloqError(f"{self._path} has a part that unpacks to over {limit // 2**20:,} MiB")

    def _read_sheet(self, xml: IO[bytes], limit: int | None = None) -> bool:
        """Says whether it hides anything."""
        self._database.execute("DELETE FROM rows")
        line, has_hidden, self._width = 0, False, 0
        for element in islice(_elements(xml, {"row", "col", "mergeCell"}), limit):
            has_hidden |= element.get("hidden") in ("1", "true")
            if element.tag.endswith("row"):
                line = int(element.get("r") or line + 1)
                self._keep_row(line, element)
            elif element.tag.endswith("mergeCell"):
                self._fill_down(element.attrib["ref"])
        return has_hidden

    def _keep_row(self, line: int, row: Element) -> None:
        values: dict[int, tuple[str, str]] = {}
        column, problem = 0, None
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) if letters else column + 1
            try:
                text, kind = self._value(cell)
                if text:
                    shown = _spelled(text, self._marks.get(cell.get("s", "0"), ()))
                    values[column] = shown, kind if shown == text else "text"
            except (ValueError, ArithmeticError, LookupError) as error:
                reason = error.args[0] if isinstance(error, _UncalculatedError) else "is damaged"
                problem = f"the cell {get_column_letter(column)}{line} {reason}"
        filled = [values.get(column, ("", "")) for column in range(1, max(values, default=0) + 1)]
        if (cells := tidy_cells(text for text, _ in filled)) or problem:
            self._width = max(self._width, len(cells), 1)
            stored = (line, json.dumps(cells), ",".join(kind for _, kind in filled), problem)
            self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", stored)

    def _value(self, cell: Element) -> tuple[str, str]:
        """Its text and its kind."""
        children, type_ = {child.tag.rpartition("}")[2]: child for child in cell}, cell.get("t", "n")
        if "is" in children:
            return _text_of(children["is"]), "text"
        stored = children["v"].text if "v" in children else None
        if not stored:
            if "f" in children and type_ != "str":
                raise _UncalculatedError("has a formula that was never calculated: open the file and save it")
            return "", ""
        if type_ == "n":
            style = int(cell.get("s", 0))
            return (self._formats[style] if self._formats else NumberFormat()).show(stored, self._epoch)
        if type_ == "b":
            return ("true" if stored in ("1", "true") else "false"), "boolean"
        return self._shared_text(int(stored)) if type_ == "s" else unescape(stored), "text"

    def _look_up(self, index: int) -> str:
        (text,) = self._database.execute("SELECT text FROM texts WHERE id = ?", (index,)).fetchall()[0]
        return str(json.loads(text))

    def _fill_down(self, merged: str) -> None:
        """A cell that spans several rows holds for each of them."""
        column, top, _, bottom = (number or 1 for number in range_boundaries(merged))
        rows = self._database.execute(
            "SELECT line, cells FROM rows WHERE line BETWEEN ? AND ?", (top, bottom)
        )
        value = ""
        for line, stored in rows:
            cells = json.loads(stored) + [""] * column
            value = cells[column - 1] if line == top else value
            if value and line > top:
                cells[column - 1] = value
                self._database.execute(
                    "UPDATE rows SET cells = ? WHERE line = ?", (json.dumps(tidy_cells(cells)), line)
                )


class _UncalculatedError(ValueError):
    pass


def _format_code(book: Any, number: int) -> str:
    if number >= BUILTIN_FORMATS_MAX_SIZE:
        return str(book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE])
    return built_in_code(number)


def _elements(xml: IO[bytes], names: set[str]) -> Iterator[Element]:
    """Each of those when it is whole. Nothing that has ended stays in the tree."""
    parser: Any = XMLPullParser(["start", "end"])
    parents: list[Element] = []
    unfinished_bytes = 0
    with xml:
        while block := xml.read(2**14):
            parser.feed(block)
            if (unfinished_bytes := unfinished_bytes + len(block)) > MAX_PIECE_BYTES:
                raise ValueError(f"a row or a text has over {MAX_PIECE_BYTES // 2**20} MiB")
            for event, element in parser.read_events():
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                if len(parents) in (1, 2):
                    is_wanted = element.tag.rpartition("}")[2] in names
                    yield from [element] if is_wanted else ()
                    if is_wanted or parents[-1].tag.rpartition("}")[2] not in names:
                        parents[-1].remove(element)
                        unfinished_bytes = 0
    parser.close()


def _text_of(element: Element) -> str:
    """Of plain or formatted text, without its phonetic guides. It keeps the marks of its runs."""
    texts = []
    for run in element:
        if run.tag.endswith("}t"):
            texts.append(run.text or "")
        elif run.tag.endswith("}r") and (text := run.findtext("{*}t")):
            font = {each.tag.rpartition("}")[2]: each.get("val", "1") for each in run.iterfind("{*}rPr/*")}
            is_struck = font.get("strike", "0") not in ("0", "false")
            texts.append(
                marked(text, *cell_marks(font.get("rFont", ""), font.get("vertAlign", ""), is_struck))
            )
    return unescape("".join(texts))


def _spelled(text: str, marks: Sequence[Mark | None]) -> str:
    """`marks` are the cell's, which hold unless its runs have some of their own."""
    if not has_marks(text):
        text = marked(text, *marks)
    return str([*spell(text)][-1]) if has_marks(text) else text
