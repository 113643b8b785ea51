"""Writes a synthetic image encoder for a model."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.keys import metadata_of
from haloq.worker.files.layouts.vision import AnyVision, DeepseekVision, SmolVision
from haloq.worker.files.random_blocks import generator_for, random_values
from haloq.worker.files.writer import NewTensor, write_gguf

# What a tiny encoder changes. Its limits are so low that small images reach them.
_TINY = {"layers": 2, "width": 64, "heads": 2, "feed_forward_width": 96}
_TINY_DEEPSEEK = _TINY | {"most_tokens": 48, "least_pixels": 10_000}
_TINY_SMOL = _TINY | {"patch_pixels": 8, "merge": 2, "frame_pixels": 48, "image_pixels": 96}


def vision_for(text: Layout, real: bool = False, **changes: Any) -> AnyVision:
    """V4.1's encoder for DeepSeek and SmolVLM's for Llama, tiny or at their real sizes."""
    common: dict[str, Any] = {"norm_epsilon": 1e-6, "text_width": text.width}
    if text.architecture == SmolVision.text_architecture:
        smol = SmolVision(
            **common,
            layers=12,
            width=768,
            heads=12,
            feed_forward_width=3072,
            patch_pixels=16,
            merge=4,
            frame_pixels=512,
            image_pixels=2048,
            pixel_means=(0.5, 0.5, 0.5),
            pixel_deviations=(0.5, 0.5, 0.5),
        )
        return replace(smol, **(changes if real else _TINY_SMOL | changes))
    deepseek = DeepseekVision(
        **common,
        layers=32,
        width=1024,
        heads=16,
        feed_forward_width=2816,
        patch_pixels=14,
        merge=3,
        rope_base=10_000.0,
        most_tokens=1024,
        least_pixels=544**2,
        image_token=text.vocabulary - 8,  # where the synthetic vocabulary has it
        text_layers=text.layers,
        text_experts=text.expert_count,
    )
    return replace(deepseek, **(changes if real else _TINY_DEEPSEEK | changes))


def write_synthetic_vision(path: Path, layout: AnyVision, seed: int = 0, header_only: bool = False) -> Path:
    """All in BF16, as DeepSeek's file is."""
    tensors = []
    for name, shape in layout.shapes().items():
        if len(shape) > 1:
            mean, deviation = 0.0, 1 / math.sqrt(math.prod(shape[:-1]))
        else:
            mean, deviation = (1.0 if name.endswith(".weight") else 0.0), 0.2
        random = generator_for(seed, name)
        tensors.append(
            NewTensor(name, "BF16", shape, random_values(random, "BF16", math.prod(shape), deviation, mean))
        )
    write_gguf(path, metadata_of(layout.architecture, layout.keys()), tensors, header_only)
    return path
