import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf
from haloq.worker.tools.synthetic.family import short_name
from support.gguf_edits import edited
from support.logits import model_logits
from support.models import WIRED_ARCHITECTURES, tiny_model

TOKENS = np.random.default_rng(0).integers(512, size=140).tolist()


@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("granitemoe", "deepseek41", "deepseek4", *WIRED_ARCHITECTURES)
        ),
    ],
)
def test_every_kind_of_tensor_moves_the_logits(tmp_path, architecture):
    """Otherwise tests on synthetic models could pass with a step left out."""
    model = tiny_model(architecture)
    logits = model_logits(model, TOKENS)
    last_of_each_kind = {short_name(name): tensor for name, tensor in open_gguf(model).tensors.items()}
    last_of_each_kind.pop("exp_probs_b_vl.bias", None)  # for image tokens
    for tensor in last_of_each_kind.values():
        zeroed = edited(model, tmp_path / "zeroed.gguf", tensors={tensor.name: (tensor.type, tensor.shape)})
        assert np.abs(model_logits(zeroed, TOKENS) - logits).max() > 0.05, tensor.name
