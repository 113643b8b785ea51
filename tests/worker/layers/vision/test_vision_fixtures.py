"""V4.1's preprocessing, encoder and whole prompts against outputs that other people's code computed."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from haloq.worker.engine.job import Job
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.layouts.vision import read_vision
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.images.framing import framing_of
from haloq.worker.tools.benchmark import GreedyChoice
from support.engines import engine_for, finish
from support.golden import golden_model
from support.shared import fixture_path
from support.vision import prompt_of, relative_error, spans_of


def fixture(name):
    return fixture_path(f"vision/{name}")


def listed(name, key):
    return json.loads(fixture(name).read_text())[key]


def without_alpha(name):
    """The reference discards alpha, where haloq lays the image on white."""
    with Image.open(fixture(name)) as image:
        return image.convert("RGB") if image.has_transparency_data else fixture(name).read_bytes()


def test_every_size_is_planned_as_the_reference_does():
    layout = read_vision(open_gguf(fixture("tiny-vision.gguf")))
    for most_tokens, least_pixels, width, height, *expected, _, _, tokens in listed("plans.json", "rows"):
        limited = replace(layout, most_tokens=most_tokens, least_pixels=least_pixels)
        found = framing_of(limited, (width, height), low_detail=False)
        assert [*found.canvas, *found.inner, *found.corner, found.frame_tokens] == [*expected, tokens]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", ["tiny-vision.gguf", "tiny-vision-real-limits.gguf"])
def test_canvases_are_equal_and_spans_within_the_tolerance(name, exact):
    model, vision = golden_model("deepseek41"), fixture(name)
    frontend, cases = Frontend(model, vision=vision), listed("cases.json", "cases")
    with engine_for(model, vision=vision, exact=exact) as engine:
        for case in (case for case in cases if case["gguf"] == name):
            _, [image] = prompt_of(frontend, without_alpha(case["image"]))
            [canvas] = image.draw()
            assert hashlib.sha256(canvas.tobytes()).hexdigest() == case["canvas_sha256"], case["name"]
            assert image.frame_tokens == case["tokens"]
            if "span" in case["arrays"]:
                [span], stored = spans_of(engine, [canvas]), np.load(fixture(case["expected"]))
                merged = stored["types"] == 1
                assert relative_error(span[merged], stored["span"][merged]) <= 0.03, case["name"]
                assert not exact or np.abs(span - stored["span"]).max() <= 5e-5, case["name"]


@pytest.mark.parametrize("settings", [{}, {"sweep_tokens": 7}], ids=["whole", "small sweeps"])
def test_whole_prompts_give_the_stored_logits_and_answers(settings):
    model, vision = golden_model("deepseek41"), fixture("tiny-vision.gguf")
    frontend = Frontend(model, vision=vision)
    with engine_for(model, vision=vision, exact=True, **settings) as engine:
        for case in listed("prompts.json", "prompts"):
            parts = [part.get("text") or without_alpha(part["image"]) for part in case["user_content"]]
            tokens, images = prompt_of(frontend, *parts, reasoning_effort="none")
            stored = np.load(fixture(case["expected"]))
            assert frontend.token_ids(tokens) == stored["ids"].tolist()
            assert np.array_equal(tokens < 0, stored["types"] >= 0)
            logits = np.concatenate(list(engine.logits(tokens, images=images)))
            assert np.abs(logits - stored["logits"]).max() <= 2e-3, case["name"]
            choice = GreedyChoice(len(case["greedy"]))
            finish(engine, Job(case["name"], tokens, len(case["greedy"]), [choice], images=images))
            assert choice.tokens == case["greedy"]
