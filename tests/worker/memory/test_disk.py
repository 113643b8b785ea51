import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from haloq.native._disk import BLOCK_BYTES, PIECE_BYTES, Reader
from haloq.worker.memory.disk import host_buffer
from support import page_cache

FILE_BYTES = 3 * PIECE_BYTES + 1234
READ_WHOLE = """
import sys, numpy as np
from haloq.native._disk import Reader
from haloq.worker.memory.disk import host_buffer
data, reader = open(sys.argv[1], "rb").read(), Reader([[sys.argv[1].encode()]], 3)
for in_place in (False, True):
    target = host_buffer(len(data) + 4096)
    reader.start(np.array([[0, 32, len(data) - 32, 32]]), target.ctypes.data, target, in_place).finish()
    assert target[32 : len(data)].tobytes() == data[32:]
print(reader.direct)
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(np.random.default_rng(0).bytes(FILE_BYTES))
    return tmp_path / "data"


@pytest.fixture(scope="module")
def read_with_fault(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "faulty_disk.so"
    source = Path(__file__).with_name("faulty_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)

    def read(path, fault):
        preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
        environment = os.environ | {"LD_PRELOAD": preload, "FAULT": fault}
        return subprocess.run(
            [sys.executable, "-c", READ_WHOLE, path], env=environment, capture_output=True, text=True
        )

    return read


@pytest.mark.parametrize("direct", [False, True])
def test_any_span_arrives_and_nothing_else_is_written(path, direct):
    data, reader, random = path.read_bytes(), Reader([[bytes(path)]], 4, direct), np.random.default_rng(1)
    edges = [(0, FILE_BYTES), (FILE_BYTES - 1, FILE_BYTES), (4095, 4097), (7, 7), (1, PIECE_BYTES + 1)]
    for start, stop in [*edges, *np.sort(random.integers(FILE_BYTES, size=(10, 2))).tolist()]:
        target = np.zeros(stop - start + 2, np.uint8)
        reader.start(np.array([[0, start, stop - start, 1]]), target.ctypes.data, target).finish()
        assert target.tobytes() == b"\0" + data[start:stop] + b"\0"


@pytest.mark.parametrize("direct", [False, True])
def test_reads_leave_the_page_cache_empty_and_agree_with_the_kernel(path, direct):
    if not page_cache.is_on_disk(path):
        pytest.skip("the temporary folder is in memory")
    reader, target = Reader([[bytes(path)]], 4, direct), host_buffer(FILE_BYTES)
    spans = np.array([[0, 96, 2 * PIECE_BYTES, 96], [0, 2_500_000, 10_000, 2_500_000]])
    before = page_cache.kernel_read_bytes()
    read_bytes = reader.start(spans, target.ctypes.data, target, in_place=True).finish()
    assert read_bytes == 2 * PIECE_BYTES + 4 * BLOCK_BYTES
    assert page_cache.kernel_read_bytes() - before == pytest.approx(read_bytes, rel=0.02)
    assert page_cache.cached_bytes(path) < read_bytes / 10


def test_short_and_interrupted_reads_are_retried(path, read_with_fault):
    assert read_with_fault(path, "short").returncode == 0


def test_a_file_system_without_direct_reads_works(path, read_with_fault):
    assert read_with_fault(path, "no-direct").stdout == "False\n"


def test_a_disk_error_names_the_file_and_the_place(path, read_with_fault):
    error = read_with_fault(path, "bad-sector").stderr
    assert f"Cannot read {path} at byte " in error
    assert "Input/output error" in error


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(OSError, match=r"Cannot open .*gone.*No such file"):
        Reader([[bytes(tmp_path) + b"/gone\xff"]], 1)


def test_a_target_that_the_disk_cannot_write_is_refused(path):
    target = host_buffer(2 * BLOCK_BYTES)
    with pytest.raises(ValueError, match="block"):
        Reader([[bytes(path)]], 1).start(
            np.array([[0, 32, 64, 0]]), target.ctypes.data, target, in_place=True
        )


@pytest.mark.parametrize("cut", [8192, 8191])
def test_a_span_crosses_from_one_piece_of_a_file_to_the_next(path, cut):
    data, pieces = path.read_bytes(), [path.with_name(name) for name in ("first", "second")]
    pieces[0].write_bytes(data[:cut])
    pieces[1].write_bytes(data[cut:])
    reader, target = Reader([[*map(bytes, pieces)]], 2), host_buffer(FILE_BYTES)
    reader.start(np.array([[0, 100, 20_000, 100]]), target.ctypes.data, target, in_place=True).finish()
    assert bytes(target[100:20_100]) == data[100:20_100]
    assert reader.direct == (Reader([[bytes(path)]], 1).direct and cut == 8192)
