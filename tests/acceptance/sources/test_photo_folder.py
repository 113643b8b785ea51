"""The long form of tests/api/sources/test_large_sources.py, with real photos and a real worker."""

import time
from contextlib import suppress

import psutil
import pytest

from support.documents import read_sheet
from support.service import RedisServer
from support.vision import file_bytes, noise_image, tiny_vision

MAXMEMORY_MIB = 24


def resident_mib(*commands):
    total = 0
    for command in commands:
        with suppress(psutil.Error):
            for process in [psutil.Process(command.process.pid), *command.descendants()]:
                total += process.memory_info().rss
    return total / 2**20


@pytest.mark.slow
def test_photos_of_ten_times_maxmemory_pass_through_with_flat_memory(haloq, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    photo = file_bytes(noise_image(0, 3000, 2000), "JPEG")
    count = 10 * MAXMEMORY_MIB * 2**20 // len(photo) + 1
    for number in range(count):
        (folder / f"{number:03}.jpg").write_bytes(
            photo + bytes([number])
        )  # so that none is stored once for two
    model, vision = tiny_vision("deepseek41")
    with RedisServer(tmp_path / "redis", maxmemory=f"{MAXMEMORY_MIB}mb", appendonly="no") as server:
        worker = haloq.worker(server.url, model, "--vision", vision)
        asking = ["--prompt", "What?", "--max-tokens", 2, "--detail", "low"]
        submit = haloq.start("submit", folder, *asking, "--redis", server.url, "-o", tmp_path / "out.csv")
        readings = []
        while submit.process.poll() is None:
            readings.append(resident_mib(submit, worker))
            time.sleep(0.1)
        submit.finish()
    rows = read_sheet(tmp_path / "out.csv")
    assert len(rows) == count and all(row["status"] != "error" for row in rows)
    early, late = max(readings[: len(readings) // 2]), max(readings[len(readings) // 2 :])
    print(f"{count} photos; {early:.0f} MiB resident at most in the first half, {late:.0f} MiB in the second")
    assert late - early < 2.5 * MAXMEMORY_MIB  # half of what the second half sends
