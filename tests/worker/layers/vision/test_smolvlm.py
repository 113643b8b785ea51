"""SmolVLM-256M on real weights: it sees what is drawn, and agrees with transformers."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.worker.errors import ModelError
from haloq.worker.files.hub import resolve_model
from haloq.worker.frontend.frontend import Frontend
from support.checkpoints import real_checkpoint, round_to_q8_0
from support.engines import engine_for, finish
from support.shared import skip_unless_ci
from support.vision import SMOLVLM, asking, noise_image, prompt_of, smolvlm

REPOSITORY = SMOLVLM.removeprefix("hf:")


def drawn(draw, size=(512, 512), background="white"):
    image = Image.new("RGB", size, background)
    draw(ImageDraw.Draw(image))
    return image


def written(text, size=(640, 160)):
    font, middle = ImageFont.load_default(100), (size[0] / 2, size[1] / 2)
    return drawn(lambda pen: pen.text(middle, text, "black", font, "mm"), size)


def facts():
    """An image, a question, and a word of the right answer."""
    triangle = [(256, 80), (70, 420), (440, 420)]
    return [
        (Image.new("RGB", (400, 300), (220, 20, 20)), "What color is this image?", "red"),
        (drawn(lambda pen: pen.ellipse((100, 100, 412, 412), "blue")), "What shape is this?", "circle"),
        (drawn(lambda pen: pen.polygon(triangle, "orange")), "What shape is this?", "triangle"),
        (
            drawn(lambda pen: pen.rectangle((120, 120, 392, 392), "green")),
            "What color is the square?",
            "green",
        ),
        (written("HARBOUR"), "What word is written?", "harbour"),
        (written("4827", (400, 300)), "What number is written?", "4827"),
    ]


@pytest.mark.parametrize("detail", ["low", pytest.param("auto", marks=pytest.mark.slow)])
def test_it_states_the_right_fact_for_six_drawings(detail):
    frontend, requests = Frontend(smolvlm()), {}
    for image, question, word in facts():
        body = asking(image, question, detail=detail, temperature=0, max_tokens=20)
        requests[word] = frontend.prepare(word, CHAT_URL, body, seed=0, submitted_at=0)
    with engine_for(smolvlm(), threads=2) as engine:
        outcomes = finish(engine, *(request.job for request in requests.values()))
    for word, request in requests.items():
        assert word in request.response(outcomes[word], "", "")["choices"][0]["message"]["content"].lower()


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"resample": 3}, "resample = 3"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 364}}, "max_image_size"),
        ("preprocessor_config.json", {"image_std": [0, 1, 1]}, "no deviation 0"),
        ("config.json", {"scale_factor": 3}, "whole number of tokens"),
        ("config.json", {"scale_factor": "4"}, "scale_factor must be an integer"),
        ("config.json", {"vision_config": None}, "usual form"),
    ],
)
def test_a_checkpoint_that_would_see_differently_is_refused(tmp_path, monkeypatch, file, change, cause):
    smolvlm()
    monkeypatch.setenv("HALOQ_CACHE", str(tmp_path / "cache"))
    for path in real_checkpoint(SMOLVLM).glob("*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(ModelError, match=cause):
        resolve_model(tmp_path, weights=False)


@pytest.fixture(scope="module")
def processor():
    if not importlib.util.find_spec("transformers"):
        skip_unless_ci("install the `oracles` extra")
    from transformers import Idefics3Processor, PreTrainedTokenizerFast
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    # This class reads the model's own tokenizer.json, with its cut at digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(REPOSITORY)
    images = Idefics3ImageProcessorPil.from_pretrained(REPOSITORY)
    return Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)


def oracle_inputs(processor, parts, detail):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [each for each in parts if not isinstance(each, str)]
    return processor(text=text, images=images, do_image_splitting=detail != "low", return_tensors="pt")


@pytest.mark.parametrize(
    ("sizes", "detail"),
    [
        ([(640, 480)], "auto"),
        ([(251, 1001), (2500, 624)], "auto"),
        ([(3000, 1), (7, 28)], "auto"),
        ([(333, 517), (90, 90)], "low"),
    ],
)
def test_prompts_and_pixels_equal_those_of_transformers(processor, sizes, detail):
    frontend = Frontend(resolve_model(SMOLVLM, weights=False))
    first, *others = (noise_image(0, *size) for size in sizes)
    parts = (
        [first, "What is 12 of this?\n", *others] if detail == "auto" else ["Compare", first, *others, "!"]
    )
    expected, (tokens, images) = (
        oracle_inputs(processor, parts, detail),
        prompt_of(frontend, *parts, detail=detail),
    )
    assert frontend.token_ids(tokens) == expected["input_ids"][0].tolist()
    pixels = ((expected["pixel_values"][0].numpy() * 0.5 + 0.5) * 255).round().transpose(0, 2, 3, 1)
    assert np.array_equal(np.concatenate([image.draw() for image in images]), pixels)


def test_text_stays_text_and_needs_no_image(processor):
    frontend = Frontend(resolve_model(SMOLVLM, weights=False))
    messages = [
        {"role": role, "content": "Some 12 words."} for role in ("system", "user", "assistant", "user")
    ]
    expected = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert frontend.prompt(parse_body(CHAT_URL, {"messages": messages}), 0).tolist() == expected
    tokens, _ = prompt_of(frontend, "<image><ima", "ge><global-img>")
    assert not {49190, 49152} & set(tokens.tolist())


@pytest.mark.parametrize("detail", ["low", pytest.param("auto", marks=pytest.mark.slow)])
def test_logits_agree_with_those_of_transformers(processor, detail):
    """The oracle rounds the checkpoint's weights itself, so the conversion is under test too."""
    import torch
    from transformers import Idefics3ForConditionalGeneration

    torch.set_num_threads(1)  # its threads spin, which is very slow on a busy machine
    parts = [written("HARBOUR"), "What word is written?"]
    oracle = Idefics3ForConditionalGeneration.from_pretrained(REPOSITORY, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in oracle.named_parameters():
            if weight.ndim == 2 and "position_embedding" not in name:
                round_to_q8_0(weight)
        expected = oracle(**oracle_inputs(processor, parts, detail)).logits[0].numpy()
    tokens, images = prompt_of(Frontend(smolvlm()), *parts, detail=detail)
    found = {}
    for exact in (True, False):
        with engine_for(smolvlm(), exact=exact, threads=2) as engine:
            found[exact] = np.concatenate(list(engine.logits(tokens, images=images)))
    largest = np.abs(found[True] - expected).max()
    relative = np.sqrt(np.mean((found[False] - expected) ** 2)) / expected.std()
    print(f"exact: largest error {largest:.1e}; fast: relative error {relative:.3f}")
    assert largest < 2e-3
    assert relative < 0.08 and found[False][-1].argmax() == expected[-1].argmax()
