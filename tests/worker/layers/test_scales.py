"""NVFP4 matrices with scales of their own compute what their products do."""

import numpy as np
import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.engines import engine_for, finish, plain_trace, random_tokens, trace, traced_job
from support.gguf_edits import edited, with_scales
from support.golden import relative_error
from support.logits import model_logits
from support.models import ARCHITECTURES, WIRED_ARCHITECTURES, tiny_model

TOKENS = random_tokens(0, 16)
QUICK = ("llama", "qwen35moe")


def nvfp4(architecture):
    return tiny_model(architecture, weight_type="NVFP4", dialect="llama.cpp")


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(each, marks=() if each in QUICK else pytest.mark.slow)
        for each in ARCHITECTURES + WIRED_ARCHITECTURES
    ],
)
def test_a_scaled_file_gives_the_logits_of_its_products(tmp_path, architecture):
    clamps = architecture.startswith(("deepseek", "glm"))
    scaled, plain = with_scales(nvfp4(architecture), tmp_path, same_gate_and_up=clamps)
    expected = model_logits(plain, TOKENS)
    assert np.abs(model_logits(scaled, TOKENS) - expected).max() < 5e-4
    if not clamps:  # with their few experts and entries, rounding flips choices
        assert relative_error(model_logits(scaled, TOKENS, exact=False), expected) < 0.1


def test_streamed_experts_with_scales_give_the_same_bits_in_any_batch(tmp_path):
    model, _ = with_scales(nvfp4("qwen3moe"), tmp_path)
    jobs = [traced_job(seed, random_tokens(seed, count), 3) for seed, count in enumerate((700, 1, 14))]
    least_bytes = Geometry(read_layout(open_gguf(model))).least_bytes
    with engine_for(model, expert_cache_bytes=least_bytes, sweep_tokens=600) as engine:
        finish(engine, *jobs)
    with engine_for(model) as engine:
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blk.1.ffn_up_exps.scale", (2,), r"ffn_up_exps.scale has the shape \[2\]"),
        ("blk.0.hc_attn_fn.scale", (1,), "does not implement the tensor blk.0.hc_attn_fn.scale"),
        ("output.scale", (1,), "output.scale must be finite and above 0"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_refused(tmp_path, name, shape, message):
    with pytest.raises(ModelError, match=message):
        model_logits(edited(nvfp4("glm5-next"), tmp_path / "a.gguf", tensors={name: ("F32", shape)}), TOKENS)


def test_unequal_scales_before_a_clamp_are_refused(tmp_path):
    with pytest.raises(ModelError, match="clamps its SwiGLU"):
        model_logits(with_scales(nvfp4("glm5-next"), tmp_path)[0], TOKENS)
