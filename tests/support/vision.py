"""Models with vision, images to show them, and checks that any back end must pass."""

import base64
import io
from functools import cache

import numpy as np
import pillow_heif
from PIL import Image

from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.hub import resolve_model
from haloq.worker.files.layouts.vision import read_vision
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.models.families import read_layout
from haloq.worker.tools.synthetic.vision import vision_for, write_synthetic_vision
from support.engines import engine_for
from support.gguf_edits import edited
from support.models import real_header, scratch_folder, tiny_model
from support.reference_encoders import reference_span

FAMILIES = ("deepseek41", "llama")
SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
SMOL_MARKERS = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)


def smolvlm():
    """SmolVLM-256M in Q8_0, downloaded and converted once. Its encoder is found beside it."""
    return resolve_model(SMOLVLM)


@cache
def tiny_vision(architecture, seed=0, **changes):
    """The paths of a tiny model and of its encoder. `changes` are sizes of the encoder."""
    model = _llama_with_image_markers() if architecture == "llama" else tiny_model(architecture)
    layout = vision_for(read_layout(open_gguf(model)), **changes)
    name = "-".join(map(str, ["vision", architecture, seed, *changes.items()]))
    return model, write_synthetic_vision(scratch_folder() / f"{name}.gguf", layout, seed)


@cache
def real_vision_headers():
    """The headers of V4.1 and its encoder at their real sizes."""
    model = real_header("deepseek41")
    layout = vision_for(read_layout(open_gguf(model, header_only=True)), real=True)
    return model, write_synthetic_vision(scratch_folder() / "real-vision.gguf", layout, header_only=True)


@cache
def _llama_with_image_markers():
    model = tiny_model("llama")
    gguf, count = open_gguf(model), len(SMOL_MARKERS)
    keys = {
        "tokenizer.ggml.tokens": [*gguf.texts("tokenizer.ggml.tokens")[:-count], *SMOL_MARKERS],
        "tokenizer.ggml.token_type": gguf.integers("tokenizer.ggml.token_type")[:-count] + [3] * count,
        "tokenizer.ggml.merges": gguf.texts("tokenizer.ggml.merges")[:-count],
    }
    return edited(model, scratch_folder() / "llama-with-image-markers.gguf", keys)


def noise_image(seed, width=120, height=90):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_bytes(image, format="PNG", **options):
    pillow_heif.register_heif_opener()  # it also registers the writer
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    """Of a file's bytes, or of a Pillow image as PNG."""
    data = image if isinstance(image, bytes) else file_bytes(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*parts, detail="auto", **fields):
    """A chat body. A string is text, and anything else an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), "detail": detail}}
        for part in parts
    ]
    return {"messages": [{"role": "user", "content": content}], **fields}


def prompt_of(frontend, *parts, **fields):
    """The ids and the images."""
    return frontend.prompt_and_images(parse_body(CHAT_URL, asking(*parts, **fields)), 0)


def spans_of(engine, frames):
    """What the engine's encoder makes of frames that it takes together."""
    encoder = engine.model.images.encoder
    return [encoder.backend.download(span) for span in encoder.encode(list(frames), lambda: None)]


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def check_encoder(architecture, **settings):
    """A tiny encoder agrees with the plain formulas, and gives the same bits alone as in company."""
    model, vision = tiny_vision(architecture)
    images = [noise_image(0, 131, 97), noise_image(1, 14, 300), noise_image(2, 200, 170)]
    _, placed = prompt_of(Frontend(model, vision=vision), *images)
    frames = [frame for image in placed for frame in image.draw()]
    with engine_for(model, vision=vision, **settings) as engine:
        together, alone = spans_of(engine, frames), spans_of(engine, frames[-1:])
    assert np.array_equal(together[-1], alone[0])
    layout = read_vision(open_gguf(vision))
    for frame, span in zip(frames, together, strict=True):
        expected = reference_span(layout, frame)
        if settings.get("exact"):
            assert np.abs(span - expected).max() <= 5e-5
        assert relative_error(span, expected) <= 0.03
