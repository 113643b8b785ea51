"""DeepSeek V4.1's image encoder, as ds4's converter writes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloq.worker.files.layouts.base import Layout
from haloq.worker.files.layouts.keys import Keys
from haloq.worker.files.layouts.vision.base import Shapes, VisionLayout, linear, read_sizes

_VARIANT = "v4.1-flash"
_SIZES = {
    "layers": "block_count",
    "width": "embedding_length",
    "heads": "attention.head_count",
    "feed_forward_width": "feed_forward_length",
    "patch_pixels": "patch_size",
    "merge": "downsample_ratio",
    "text_width": "projection_length",
    "most_tokens": "image.max_tokens",
    "text_layers": "language.block_count",
    "text_experts": "language.expert_count",
}
_NUMBERS = {"norm_epsilon": "attention.layer_norm_rms_epsilon", "rope_base": "rope.freq_base"}


@dataclass(frozen=True, kw_only=True)
class DeepseekVision(VisionLayout):
    architecture = "deepseek4-vision"
    text_architecture = "deepseek41"
    patch_weight = "vision.patch_embed.proj.weight"
    float_matrices = ("aligner.w1.weight",)  # its columns are reordered at load

    rope_base: float
    most_tokens: int
    least_pixels: int
    image_token: int
    text_layers: int
    text_experts: int

    @property
    def frame_tokens(self) -> int:
        return self.most_tokens

    def shapes(self) -> Shapes:
        width, hidden, text = self.width, self.feed_forward_width, self.text_width
        shapes = linear("vision.patch_embed.proj", self.patch_values, width)
        for block in (f"vision.blocks.{layer}" for layer in range(self.layers)):
            shapes |= {f"{block}.norm1.weight": (width,), f"{block}.norm2.weight": (width,)}
            shapes |= linear(f"{block}.attn.wqkv", width, 3 * width)
            shapes |= linear(f"{block}.attn.wo", width, width)
            shapes[f"{block}.mlp.w1.weight"] = (width, 2 * hidden)
            shapes[f"{block}.mlp.w2.weight"] = (hidden, width)
        shapes["vision.norm.weight"] = (width,)
        shapes |= linear("aligner.w1", self.merge**2 * width, text) | linear("aligner.w2", text, text)
        return shapes | {f"image_{name}": (text,) for name in ("start", "newline", "end")}

    def keys(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in (_SIZES | _NUMBERS).items()} | {
            "checkpoint_variant": _VARIANT,
            "image.min_pixels": self.least_pixels,
            "image.max_width_height_ratio": 0,
            "image.token_id": self.image_token,
        }

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.most_tokens < 4:
            yield f"no image fits into {self.most_tokens} tokens"

    def misfits(self, text: Layout) -> Iterator[str]:
        yield from super().misfits(text)
        if (text.layers, text.expert_count) != (self.text_layers, self.text_experts):
            yield (
                f"it is for {self.text_layers} layers of {self.text_experts} experts, "
                f"not {text.layers} of {text.expert_count}"
            )
        if self.image_token >= text.vocabulary:
            yield f"its image token {self.image_token} is outside the model's vocabulary"
        for name in (f"blk.{layer}.exp_probs_b_vl.bias" for layer in range(text.layers)):
            if name not in text.tensors:
                yield f"the model lacks the tensor {name}, with which it routes images"


def read_deepseek_vision(keys: Keys) -> DeepseekVision:
    if (variant := keys.gguf.text(keys.whole("checkpoint_variant"))) != _VARIANT:
        raise keys.gguf.error(f"it is the encoder {variant!r}, and haloq runs only {_VARIANT!r}")
    keys.require("image.max_width_height_ratio", 0)
    numbers: dict[str, Any] = {name: keys.positive(key) for name, key in _NUMBERS.items()}
    return DeepseekVision(
        **read_sizes(keys, _SIZES),
        **numbers,
        least_pixels=keys.size("image.min_pixels", least=0),
        image_token=keys.size("image.token_id", least=0),
    )
