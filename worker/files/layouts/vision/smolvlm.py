"""SmolVLM's image encoder, as llama.cpp's converter writes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloq.worker.files.layouts.keys import Keys
from haloq.worker.files.layouts.vision.base import CHANNELS, Shapes, VisionLayout, linear, read_sizes

_MOST_PIXELS_A_SIDE = 4096
_SIZES = {
    "layers": "vision.block_count",
    "width": "vision.embedding_length",
    "heads": "vision.attention.head_count",
    "feed_forward_width": "vision.feed_forward_length",
    "patch_pixels": "vision.patch_size",
    "merge": "vision.projector.scale_factor",
    "text_width": "vision.projection_dim",
    "frame_pixels": "vision.image_size",
    "image_pixels": "vision.preproc_image_size",
}


@dataclass(frozen=True, kw_only=True)
class SmolVision(VisionLayout):
    architecture = "clip"
    text_architecture = "llama"
    patch_weight = "v.patch_embd.weight"

    frame_pixels: int  # along a side
    image_pixels: int  # along the longer side, before the image is cut into frames
    pixel_means: tuple[float, ...]
    pixel_deviations: tuple[float, ...]

    @property
    def frame_tokens(self) -> int:
        return (self.frame_pixels // self.patch_pixels // self.merge) ** 2

    @property
    def image_frames(self) -> int:
        return (-(-self.image_pixels // self.frame_pixels)) ** 2 + 1

    def shapes(self) -> Shapes:
        width, hidden = self.width, self.feed_forward_width
        shapes: Shapes = {
            self.patch_weight: (self.patch_pixels, self.patch_pixels, CHANNELS, width),
            "v.patch_embd.bias": (width,),
            "v.position_embd.weight": (width, self.frame_patches),
        }
        for block in (f"v.blk.{layer}" for layer in range(self.layers)):
            shapes |= _layer_norm(f"{block}.ln1", width) | _layer_norm(f"{block}.ln2", width)
            for name in ("q", "k", "v", "out"):
                shapes |= linear(f"{block}.attn_{name}", width, width)
            shapes |= linear(f"{block}.ffn_up", width, hidden) | linear(f"{block}.ffn_down", hidden, width)
        shapes |= _layer_norm("v.post_ln", width)
        return shapes | {"mm.model.fc.weight": (self.merge**2 * width, self.text_width)}

    def keys(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _SIZES.items()} | {
            "has_vision_encoder": True,
            "projector_type": "idefics3",
            "use_gelu": True,
            "vision.attention.layer_norm_epsilon": self.norm_epsilon,
            "vision.image_mean": list(self.pixel_means),
            "vision.image_std": list(self.pixel_deviations),
        }

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.frame_pixels % (self.patch_pixels * self.merge):
            yield f"a frame of {self.frame_pixels} pixels is not a whole number of tokens wide"
        if max(self.frame_pixels, self.image_pixels) > _MOST_PIXELS_A_SIDE:
            yield f"it scales images to more than the limit of {_MOST_PIXELS_A_SIDE} pixels a side"
        if {len(self.pixel_means), len(self.pixel_deviations)} != {CHANNELS} or 0 in self.pixel_deviations:
            yield "the image's mean and deviation must be three numbers each, and no deviation 0"


def read_smol_vision(keys: Keys) -> SmolVision:
    if (projector := keys.gguf.text(keys.whole("projector_type"), "")) != "idefics3":
        raise keys.gguf.error(f"its projector is {projector!r}, and haloq runs only SmolVLM's 'idefics3'")
    keys.require("use_gelu", True)
    return SmolVision(
        **read_sizes(keys, _SIZES),
        norm_epsilon=keys.positive("vision.attention.layer_norm_epsilon"),
        pixel_means=tuple(keys.gguf.numbers(keys.whole("vision.image_mean"))),
        pixel_deviations=tuple(keys.gguf.numbers(keys.whole("vision.image_std"))),
    )


def _layer_norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}
