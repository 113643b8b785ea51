"""Qwen and GLM against transformers, with enough tokens for the indexers to drop most."""

import importlib.util
import shutil

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf
from support.converter import add_prediction_layer, convert, quantise_as_nvidia, save_checkpoint
from support.engines import random_tokens
from support.golden import relative_error
from support.logits import model_logits
from support.models import WIRED_ARCHITECTURES
from support.peer import peer_logits, peer_quantize
from support.shared import skip_unless_ci
from support.twins import twin_logits, twin_of
from support.variants import WIRED_VARIANTS, variant

TOKENS = random_tokens(0, 203)
TOKENS[[40, 90, 91]] = 0  # n-grams start again after this token


@pytest.fixture(autouse=True)
def _needs_transformers():
    if not importlib.util.find_spec("transformers"):
        skip_unless_ci("install the `oracles` extra")


@pytest.mark.parametrize("name", WIRED_VARIANTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_exact_logits_equal_those_of_transformers(name, seed):
    model = variant(name, weight_type="F32", seed=seed)
    assert np.abs(model_logits(model, TOKENS) - twin_logits(twin_of(model), TOKENS)).max() < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", WIRED_VARIANTS)
def test_what_llama_cpp_converts_gives_those_logits_too(tmp_path, name):
    model = variant(name, weight_type="F32")
    twin, predicts = twin_of(model), open_gguf(model).architecture not in ("qwen3", "qwen3moe")
    save_checkpoint(twin, model, tmp_path)
    options = ["--outtype", "f32", "--split-max-tensors", "30"]
    if "odd" in name:
        options += ["--fuse-qkv", *["--no-mtp"] * predicts]
    elif predicts:
        add_prediction_layer(tmp_path)
        options += ["--fuse-gate-up-exps"] * (name in ("qwen35moe", "qwen4exp"))
    converted = convert(tmp_path, *options)
    assert np.abs(model_logits(converted, TOKENS) - twin_logits(twin, TOKENS)).max() < 5e-4
    if "odd" not in name:
        mix = peer_quantize(converted, tmp_path / "mix.gguf", "Q4_K_M")
        widened = peer_quantize(mix, tmp_path / "widened.gguf", "F32", "--allow-requantize")
        assert np.abs(model_logits(mix, TOKENS) - model_logits(widened, TOKENS)).max() < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3moe", "qwen35", "qwen35moe"])
def test_a_converted_nvfp4_checkpoint_gives_the_logits_of_its_values(tmp_path, name):
    model, plain, packed = variant(name, weight_type="F32"), tmp_path / "plain", tmp_path / "packed"
    twin = twin_of(model)
    save_checkpoint(twin, model, plain)
    quantise_as_nvidia(plain, shutil.copytree(plain, packed))
    converted = convert(packed, "--outtype", "f32", *["--no-mtp"] * (name != "qwen3moe"))
    assert f"blk.0.ffn_down{'_exps' * ('moe' in name)}.scale" in open_gguf(converted).tensors
    expected = twin_logits(type(twin).from_pretrained(plain), TOKENS)
    assert np.abs(model_logits(converted, TOKENS) - expected).max() < 5e-4
    # llama.cpp rounds the activations.
    assert relative_error(peer_logits(converted, TOKENS[:16]), expected[:16]) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIRED_ARCHITECTURES)
def test_llama_cpp_runs_a_synthetic_model_alike(architecture):
    model = variant(architecture, weight_type="F32")
    logits, expected = model_logits(model, TOKENS), peer_logits(model, TOKENS)
    assert np.median(np.abs(logits - expected).max(axis=1)) < 5e-4
