"""Peak memory and CPU time to write a table of results, and to read it back as rows. It takes row counts."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_of, format_writer
from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.results import Result


def write(path, rows):
    layout = Layout.of("row", ["text"], {"answer": {"type": "integer"}})
    with path.open("wb") as file, format_writer(file, layout, format_of(path.name)) as put:
        for row in range(1, rows + 1):
            label = {"row": row, "columns": {"text": f"Ticket {row}: " + "the pump leaks " * 12}}
            choice = {"message": {"content": str(row)}, "finish_reason": "stop"}
            put(Result(f"row-{row}", row, {"choices": [choice]}, label=label))


def read(path, rows):
    assert Recipe([str(path)], [Question("answer", "{text}")]).open().measure().requests == rows


def main(*arguments):
    if arguments[0] in ("write", "read"):
        action, path, rows = arguments
        {"write": write, "read": read}[action](Path(path), int(rows))
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{action} {rows} rows of {Path(path).suffix}: {peak_mib:.0f} MiB, {time.process_time():.1f} s")
        return
    with tempfile.TemporaryDirectory() as folder:
        for rows in arguments:
            for name in ("a.xlsx", "a.parquet"):
                for action in ("write", "read"):
                    subprocess.run([sys.executable, __file__, action, f"{folder}/{name}", rows], check=True)


if __name__ == "__main__":
    main(*(sys.argv[1:] or ["50000", "500000"]))
