"""Parquet, written a row group at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs.typed import Value, typed
from haloq.api.sources.sheet import Row

_GROUP_BYTES = 8 * 2**20
_CELL_BYTES = 64  # Python's own
_TYPES = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
}


@contextmanager
def parquet_writer(file: IO[bytes], layout: Layout) -> Iterator[Callable[[Row], None]]:
    columns = layout.all_columns()
    schema = pa.schema([(typed(name, "text") or "", _TYPES[kind]) for name, kind in columns])
    group: list[list[Value]] = []
    group_bytes = 0

    def flush() -> None:
        nonlocal group_bytes
        if group:
            writer.write_table(pa.table(list(map(list, zip(*group, strict=True))), schema=schema))
        group.clear()
        group_bytes = 0

    def write(row: Row) -> None:
        nonlocal group_bytes
        cells, notes = row.cells(layout), list(row.notes)
        values = [typed(cell, kind) for cell, (_, kind) in zip(cells, columns, strict=True)]
        for at, (name, kind) in enumerate(columns):
            if kind != "text" and isinstance(values[at], str):
                notes.append(f"{name} is {values[at]}, which its {kind} column cannot hold exactly")
                values[at] = None
        group.append([*values[:-1], typed("\n".join(notes), "text")])
        group_bytes += sum(map(len, cells)) + _CELL_BYTES * len(cells)
        if group_bytes >= _GROUP_BYTES:
            flush()

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        yield write
        flush()
