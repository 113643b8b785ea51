"""The image encoder of an Idefics3 checkpoint, such as SmolVLM: its sizes, and its tensors' names."""

from pathlib import Path
from typing import Any

from haloq.worker.errors import ModelError
from haloq.worker.files.conversion.checkpoint import read_json
from haloq.worker.files.layouts.keys import MOST_LAYERS
from haloq.worker.files.layouts.vision import SmolVision

_MOST_SIZE = 2**16
_LANCZOS = 1
# The settings of which haloq implements one value.
_FIXED = {
    "hidden_act": "gelu_pytorch_tanh",
    "num_channels": 3,
    "do_image_splitting": True,
    "do_normalize": True,
    "do_rescale": True,
    "do_resize": True,
    "resample": _LANCZOS,
    "rescale_factor": 1 / 255,
}
_STORED_NAMES = {
    "patch_embd": "vision_model.embeddings.patch_embedding",
    "position_embd": "vision_model.embeddings.position_embedding",
    "post_ln": "vision_model.post_layernorm",
    "fc": "connector.modality_projection.proj",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def vision_layout(folder: Path, text_width: int) -> SmolVision:
    """What the files leave out has the default that transformers gives it."""
    config, preprocessor = read_json(folder / "config.json"), read_json(folder / "preprocessor_config.json")
    settings = config["vision_config"] | preprocessor

    def error(reason: str) -> ModelError:
        return ModelError(f"The image encoder of the checkpoint {folder} cannot be converted: {reason}.")

    def size(holder: dict[str, Any], name: str, default: int, most: int = _MOST_SIZE) -> int:
        if type(value := holder.get(name, default)) is not int or not 0 < value <= most:
            raise error(f"{name} must be an integer from 1 to {most:,}, not {value!r}")
        return value

    for name, value in _FIXED.items():
        if settings.get(name, value) != value:
            raise error(f"haloq does not implement {name} = {settings[name]!r}")
    layout = SmolVision(
        layers=size(settings, "num_hidden_layers", 12, MOST_LAYERS),
        width=size(settings, "hidden_size", 1152),
        heads=size(settings, "num_attention_heads", 16),
        feed_forward_width=size(settings, "intermediate_size", 3072),
        norm_epsilon=float(settings.get("layer_norm_eps", 1e-6)),
        patch_pixels=size(settings, "patch_size", 32),
        merge=size(config, "scale_factor", 2),
        text_width=text_width,
        frame_pixels=size(settings, "image_size", 224),
        image_pixels=size(preprocessor.get("size", {}), "longest_edge", 4 * 364),
        pixel_means=tuple(map(float, preprocessor.get("image_mean", [0.5] * 3))),
        pixel_deviations=tuple(map(float, preprocessor.get("image_std", [0.5] * 3))),
    )
    if size(preprocessor.get("max_image_size", {}), "longest_edge", 364) != layout.frame_pixels:
        raise error("the preprocessor's max_image_size is not the encoder's image_size")
    for fault in layout.faults():
        raise error(fault)
    return layout


def stored_vision_name(name: str) -> str:
    """The checkpoint's name for a tensor of the GGUF file."""
    *path, part, kind = name.split(".")
    block = f"vision_model.encoder.layers.{path[-1]}." if "blk" in path else ""
    return f"model.{block}{_STORED_NAMES[part]}.{kind}"
