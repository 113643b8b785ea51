import codecs
import json

import gguf as reference
import numpy as np
import pytest
from safetensors.numpy import save_file

from haloq.worker.errors import ModelError
from haloq.worker.files.conversion.convert import quantize_q8_0
from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.hub import resolve_model
from haloq.worker.files.values import read_floats
from haloq.worker.files.vocabulary import PRE_TOKENIZERS
from haloq.worker.models.families import read_layout
from support.checkpoints import INNER, TOKENS, write_checkpoint


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOQ_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


def q8_0(values):
    return reference.quantize(values.astype(np.float32), reference.GGMLQuantizationType.Q8_0).tobytes()


def test_quantisation_has_the_bits_of_the_reference_also_at_ties():
    values = np.random.default_rng(0).standard_cauchy((500, 64)).astype(np.float32)
    values[0] = 0
    values[1] = np.arange(64) - 31.5
    values[2] = np.nextafter(values[1], 0)
    values[1:3, ::32] = 127
    assert quantize_q8_0(values).tobytes() == q8_0(values)


@pytest.mark.parametrize("shards", [1, 3])
def test_granite_is_converted_with_its_experts_apart_and_its_heads_reordered(folder, shards):
    stored = write_checkpoint(folder, granite=True, shards=shards)
    layout = read_layout(open_gguf(resolve_model(folder)))
    assert (layout.embedding_scale, layout.residual_scale, layout.logit_divisor) == (3, 0.5, 2)
    assert layout.tensors["output"] == layout.tensors["token_embd"]
    fused = stored["model.layers.1.block_sparse_moe.input_linear.weight"]
    assert read_tensor_bytes(layout.experts[1].gate) == q8_0(fused[:, :INNER])
    assert read_tensor_bytes(layout.experts[1].up) == q8_0(fused[:, INNER:])
    router = stored["model.layers.0.block_sparse_moe.router.layer.weight"]
    assert np.array_equal(read_floats(layout.tensors["blk.0.ffn_gate_inp"]), router)
    order = [64 * head + pair + 32 * half for head in range(2) for pair in range(32) for half in range(2)]
    queries = stored["model.layers.0.self_attn.q_proj.weight"]
    assert read_tensor_bytes(layout.tensors["blk.0.attn_q"]) == q8_0(queries[order])


def test_the_tokenizer_keeps_its_markers_and_template_and_is_padded_to_the_embedding(folder):
    write_checkpoint(folder)
    gguf = open_gguf(resolve_model(folder))
    assert gguf.texts("tokenizer.ggml.tokens")[TOKENS : TOKENS + 2] == ["<tool>", f"[PAD{TOKENS + 1}]"]
    types = gguf.integers("tokenizer.ggml.token_type")
    assert (types[2:4], types[TOKENS : TOKENS + 2]) == ([3, 1], [4, 5])
    assert (gguf.text("tokenizer.ggml.pre"), gguf.integer("tokenizer.ggml.eos_token_id")) == ("gpt-2", 1)
    assert gguf.text("tokenizer.chat_template") == (folder / "chat_template.jinja").read_text()


def split_as_llama_3(folder, ignore_merges, **options):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": PRE_TOKENIZERS["llama-bpe"].cuts[0]}, **options}
    steps = [split, {"type": "ByteLevel", "use_regex": False}]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    tokenizer["model"]["ignore_merges"] = ignore_merges
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("options", [{"behavior": "Isolated"}, {"behavior": "Removed", "invert": True}])
@pytest.mark.parametrize(("ignore_merges", "name"), [(True, "llama-bpe"), (False, "dbrx")])
def test_the_pre_tokenizer_is_named_by_its_cuts_and_its_use_of_merges(folder, ignore_merges, name, options):
    write_checkpoint(folder)
    split_as_llama_3(folder, ignore_merges, **options)
    assert open_gguf(resolve_model(folder)).text("tokenizer.ggml.pre") == name


def test_a_known_pattern_that_joins_pieces_is_refused(folder):
    write_checkpoint(folder)
    split_as_llama_3(folder, True, behavior="Contiguous")
    with pytest.raises(ModelError, match="byte-level BPE"):
        resolve_model(folder)


def test_another_version_of_the_converter_keeps_its_files_apart(folder, cache, monkeypatch):
    write_checkpoint(folder)
    assert resolve_model(folder).is_relative_to(cache / "models-v1")
    monkeypatch.setattr("haloq.worker.files.hub._CACHE_VERSION", 2)
    assert resolve_model(folder).is_relative_to(cache / "models-v2")


def test_files_saved_on_windows_give_the_same_model(folder):
    write_checkpoint(folder)
    clean = resolve_model(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(
            json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode("utf-16")
        )
    template = folder / "chat_template.jinja"
    template.write_bytes(codecs.BOM_UTF8 + template.read_bytes())
    again = resolve_model(folder)
    assert again != clean
    assert again.read_bytes() == clean.read_bytes()


def test_a_header_needs_no_weights_and_equals_that_of_the_whole_file(folder):
    write_checkpoint(folder)
    whole = resolve_model(folder)
    assert resolve_model(folder, weights=False) == whole
    (folder / "model.safetensors").write_bytes(b"")
    header = resolve_model(folder, weights=False).read_bytes()
    assert 0 < len(header) < whole.stat().st_size
    assert whole.read_bytes().startswith(header)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DeepseekV41ForCausalLM"]}, "not DeepseekV41ForCausalLM. Name a GGUF file"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"rope_scaling": "linear"}, "lacks its usual form"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 100}, "outside the model's vocab_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not implement the tensor model.layers.1"),
        ({"intermediate_size": 64}, "gate_proj.weight has the shape"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    write_checkpoint(folder, **changes)
    with pytest.raises(ModelError, match=message):
        resolve_model(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        ("config.json", lambda data: data[:-1], "config.json is damaged"),
        ("config.json", lambda data: b"[" * 100_000, "config.json is damaged"),
        ("chat_template.jinja", lambda data: data.decode().encode("utf-16"), "jinja is not UTF-8"),
        ("tokenizer.json", lambda data: data.replace(b"ByteLevel", b"Metaspace"), "byte-level BPE"),
    ],
)
def test_a_damaged_checkpoint_is_refused(folder, file, damage, message):
    write_checkpoint(folder)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ModelError, match=message):
        resolve_model(folder)


def test_a_conversion_that_fails_half_way_leaves_no_model(folder, cache):
    stored = write_checkpoint(folder)
    stored["model.layers.1.mlp.down_proj.weight"][5, 5] = np.nan
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"down_proj\.weight holds values that are not finite"):
        resolve_model(folder)
    assert not list(cache.rglob("*.gguf*"))
