"""A Parquet file's rows, a few at a time."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from haloq.api.sources.layout import Kind
from haloq.api.sources.tables.records import Record, tidy_cells
from haloq.api.wire.errors import HaloqError

_BATCH_ROWS = 256
_MOST_LOST_ROWS = 2**20  # a damaged file may claim any number
_FAULTS = (pa.ArrowException, OSError, ValueError, OverflowError)
_ZEROS = re.compile(r"\.0+(?=[Z+-]|$)")  # of a time's fraction
_log = logging.getLogger(__name__)


class ParquetFile:
    """The first record, in line 0, holds the columns' names."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self._schema = file.schema_arrow
        self.kinds = [_kind(field.type) for field in self._schema]
        for field in self._schema:
            if "binary" in str(field.type):
                _log.warning(
                    "%s: the column %s holds bytes, and those that are no text are left out", path, field.name
                )

    def __iter__(self) -> Iterator[Record]:
        width, number = len(self._schema), 0
        yield Record(0, tidy_cells(self._schema.names), width)
        with self._opened() as file:
            for group in range(file.num_row_groups):
                last = number + file.metadata.row_group(group).num_rows
                try:
                    for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                        for row in zip(*map(_texts, batch.columns), strict=True):
                            number += 1
                            if cells := tidy_cells(row):
                                yield Record(number, cells, width)
                except _FAULTS as error:  # the other groups are stored apart
                    if last - number > _MOST_LOST_ROWS:
                        raise
                    problem = f"its row group is damaged: {str(error).strip()[:200]}"
                    yield from (Record(lost, [], 0, problem) for lost in range(number + 1, last + 1))
                number = last

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # Opened here, since the library would take some names for addresses.
            with self._path.open("rb") as file:
                yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except _FAULTS as error:
            raise HaloqError(f"cannot read {self._path} as Parquet: {str(error)[:200]}") from None


def _kind(type_: pa.DataType) -> Kind:
    tests: dict[Kind, bool] = {
        "integer": pa.types.is_integer(type_),
        "number": pa.types.is_floating(type_),
        "boolean": pa.types.is_boolean(type_),
        "date": pa.types.is_date(type_),
        "datetime": pa.types.is_timestamp(type_) and not type_.tz,
    }
    return next((kind for kind, holds in tests.items() if holds), "text")


def _texts(column: pa.Array) -> list[str]:
    type_ = column.type
    if pa.types.is_floating(type_):  # a data frame writes NaN for a missing number
        return ["" if text in (None, "nan") else text for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_timestamp(type_) or pa.types.is_date(type_) or pa.types.is_time(type_):
        return [_ZEROS.sub("", text or "") for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_string(type_) or pa.types.is_large_string(type_):
        column = column.cast(pa.large_binary())  # so that one bad text does not fail its neighbours
    return list(map(_text, column.to_pylist()))


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"({len(value):,} bytes that are no text)"
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=_text)
    return "" if value is None else str(value)
