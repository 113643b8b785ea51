"""The most that this machine can do, from a small program that shares no code with haloq."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.versus.programs import output_of

from support.models import scratch_folder


class Limits(NamedTuple):
    """In a second: multiplications of bytes and of floats, and bytes from memory and from the disk."""

    integer: float
    float: float
    memory: float
    disk: float

    def __str__(self):
        return (
            f"{self.integer / 1e9:,.0f} G integer and {self.float / 1e9:,.0f} G float multiplications/s, "
            f"memory {self.memory / 1e9:.1f} GB/s, direct reads {self.disk / 1e9:.1f} GB/s"
        )


def measure_limits(threads, file_on_disk):
    program, source = scratch_folder() / "limits", Path(__file__).with_suffix(".cpp")
    if not program.exists():
        flags = ["-std=c++20", "-O2", "-march=native", "-Wall", "-Werror", "-pthread"]
        output_of(["c++", *flags, source, "-o", program])
    return Limits(**json.loads(output_of([program, threads, file_on_disk])))
