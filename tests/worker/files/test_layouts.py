import dataclasses
import re
import struct

import numpy as np
import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.models.families import read_layout
from haloq.worker.tools.synthetic.model import synthetic_layout
from support.gguf_edits import edited
from support.models import ARCHITECTURES, real_header, tiny_model
from support.shared import fixture_path


def layout_of(path):
    return read_layout(open_gguf(path, header_only=True))


def changed_layout(tmp_path, model, keys=None, tensors=None):
    architecture, _, dialect = model.partition(" ")
    keys = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    source = tiny_model(architecture, dialect=dialect or "ds4")
    return layout_of(edited(source, tmp_path / "changed.gguf", keys, tensors))


def test_the_golden_v41_model_has_its_documented_sizes():
    layout = layout_of(fixture_path("deepseek41/tiny-deepseek41.gguf"))
    assert (layout.vocabulary, layout.width, layout.feed_forward_width, layout.layers) == (512, 256, 512, 10)
    assert (layout.heads, layout.output_groups, layout.head_size, layout.rope_size) == (4, 2, 128, 32)
    assert (layout.query_rank, layout.output_rank, layout.expert_count, layout.experts_used) == (
        64,
        48,
        12,
        4,
    )
    assert (layout.window, layout.index_heads, layout.index_head_size, layout.index_top_k) == (16, 24, 64, 32)
    assert [layout.kv_source(layer) for layer in range(2, 10)] == [2, 2, 4, 4, 6, 6, 6, 6]
    assert layout.index_sources == (2, 4, 6, 8)
    assert (layout.candidate_layer, layout.candidate_blocks, layout.candidate_block_size) == (6, 12, 8)
    assert (list(layout.engram.tables), layout.engram.hash_heads, layout.engram.columns) == ([1, 4], 2, 6)


def test_the_golden_v4_model_has_its_documented_sizes():
    layout = layout_of(fixture_path("deepseek4/tiny-deepseek4.gguf"))
    assert (layout.ratios, layout.index_sources) == ((0, 0, 4, 128, 4, 128, 4), (2, 4, 6))
    assert (layout.hash_layers, layout.swiglu_limits, layout.yarn_original_context) == (3, (2.0,) * 7, 512)


def test_the_real_v41_layout_has_the_published_sizes():
    gguf = open_gguf(real_header("deepseek41"), header_only=True)
    layout = read_layout(gguf)
    assert len(gguf.tensors) == 1046
    assert sum(tensor.nbytes + -tensor.nbytes % 16_384 for tensor in gguf.tensors.values()) == 365_707_853_824
    assert sum(tensor.nbytes for tensor in layout.experts[39]) == 384 * 9_953_280
    assert (
        sum(tensor.nbytes for name, tensor in layout.dense.items() if name != "token_embd") == 8_737_014_208
    )
    assert list(layout.engram.row_counts().values()) == [384_006_168, 384_016_682]


@pytest.mark.parametrize("dialect", ["ds4", "llama.cpp"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_size_survives_writing_and_reading(architecture, dialect):
    written = synthetic_layout(architecture, dialect=dialect)
    read = layout_of(tiny_model(architecture, dialect=dialect))
    for name in {field.name for field in dataclasses.fields(written)} - {"tensors"}:
        value = getattr(written, name)
        assert getattr(read, name) == (
            pytest.approx(value, abs=0, rel=1e-6) if type(value) is float else value
        )


@pytest.mark.parametrize("dialect", ["ds4", "llama.cpp"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_tensor_is_dense_an_expert_or_on_disk(architecture, dialect):
    gguf = open_gguf(tiny_model(architecture, dialect=dialect))
    layout = read_layout(gguf)
    tables = layout.engram.row_counts() if architecture == "deepseek41" else ()
    experts = [tensor for tensors in layout.experts.values() for tensor in tensors]
    tensors = [*layout.dense.values(), *experts, *(layout.tensors[name] for name in tables)]
    assert sorted(tensor.name for tensor in tensors) == sorted(gguf.tensors)


def test_a_tied_output_is_the_embedding_and_is_loaded_once():
    layout = layout_of(tiny_model("llama", tied=True, rope_freqs=True))
    assert layout.tensors["output"] == layout.dense["token_embd"]
    assert "output" not in layout.dense
    assert layout.dense["rope_freqs"].shape == (32,)


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, "rope_linear_scale", 4),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, "rope_linear_scale", 1),
        ({"rope.scale_linear": 2.0}, "rope_linear_scale", 2),
        ({"rope.freq_base": None}, "rope_base", 10_000),
        ({"attention.key_length": None, "attention.value_length": None}, "head_size", 64),
        ({"vocab_size": None}, "vocabulary", 512),
        ({"attention.head_count_kv": [2, 2, 2]}, "key_value_heads", 2),
        ({"attention.sliding_window": 8192, "a_later_key": "ignored"}, "context_length", 8192),
    ],
)
def test_llama_files_of_other_converters_read_as_llama_cpp_reads_them(tmp_path, keys, field, value):
    assert getattr(changed_layout(tmp_path, "llama", keys), field) == value


