"""Files go both ways between haloq and llama.cpp, and the logits agree."""

from dataclasses import replace

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.hub import resolve_model
from haloq.worker.files.layouts.vision import companion_path, read_vision
from haloq.worker.files.tensor_types import WEIGHT_TYPES
from haloq.worker.files.writer import NewTensor, write_gguf
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.models.families import read_layout
from support.checkpoints import real_checkpoint
from support.logits import model_logits
from support.models import ARCHITECTURES, GRANITE, SMOLLM, tiny_model
from support.peer import peer_convert, peer_logits, peer_quantize
from support.vision import SMOLVLM, smolvlm

pytestmark = pytest.mark.slow

# Enough to prune V4.1's candidate blocks, and to complete two of V4's groups of 128.
TOKENS = np.random.default_rng(0).integers(512, size=300).tolist()
# Keys of llama.cpp's converter that do not bear on token ids or logits.
COSMETIC_KEYS = {"tokenizer.ggml.add_space_prefix", "tokenizer.ggml.clean_spaces"}


def f32_model(architecture, **changes):
    if architecture == "deepseek4":
        changes["head_size"] = 256  # llama.cpp crashes where this equals the index head size
    return tiny_model(architecture, dialect="llama.cpp", weight_type="F32", **changes)


def relative_error(logits, expected):
    return np.sqrt(np.mean((logits - expected) ** 2)) / expected.std()


def even_importance(model, path):
    """llama-quantize makes IQ2_XXS only with an importance matrix."""
    tensors = []
    for tensor in open_gguf(model).tensors.values():
        matrices = tensor.shape[2] if len(tensor.shape) == 3 else 1
        for suffix, width in (("in_sum2", tensor.shape[0]), ("counts", 1)):
            ones = np.ones(width * matrices, np.float32)
            tensors.append(NewTensor(f"{tensor.name}.{suffix}", "F32", (width, matrices), [ones]))
    write_gguf(
        path, {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}, tensors
    )
    return path


@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_our_conversion_equals_that_of_llama_cpp_and_loads_there(tmp_path, name):
    ours = open_gguf(resolve_model(name))
    theirs = open_gguf(peer_convert(real_checkpoint(name), tmp_path / "theirs.gguf", "q8_0"))
    assert replace(read_layout(ours), tensors={}) == replace(read_layout(theirs), tensors={})
    for key in {*ours.metadata, *theirs.metadata} - COSMETIC_KEYS:
        if key.startswith("tokenizer."):
            assert ours.metadata.get(key, False) == theirs.metadata.get(key, False), key
    assert ours.tensors.keys() == theirs.tensors.keys()
    for tensor in ours.tensors.values():
        other = theirs.tensors[tensor.name]
        assert (tensor.type, tensor.shape) == (other.type, other.shape)
        assert read_tensor_bytes(tensor) == read_tensor_bytes(other), tensor.name
    assert np.array_equal(peer_logits(ours.path, TOKENS[:8]), peer_logits(theirs.path, TOKENS[:8]))
    theirs.path.unlink()


def test_our_image_encoder_equals_that_of_the_llama_cpp_converter(tmp_path):
    ours = read_vision(open_gguf(companion_path(smolvlm())))
    path = peer_convert(real_checkpoint(SMOLVLM), tmp_path / "mmproj-theirs.gguf", "q8_0", "--mmproj")
    theirs = read_vision(open_gguf(path))
    assert replace(ours, tensors={}) == replace(theirs, tensors={})
    for name, tensor in ours.tensors.items():
        assert read_tensor_bytes(tensor) == read_tensor_bytes(theirs.tensors[name]), name
    path.unlink()


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16"])
def test_float_files_of_the_llama_cpp_converter_give_its_logits(tmp_path, outtype):
    model = peer_convert(real_checkpoint(SMOLLM), tmp_path / "model.gguf", outtype)
    widened = peer_quantize(model, tmp_path / "f32.gguf", "F32")
    assert np.abs(model_logits(model, TOKENS[:40]) - peer_logits(widened, TOKENS[:40])).max() < 5e-4
    for path in (model, widened):
        path.unlink()


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((architecture, {"seed": seed}) for architecture in ARCHITECTURES for seed in (0, 1)),
        ("llama", {"rope_freqs": True, "rope_linear_scale": 2.0, "tied": True}),
        ("llama", {"expert_count": 8, "experts_used": 2, "head_size": 128}),
        ("deepseek41", {"engram_layers": (), "window": 8}),
    ],
)
def test_exact_logits_of_synthetic_models_equal_those_of_llama_cpp(architecture, changes):
    model = f32_model(architecture, **changes)
    assert np.abs(model_logits(model, TOKENS) - peer_logits(model, TOKENS)).max() < 5e-4


def test_the_ds4_dialect_gives_the_logits_of_llama_cpp_on_its_own_dialect():
    logits = model_logits(tiny_model("deepseek41", dialect="ds4", weight_type="F32"), TOKENS)
    assert np.abs(logits - peer_logits(f32_model("deepseek41"), TOKENS)).max() < 5e-4


@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M"])
def test_stock_mixes_of_a_real_model_give_the_logits_of_llama_cpp(tmp_path, mix):
    model = peer_quantize(resolve_model(SMOLLM), tmp_path / "model.gguf", mix, "--allow-requantize")
    widened = peer_quantize(model, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    tokens = Frontend(model).tokenizer.encode(
        "The harbour light flashes twice, and the boats come in at dusk."
    )
    expected = peer_logits(widened, tokens)
    widened.unlink()
    assert np.abs(model_logits(model, tokens) - expected).max() < 5e-4
    assert relative_error(model_logits(model, tokens, exact=False), expected) < 0.1


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES[1:])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_files_of_llama_quantize_give_its_logits(tmp_path, architecture, weight_type):
    """llama.cpp rounds the activations of a quantised model, so it gets the same weights back in F32."""
    sizes = {"query_rank": 256, "output_rank": 128} if "deepseek" in architecture else {}
    if architecture == "deepseek41":
        sizes["head_size"] = 256  # whole blocks in every row
    source = f32_model(architecture, expert_count=4, experts_used=2, **sizes)
    mix = weight_type
    options = ["--pure", "--imatrix", even_importance(source, tmp_path / "importance.gguf")]
    # These types have no mix of their own name.
    if weight_type in ("IQ2_S", "MXFP4", "NVFP4"):
        options, mix = [*options[1:], "--tensor-type", f"ffn_.*_exps={weight_type}"], "Q8_0"
    model = peer_quantize(source, tmp_path / "model.gguf", mix, *options)
    assert read_layout(open_gguf(model)).experts[0].gate.type == weight_type
    widened = peer_quantize(model, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    expected = peer_logits(widened, TOKENS[:140])
    assert np.abs(model_logits(model, TOKENS[:140]) - expected).max() < 5e-4
    # So few tokens leave DeepSeek's indexers no choice that rounding could flip.
    assert relative_error(model_logits(model, TOKENS[:16], exact=False), expected[:16]) < 0.45
