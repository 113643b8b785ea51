"""Qwen and GLM against transformers, with enough tokens for the indexers to drop most."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from haloq.worker.files.gguf import open_gguf
from support.engines import random_tokens
from support.logits import model_logits
from support.models import WIRED_ARCHITECTURES
from support.peer import peer_logits, peer_path
from support.shared import skip_unless_ci
from support.twins import twin_logits, twin_of
from support.variants import WIRED_VARIANTS, variant

TOKENS = random_tokens(0, 203)
TOKENS[[40, 90, 91]] = 0  # n-grams start again after this token

# The converter knows only real vocabularies, and a name that transformers has since changed.
_CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import ModelBase, TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
def load_hparams(*arguments, load=ModelBase.load_hparams, **options):
    loaded = load(*arguments, **options)
    if "indexer_budget" in loaded:
        loaded["layer_types"] = [each.replace("indexed", "full") for each in loaded["layer_types"]]
    return loaded
ModelBase.load_hparams = staticmethod(load_hparams)
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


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
    twin, gguf = twin_of(model), open_gguf(model)
    twin.save_pretrained(tmp_path)
    spellings = gguf.texts("tokenizer.ggml.tokens")
    merges = [tuple(merge.split(" ")) for merge in gguf.texts("tokenizer.ggml.merges")]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([each for each in spellings if each[0] in "<[" and len(each) > 1])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": spellings[1]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    options = ["--outtype", "f32", "--outfile", tmp_path / "out.gguf", "--split-max-tensors", "30"]
    options += ["--no-mtp"] * (gguf.architecture not in ("qwen3", "qwen3moe"))
    options += ["--fuse-gate-up-exps"] * (gguf.architecture == "qwen35moe")
    subprocess.run([sys.executable, "-c", _CONVERT, peer_path("src"), tmp_path, *options], check=True)
    converted = min(tmp_path.glob("out*.gguf"))
    assert np.abs(model_logits(converted, TOKENS) - twin_logits(twin, TOKENS)).max() < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("architecture", WIRED_ARCHITECTURES)
def test_llama_cpp_runs_a_synthetic_model_alike(architecture):
    model = variant(architecture, weight_type="F32")
    logits, expected = model_logits(model, TOKENS), peer_logits(model, TOKENS)
    assert np.median(np.abs(logits - expected).max(axis=1)) < 5e-4
