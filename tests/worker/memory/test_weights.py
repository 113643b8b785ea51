import numpy as np
import pytest

from haloq.native import CpuBackend
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import TensorInfo, open_gguf, read_tensor_bytes
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.dense import dense_bytes, load_dense
from haloq.worker.memory.rows import RowReader
from haloq.worker.models.families import read_layout
from support.lazy_backend import LazyBackend, bytes_at
from support.models import tiny_model

ROW_BYTES = 264


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("architecture", "changes"), [("deepseek4", {}), ("llama", {"vocabulary": 20_000})])
def test_dense_tensors_hold_the_bytes_of_the_file(architecture, changes, staged):
    infos = read_layout(open_gguf(tiny_model(architecture, **changes))).dense
    backend = LazyBackend(staged)
    tensors = load_dense(backend, infos)
    backend.wait(backend.fence())
    assert backend.allocated_bytes == dense_bytes(infos)
    for name, info in infos.items():
        tensor = tensors[name]
        assert (tensor.type.name, tensor.width, tensor.address % 64) == (info.type, info.shape[0], 0)
        assert bytes_at(tensor.address, tensor.nbytes) == read_tensor_bytes(info)


def test_a_tied_tensor_is_loaded_once():
    embedding = read_layout(open_gguf(tiny_model("llama"))).dense["token_embd"]
    infos = {"token_embd": embedding, "output": embedding}
    tensors = load_dense(CpuBackend(1), infos)
    assert tensors["output"].address == tensors["token_embd"].address
    assert dense_bytes(infos) == embedding.nbytes


@pytest.fixture
def table(tmp_path):
    """A sparse table of 100 GB, and the rows that were written."""
    rows, path, random = 384_000_000, tmp_path / "table", np.random.default_rng(0)
    ids = [0, 15, 16, 2**32 // ROW_BYTES, 2**31 // 8, rows - 1, *random.integers(rows, size=200).tolist()]
    written = {row: random.bytes(ROW_BYTES) for row in ids}
    with path.open("wb") as file:
        for row, data in written.items():
            file.seek(96 + row * ROW_BYTES)
            file.write(data)
    info = TensorInfo(
        name="table", type="I8", shape=(ROW_BYTES, rows), path=path, offset=96, nbytes=rows * ROW_BYTES
    )
    return info, written


def test_rows_come_in_the_order_asked_and_each_is_read_once(table):
    info, written = table
    counters = Counters()
    reader = RowReader(info, counters)
    asked = [np.random.default_rng(seed).permutation(np.repeat(list(written), 3)) for seed in range(3)]
    fetches = [reader.fetch(ids) for ids in asked]
    for ids, fetch in zip(asked[::-1], fetches[::-1], strict=True):
        assert fetch.result().tobytes() == b"".join(written[row] for row in ids)
    assert counters.engram_reads == 3 * len(written)
    assert 4000 < counters.engram_read_bytes / counters.engram_reads < 5000
    assert reader.fetch(np.empty(0, np.int64)).result().shape == (0, ROW_BYTES)


def test_a_cancelled_fetch_leaves_the_reader_working(table):
    info, written = table
    reader = RowReader(info)
    reader.fetch(np.arange(100_000) * 100).cancel()
    reader.fetch(np.arange(100_000) * 100)  # dropped
    assert reader.fetch(np.array([15])).result().tobytes() == written[15]


def test_rows_outside_the_table_or_the_file_are_refused(table):
    info, _ = table
    reader = RowReader(info)
    for row in (-1, info.shape[1]):
        with pytest.raises(IndexError):
            reader.fetch(np.array([row]))
    info.path.write_bytes(b"cut")
    with pytest.raises(ModelError, match="the file ends there"):
        reader.fetch(np.array([15])).result()
