"""Every quantised type against the `gguf` package, alone and in a whole model."""

import numpy as np
import pytest

from haloq.native import CpuBackend
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.random_blocks import sifted_blocks
from haloq.worker.files.values import decode, read_floats
from haloq.worker.files.writer import NewTensor, write_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.engines import all_logits, engine_for, random_tokens
from support.models import tiny_model
from support.operation_cases.products import QUANTISED
from support.weight_types import check_any_blocks


@pytest.mark.parametrize("type", QUANTISED, ids=lambda type: type.name)
def test_any_block_has_the_values_that_gguf_gives_it(type):
    for name in CpuBackend.instruction_sets():
        check_any_blocks(CpuBackend(1, True, name), type)


@pytest.mark.parametrize("name", ["Q4_1", "Q6_K", "MXFP4"])
def test_random_weights_need_no_knowledge_of_a_type(name):
    values = decode(sifted_blocks(np.random.default_rng(0), name, 2**18, 0.05).tobytes(), name)
    assert values.std() == pytest.approx(0.05, rel=0.2) and abs(values.mean()) < 0.005


@pytest.fixture(scope="module")
def mixed():
    """Each type is an expert's matrix and a dense one. Rows of MXFP4 have an odd number of bytes."""
    types = {"per_layer_token_embd": "MXFP4", "token_embd": "IQ1_M", "output": "IQ4_NL"}
    for index, type in enumerate(QUANTISED):
        matrix = f"blk.{index // 3}.ffn_{('gate', 'up', 'down')[index % 3]}"
        types |= {f"{matrix}_exps": type.name, f"{matrix}_shexp": type.name}
    return tiny_model("deepseek41", dialect="llama.cpp", expert_count=6, experts_used=2, tensor_types=types)


def logits_of(model, **settings):
    with engine_for(model, **settings) as engine:
        return all_logits(engine, random_tokens(0, 40))


def test_a_model_of_all_types_gives_the_logits_of_its_weights_as_floats(mixed, tmp_path):
    gguf = open_gguf(mixed)
    floats = [NewTensor(name, "F32", each.shape, [read_floats(each)]) for name, each in gguf.tensors.items()]
    write_gguf(tmp_path / "floats.gguf", gguf.metadata, floats)
    difference = logits_of(mixed, exact=True) - logits_of(tmp_path / "floats.gguf", exact=True)
    assert np.abs(difference).max() < 5e-4


def test_experts_of_many_sizes_are_not_padded_to_the_largest_and_stream_with_the_same_bits(mixed):
    layout = read_layout(open_gguf(mixed))
    geometry, held_bytes = Geometry(layout), sum(t.nbytes for each in layout.experts.values() for t in each)
    assert len(geometry.slot_bytes) >= 7
    assert geometry.resident_bytes <= held_bytes + layout.layers * layout.expert_count * 3 * 8192
    assert np.array_equal(logits_of(mixed, expert_cache_bytes=geometry.least_bytes), logits_of(mixed))
