"""The encoders, their files and their memory, on synthetic weights."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from haloq.native import CpuBackend
from haloq.worker.engine.fingerprint import fingerprint
from haloq.worker.engine.loading import preview_plan
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.layouts.vision import read_vision
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.models.families import load_encoder
from haloq.worker.settings import EngineSettings
from haloq.worker.tools.synthetic.vision import write_synthetic_vision
from support.engines import engine_for
from support.gguf_edits import edited
from support.machine import GIB
from support.models import tiny_model
from support.reference_encoders import reference_span
from support.vision import FAMILIES, check_encoder, noise_image, prompt_of, real_vision_headers, tiny_vision


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_encoder_agrees_with_the_plain_formulas(architecture, exact):
    check_encoder(architecture, exact=exact)


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("deepseek41", {"width": 48, "heads": 3, "merge": 2, "patch_pixels": 5, "most_tokens": 400}),
        ("llama", {"width": 80, "heads": 1, "merge": 3, "frame_pixels": 72, "pixel_means": (0.2, 0.4, 0.7)}),
    ],
)
def test_every_size_comes_from_the_file(architecture, sizes):
    model, vision = tiny_vision(architecture, seed=1, **sizes)
    _, [image] = prompt_of(Frontend(model, vision=vision), noise_image(0, 203, 181))
    layout, frames = read_vision(open_gguf(vision)), list(image.draw())
    encoder = load_encoder(layout, CpuBackend(2, exact=True))
    for frame, span in zip(frames, encoder.encode(frames, lambda: None), strict=True):
        assert np.abs(encoder.backend.download(span) - reference_span(layout, frame)).max() <= 5e-5


class Idle:
    """A back end with real memory that computes nothing."""

    def __init__(self, exact):
        real = CpuBackend(1, exact)
        for name in ("exact", "allocate", "allocate_arena", "upload", "download"):
            setattr(self, name, getattr(real, name))

    def __getattr__(self, _):
        return lambda *_: None


@pytest.mark.parametrize("exact", [True, False])
def test_the_planned_scratch_holds_the_real_encoders_worst_images(tmp_path, exact):
    """Scratch that is too small raises."""
    model, header = real_vision_headers()
    layout = replace(read_vision(open_gguf(header, header_only=True)), layers=1, text_width=512)
    file = write_synthetic_vision(tmp_path / "vision.gguf", layout)
    encoder = load_encoder(read_vision(open_gguf(file)), Idle(exact))
    frontend = Frontend(model, vision=header)
    for size, tokens in {(8192, 1): 1024, (1, 8192): 1024, (2016, 1512): 1001, (1, 1): 184}.items():
        _, [image] = prompt_of(frontend, noise_image(0, *size))
        frames = [*image.draw()]
        assert encoder.fits(frames)
        while encoder.fits([*frames, frames[0]]):
            frames.append(frames[0])
        assert [span.rows for span in encoder.encode(frames, lambda: None)] == [tokens] * len(frames)


def test_the_real_plan_has_room_for_vision_from_the_headers_alone():
    model, vision = real_vision_headers()
    settings = EngineSettings(model, vision=vision, backend="hip", other_processes_bytes=2 * GIB)
    planned = preview_plan(settings, 121 * GIB, 124 * GIB)
    assert sum(tensor.nbytes for tensor in open_gguf(vision, True).tensors.values()) == 970_536_960
    assert 970_536_960 < planned.items["vision"] < 2 * GIB
    assert planned.expert_slots >= 9372
    assert (planned.context, planned.sweep_tokens, planned.headroom_bytes) == (262_144, 32_768, 8 * GIB)
    assert planned.total_bytes <= 113 * GIB
    assert preview_plan(replace(settings, vision=None), 121 * GIB, 124 * GIB).items["vision"] == 0
    assert preview_plan(settings, 184 * GIB, 188 * GIB).resident


def test_the_fingerprint_covers_the_encoder():
    model, vision = tiny_vision("deepseek41")
    files = [None, vision, tiny_vision("deepseek41", seed=1)[1]]
    prints = [fingerprint(EngineSettings(model, vision=each, backend="cpu")) for each in files]
    with engine_for(model, vision=vision) as engine:
        assert engine.info.fingerprint == prints[1]
    assert len(set(prints)) == 3


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"checkpoint_variant": "vision-exp"}, {}, "'vision-exp'"),
        ({"language.block_count": 3}, {}, "for 3 layers"),
        ({"language.expert_count": 5}, {}, "of 5 experts"),
        ({"image.token_id": 512}, {}, "outside the model's vocabulary"),
        ({"image.max_width_height_ratio": 8}, {}, "max_width_height_ratio"),
        ({"image.max_tokens": 3}, {}, "no image fits"),
        ({"image.max_tokens": 2**30}, {}, "past the limit"),
        ({"attention.head_count": 3}, {}, "3 heads"),
        ({"patch_size": 0}, {}, "patch_size is 0"),
        ({"patch_size": 16}, {}, "patch_embed.proj.weight has the shape"),
        ({}, {"image_end": None}, "image_end is missing"),
        ({}, {"image_pad": ("BF16", (64,))}, "does not implement the tensor image_pad"),
        ({}, {"vision.norm.weight": ("Q8_0", (64,))}, "has the type Q8_0"),
    ],
)
def test_a_file_that_would_give_wrong_answers_is_refused(tmp_path, keys, tensors, cause):
    model, vision = tiny_vision("deepseek41")
    keys = {f"deepseek4-vision.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=cause):
        engine_for(model, vision=edited(vision, tmp_path / "vision.gguf", keys, tensors))


def test_an_encoder_must_go_with_its_model(tmp_path):
    (model, vision), (llama, smol) = map(tiny_vision, FAMILIES)
    without_bias = edited(model, tmp_path / "model.gguf", tensors={"blk.1.exp_probs_b_vl.bias": None})
    other_projector = edited(smol, tmp_path / "other.gguf", {"clip.projector_type": "gemma3"})
    for text, encoder, cause in [
        (tiny_model("deepseek4"), vision, "architecture deepseek41, not deepseek4"),
        (model, smol, "architecture llama"),
        (tiny_model("llama", width=64), smol, "the model's have 64"),
        (without_bias, vision, "lacks the tensor blk.1.exp_probs_b_vl.bias"),
        (llama, other_projector, "'gemma3'"),
        (model, model, "--vision takes an image encoder"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Frontend(text, vision=encoder)


def test_files_of_different_checkpoints_get_a_warning(tmp_path, caplog):
    model, vision = (
        edited(source, tmp_path / f"{revision}.gguf", {"general.source.revision": revision})
        for source, revision in zip(tiny_vision("deepseek41"), ["older", "newer"], strict=True)
    )
    with caplog.at_level(logging.WARNING), engine_for(model, vision=vision):
        assert "checkpoint newer, but the model is from older" in caplog.text