def test_llama_cpp_forms_of_deepseek_tensors_are_mapped(tmp_path):
    usual = layout_of(tiny_model("deepseek41", dialect="llama.cpp"))
    width, rows = usual.tensors["per_layer_token_embd"].shape
    tensors = {
        "blk.3.attn_output_a.weight": ("Q8_0", (256, 64, 2)),
        "per_layer_token_embd.weight": ("Q8_0", (width, rows + 5)),
    }
    layout = changed_layout(tmp_path, "deepseek41 llama.cpp", tensors=tensors)
    assert layout.tensors["blk.3.attn_output_a"].shape == (256, 128)
    assert layout.tensors["per_layer_token_embd"].row_bytes == 272
    assert layout.engram.tables[3].first_rows[0] == sum(layout.engram.tables[1].primes)


def test_v4_draft_layers_and_unused_biases_are_left_out(tmp_path):
    assert changed_layout(tmp_path, "deepseek4", {"nextn_predict_layers": 1}).layers == 6
    tensors = {"blk.6.nextn.eh_proj.weight": ("Q8_K", (512, 256)), "blk.0.exp_probs_b.bias": ("F32", (16,))}
    layout = changed_layout(tmp_path, "deepseek4", {"nextn_predict_layers": 1, "block_count": 7}, tensors)
    assert layout.layers == 6
    assert "blk.0.exp_probs_b.bias" not in layout.tensors


