import subprocess
import sys

import numpy as np
import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.random_blocks import decode_engram_rows
from haloq.worker.files.tensor_types import WEIGHT_TYPES
from haloq.worker.files.values import read_floats
from haloq.worker.models.families import read_layout
from haloq.worker.tools.synthetic.model import write_synthetic
from support.models import tiny_model, v4_mixed_header
from support.shared import fixture_path


def layout_of(path):
    return read_layout(open_gguf(path))


def test_the_seed_alone_decides_the_bytes(tmp_path):
    again = write_synthetic(tmp_path / "a.gguf", "deepseek4")
    assert again.read_bytes() == tiny_model("deepseek4").read_bytes()
    assert again.read_bytes() != tiny_model("deepseek4", seed=1).read_bytes()


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
def test_every_type_has_the_intended_spread(weight_type):
    embedding = layout_of(tiny_model("llama", weight_type=weight_type)).tensors["token_embd"]
    values = read_floats(embedding)
    assert embedding.type == weight_type
    assert abs(values.mean()) < 0.03
    assert values.std() == pytest.approx(1, abs=0.05)


def test_types_can_be_mixed_by_layer_and_fall_back_where_rows_do_not_fit():
    layout = layout_of(tiny_model("deepseek4", tensor_types={"blk.2.ffn_*_exps": "Q4_K"}))
    assert [tensor.type for tensor in layout.experts[1]] == ["IQ2_XXS", "IQ2_XXS", "Q2_K"]
    assert [tensor.type for tensor in layout.experts[2]] == ["Q4_K"] * 3
    layout = layout_of(tiny_model("llama", weight_type="Q4_K", width=96))
    assert (layout.tensors["blk.0.ffn_up"].type, layout.tensors["blk.0.ffn_down"].type) == ("Q8_0", "Q4_K")


def test_both_dialects_hold_the_same_v41_model():
    ds4, llama_cpp = (layout_of(tiny_model("deepseek41", dialect=name)) for name in ("ds4", "llama.cpp"))
    for name in ds4.tensors.keys() & llama_cpp.tensors.keys():
        assert read_tensor_bytes(ds4.tensors[name]) == read_tensor_bytes(llama_cpp.tensors[name])
    for layer, table in ds4.engram.tables.items():
        packed = np.frombuffer(read_tensor_bytes(ds4.tensors[table.rows]), np.uint8).reshape(-1, 264)
        other = llama_cpp.engram.tables[layer]
        rows = read_floats(llama_cpp.tensors[other.rows])[other.first_rows[0] :][: len(packed)]
        assert np.array_equal(decode_engram_rows(packed), rows)
        query, key = (read_floats(ds4.tensors[name]) for name in table.gate_factors)
        assert np.array_equal(query * key, read_floats(llama_cpp.tensors[other.gate_factors[0]]))


def test_engram_rows_decode_as_the_reference_does():
    vectors = np.load(fixture_path("unit_vectors.npz"))
    values = decode_engram_rows(vectors["engram_row.bytes"].reshape(-1, 264))
    assert np.array_equal(values, vectors["engram_row.values"].reshape(-1, 256))


def test_hashed_layers_give_each_token_distinct_experts():
    table = layout_of(tiny_model("deepseek4")).tensors["blk.0.ffn_gate_tid2eid"]
    experts = np.frombuffer(read_tensor_bytes(table), np.int32).reshape(512, 3)
    assert set(experts.ravel()) == set(range(16))
    assert all(len(set(row)) == 3 for row in experts)


def test_a_sparse_file_is_mostly_holes_but_has_embeddings_norms_and_routers():
    path = tiny_model("deepseek41", contents="sparse", engram_least_prime=16_000_000, expert_count=384)
    layout = layout_of(path)
    assert path.stat().st_size > 20 * 2**30
    assert path.stat().st_blocks * 512 < 16 * 2**20
    for name in ("token_embd", "blk.7.ffn_norm", "blk.7.ffn_gate_inp"):
        assert read_floats(layout.tensors[name]).std() > 0
    assert not read_floats(layout.tensors["blk.7.attn_q_a"]).any()


def test_the_mixed_v4_header_describes_about_90_gib():
    gguf = open_gguf(v4_mixed_header(), header_only=True)
    assert sum(tensor.nbytes for tensor in read_layout(gguf).experts[0]) == 256 * 7_077_888
    assert 90 < sum(tensor.nbytes for tensor in gguf.tensors.values()) / 2**30 < 91


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts_used": 20}, "20 of 16 experts"),
        ({"width": 0}, r"token_embd the shape \[0, 512\]"),
        ({"tensor_types": {"blk.9.*": "Q4_K"}}, "matches 'blk.9"),
    ],
)
def test_impossible_sizes_are_refused_and_leave_no_file(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        write_synthetic(tmp_path / "a.gguf", "granitemoe", **changes)
    assert not list(tmp_path.iterdir())


def test_the_command_writes_a_model(tmp_path):
    command = [sys.executable, "-m", "haloq.worker.models.files.synthetic", "deepseek41", tmp_path / "a.gguf"]
    options = ["--dialect", "llama.cpp", "--set", "expert_count=8", "--tensor-type", "*_exps=Q6_K"]
    subprocess.run(command + options, check=True)
    layout = layout_of(tmp_path / "a.gguf")
    assert (layout.expert_count, layout.experts[0].up.type, layout.engram.packed) == (8, "Q6_K", False)
