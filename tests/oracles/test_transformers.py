"""`--exact` against transformers. The oracle rounds the checkpoint's weights itself, so the conversion
is under test too."""

import importlib.util

import numpy as np
import pytest
from tokenizers import Tokenizer

from haloq.worker.files.hub import resolve_model
from support.checkpoints import TOKENS, real_checkpoint, round_to_q8_0, write_checkpoint
from support.logits import model_logits
from support.models import GRANITE, SMOLLM
from support.shared import skip_unless_ci

TEXT = (
    "The lighthouse keeper climbed 217 steps each evening, trimmed the wick, and wrote in the log: "
    '"Wind north-west, 3 ships, café closed."\n\n'
    "    def total(rows):\n        return sum(r.price for r in rows)\n"
    "In the morning the capital of France was still Paris."
)
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(autouse=True)
def _needs_transformers():
    if not importlib.util.find_spec("transformers"):
        skip_unless_ci("install the `oracles` extra")


def oracle_logits(checkpoint, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # its threads spin, which is very slow on a busy machine
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "router" not in name:
                round_to_q8_0(weight)
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_exact_logits_of_the_real_models_equal_those_of_transformers(name):
    checkpoint = real_checkpoint(name)
    tokens = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(TEXT).ids
    expected = oracle_logits(checkpoint, tokens)
    assert np.abs(model_logits(resolve_model(name), tokens) - expected).max() < 5e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"granite": True},
        {"rope_theta": 500.0, "shards": 2},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA_3_ROPE},
    ],
    ids=["granite", "llama", "linear rope", "llama3 rope"],
)
def test_exact_logits_of_random_checkpoints_equal_those_of_transformers(tmp_path, monkeypatch, changes):
    monkeypatch.setenv("HALOQ_CACHE", str(tmp_path / "cache"))
    write_checkpoint(tmp_path / "checkpoint", **changes)
    tokens = np.random.default_rng(0).integers(TOKENS, size=300).tolist()
    expected = oracle_logits(tmp_path / "checkpoint", tokens)
    assert np.abs(model_logits(resolve_model(tmp_path / "checkpoint"), tokens) - expected).max() < 5e-4