@pytest.mark.parametrize(
    ("model", "name", "form", "message"),
    [
        ("llama", "blk.1.ffn_up.weight", None, "is missing"),
        ("llama", "blk.1.attn_k.weight", ("Q8_0", (256, 256)), "[256, 256], but the model's keys call for"),
        ("llama", "blk.0.attn_q.bias", ("F32", (256,)), "could change the answers"),
        ("llama", "blk.3.attn_norm.weight", ("F32", (256,)), "could change the answers"),
        ("llama", "output.weight", ("Q8_K", (256, 512)), "type Q8_K"),
        ("llama", "output_norm.weight", ("F16", (256,)), "type F16"),
        ("granitemoe", "blk.0.ffn_up_shexp.weight", ("F16", (256, 256)), "could change the answers"),
        ("deepseek41", "output.weight", None, "is missing"),
        ("deepseek41", "blk.3.engram_embd.weight", ("I8", (264, 5)), "shape [264, 5]"),
        ("deepseek41", "blk.6.indexer.proj.weight", None, "is missing"),
        ("deepseek41 llama.cpp", "blk.0.ffn_up_exps.weight", ("Q1_0", (256, 256, 16)), "type Q1_0"),
        ("deepseek41 llama.cpp", "per_layer_token_embd.weight", ("BF16", (256, 5)), "shape [256, 5]"),
        ("deepseek4", "blk.1.ffn_gate_tid2eid.weight", ("F32", (3, 512)), "type F32"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, model, name, form, message):
    with pytest.raises(ModelError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        changed_layout(tmp_path, model, tensors={name: form})


@pytest.mark.parametrize(
    ("model", "key", "value", "message"),
    [
        ("llama", "block_count", None, None),
        ("llama", "block_count", 2**31, None),
        ("llama", "attention.head_count", 0, None),
        ("llama", "attention.head_count_kv", [2, 2, 1], None),
        ("llama", "attention.head_count_kv", 3, "cannot share 3"),
        ("llama", "attention.value_length", 32, None),
        ("llama", "attention.sliding_window", 512, None),
        ("llama", "attention.causal", False, None),
        ("llama", "final_logit_softcapping", 30.0, None),
        ("llama", "rope.scaling.type", "yarn", None),
        ("llama", "rope.dimension_count", 128, "rotary size 128"),
        ("llama", "vocab_size", 500, None),
        ("granitemoe", "expert_used_count", 17, "17 of 16 experts"),
        ("granitemoe", "expert_shared_feed_forward_length", 512, None),
        ("deepseek41", "scoring_func", "sigmoid", None),
        ("deepseek41", "n_shared_experts", 2, None),
        ("deepseek41", "hc_mult", 2, "streams, not 2"),
        ("deepseek41", "hc_sinkhorn_iters", 2**31 - 1, "Sinkhorn iterations are above the limit"),
        ("deepseek41", "compress_ratios", [0, 0, 2], "3 entries for 8 layers"),
        ("deepseek41", "compress_ratios", [0, 0, 4, 4, 1, 1, 1, 1], None),
        ("deepseek41", "compress_ratios", [0, 2, 2, 2, 1, 1, 1, 1], "layer 1 has the ratio 2"),
        ("deepseek41", "kv_source_layer_ids", [2], "layer 4 has the ratio 1"),
        ("deepseek41", "kv_source_layer_ids", [0, 2, 4], "layer 0 is listed"),
        ("deepseek41", "kv_source_layer_ids", [2, 3, 4], "layer 3 is a KV source but not"),
        ("deepseek41", "index_source_layer_ids", [2, 4, 8], "below 8"),
        ("deepseek41", "candidate_source_layer_id", 6, "not the last KV source"),
        ("deepseek41", "candidate_topk_blocks", 5, "5 candidate blocks"),
        ("deepseek41", "engram.encoding", "fp4", None),
        ("deepseek41", "engram.layer_ids", [3, 1], None),
        ("deepseek41", "engram.layer_ids", [1, 5], "Engram layer 5"),
        ("deepseek41", "engram.rows", [7, 7], None),
        ("deepseek41", "engram.primes", [3, 5, 7, 11], None),
        ("deepseek41", "engram.token_map", [1, 2, 3], None),
        ("deepseek41", "engram.multipliers", np.full(8, 2**62, np.uint64), "overflow"),
        ("deepseek41 llama.cpp", "engram.pad_token_id", 512, None),
        ("deepseek41 llama.cpp", "ple.head_offsets", [0] * 6, None),
        ("deepseek41 llama.cpp", "swiglu_clamp_shexp", [7.0] * 8, None),
        ("deepseek4", "expert_gating_func", 2, None),
        ("deepseek4", "expert_group_count", 8, None),
        ("deepseek4", "hash_layer_count", 7, None),
        ("deepseek4", "attention.compress_ratios", [0, 0, 4, 64, 4, 128], "holds 64"),
    ],
)
def test_a_key_that_is_inconsistent_or_not_implemented_is_refused(tmp_path, model, key, value, message):
    with pytest.raises(ModelError, match=re.escape(message or key)):
        changed_layout(tmp_path, model, {key: value})


def test_another_architecture_is_refused_with_the_list_of_ours(tmp_path):
    with pytest.raises(ModelError, match=r"'gemma4' is not supported.*deepseek41"):
        layout_of(edited(tiny_model("llama"), tmp_path / "a.gguf", {"general.architecture": "gemma4"}))


def test_all_that_a_file_lacks_is_named_at_once(tmp_path):
    keys = {"general.architecture": "gemma4", "tokenizer.ggml.pre": "falcon"}
    tensors = dict.fromkeys("ab", ("Q8_K", (256, 2))) | {"forked": ("Q2_0", (256, 2))}
    path = edited(tiny_model("llama"), tmp_path / "a.gguf", keys, tensors)
    entry = b"forked" + struct.pack("<IQQ", 2, 256, 2)
    path.write_bytes(path.read_bytes().replace(entry + bytes([42]), entry + bytes([137])))
    reasons = ("4 reasons", "'gemma4'", "1 more have the type Q8_K", "type number 137", "'falcon'")
    with pytest.raises(ModelError, match="(?s)" + ".*".join(reasons)):
        layout_of(path)


def test_a_type_that_haloq_lacks_hides_no_other_fault(tmp_path):
    tensors = {"output.weight": ("Q8_K", (256, 512)), "blk.2.ffn_up.weight": None}
    with pytest.raises(ModelError, match=r"(?s)2 reasons.*ffn_up\.weight is missing.*Q8_K"):
        changed_layout(tmp_path, "llama", tensors=tensors)


@pytest.mark.parametrize(
    ("general", "is_1017"),
    [
        ({"name": "DeepSeek V4.1 Flash"}, False),
        ({"name": "DeepSeek V4.1 Flash 1017"}, True),
        ({"name": "DeepSeek-V4.1-Flash-1017 GSQ-RCO IQ2_XXS"}, True),
        ({"base_model.0.repo_url": "https://huggingface.co/deepseek-ai/DeepSeek-V4.1-Flash-1017"}, True),
        ({"source.revision": "1bae0e1088993b9b82de08f59de5be5a34e42170"}, True),
        ({"source.revision": "df42c109f1defefcbfcedbe7d905718a12266e40", "name": "Trial 1017"}, False),
        ({"name": "a81017f3 20261017", "description": "older than 1017"}, False),
    ],
)
def test_the_header_alone_tells_the_checkpoints_of_v41_apart(tmp_path, general, is_1017):
    keys = {f"general.{key}": value for key, value in general.items()}
    assert layout_of(edited(tiny_model("deepseek41"), tmp_path / "Flash-1017.gguf", keys)).is_1017 == is_1017
