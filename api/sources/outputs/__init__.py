"""Results as a file: JSONL, or a table with a row for each file or input row."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePath
from typing import IO, Literal, get_args

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs.delimited import delimited_writer
from haloq.api.sources.sheet import Row, Sheet
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Result

Format = Literal["jsonl", "csv", "tsv", "xlsx", "parquet"]
_OTHER_TABLES = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".feather", ".arrow")


def format_of(name: str, as_csv: bool = False) -> Format:
    """The one that a file's name promises. A name that promises none gets JSONL."""
    suffix = PurePath(name).suffix.lower()
    if suffix in _OTHER_TABLES:
        raise HaloqError(f"haloq cannot write {name}: end the name in .xlsx, .csv, .parquet or .jsonl")
    if as_csv and suffix in (".xlsx", ".parquet"):
        raise HaloqError(f"--csv does not go with the name {name}: leave it out, or end the name in .csv")
    named: Format = next((each for each in get_args(Format) if suffix == f".{each}"), "jsonl")
    return "csv" if as_csv else named


@contextmanager
def format_writer(file: IO[bytes], layout: Layout, form: Format) -> Iterator[Callable[[Result], object]]:
    """Give it the results in input order. The file is whole once the block ends without an error."""
    if form == "jsonl":
        yield lambda result: file.writelines(result.output_pieces())
        return
    sheet = Sheet(layout)
    with _row_writer(file, layout, form) as write_row:
        yield lambda result: [write_row(row) for row in sheet.add(result)]
        for row in sheet.end():
            write_row(row)


def _row_writer(
    file: IO[bytes], layout: Layout, form: Format
) -> AbstractContextManager[Callable[[Row], None]]:
    if form == "xlsx":
        from haloq.api.sources.outputs.workbook import workbook_writer

        return workbook_writer(file, layout)
    if form == "parquet":
        from haloq.api.sources.outputs.parquet import parquet_writer

        return parquet_writer(file, layout)
    return delimited_writer(file, layout, "\t" if form == "tsv" else ",")
