"""Synthetic `llama` and `granitemoe` models."""

import math
from collections.abc import Iterator
from typing import Any

from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.deepseek_dialects import Dialect
from haloq.worker.files.layouts.keys import metadata_of
from haloq.worker.files.layouts.llama import LlamaLayout, llama_keys
from haloq.worker.tools.synthetic.family import SPREADS, Family, Sizes
from haloq.worker.tools.synthetic.vocabulary import chatml_tokenizer_keys

# fmt: off
_TINY_LLAMA = {
    "vocabulary": 512, "layers": 3, "context_length": 8192, "width": 256, "feed_forward_width": 512,
    "heads": 4, "key_value_heads": 2, "head_size": 64, "rope_base": 10_000.0, "norm_epsilon": 1e-5,
    "expert_count": 0, "experts_used": 0, "tied": False, "rope_freqs": False,
}
_SMOLLM = _TINY_LLAMA | {
    "vocabulary": 49_152, "layers": 30, "width": 576, "feed_forward_width": 1536,
    "heads": 9, "key_value_heads": 3, "rope_base": 100_000.0,
}
_TINY_GRANITE = _TINY_LLAMA | {
    "layers": 4, "feed_forward_width": 256, "expert_count": 16, "experts_used": 4, "norm_epsilon": 1e-6,
    "embedding_scale": 12.0, "residual_scale": 0.22, "attention_scale": 1 / 64, "logit_divisor": 6.0,
}
_GRANITE = _TINY_GRANITE | {
    "vocabulary": 49_155, "layers": 24, "context_length": 131_072, "width": 1024, "feed_forward_width": 512,
    "heads": 16, "key_value_heads": 8, "expert_count": 32, "experts_used": 8, "rope_base": 1_500_000.0,
}
# fmt: on
_PRESETS: dict[str, dict[str, Sizes]] = {
    "llama": {"tiny": _TINY_LLAMA, "real": _SMOLLM},
    "granitemoe": {"tiny": _TINY_GRANITE, "real": _GRANITE},
}


class SyntheticLlama(Family):
    presets = _PRESETS
    spreads = SPREADS | {"rope_freqs": (2.0, 0.25)}
    layout: LlamaLayout

    def __init__(self, sizes: Sizes, dialect: Dialect) -> None:
        self._left_out = {"output": sizes.pop("tied"), "rope_freqs": not sizes.pop("rope_freqs")}
        head_size = sizes["head_size"]
        self.layout = LlamaLayout(**{"rope_size": head_size, "attention_scale": head_size**-0.5} | sizes)

    def metadata(self) -> dict[str, Any]:
        layout = self.layout
        return metadata_of(layout.architecture, llama_keys(layout)) | chatml_tokenizer_keys(layout.vocabulary)

    def tensor_specs(self) -> Iterator[TensorSpec]:
        return (spec for spec in super().tensor_specs() if not self._left_out.get(spec.name))

    def spread(self, name: str, inputs: int) -> tuple[float, float]:
        if name != "token_embd":
            return super().spread(name, inputs)
        return (
            super().spread("output", inputs)
            if self._left_out["output"]
            else (0.0, 1 / self.layout.embedding_scale)
        )

    def gain(self, name: str) -> float:
        """Makes up for Granite's multipliers."""
        layout, gain = self.layout, super().gain(name)
        if name == "output":
            return gain * layout.logit_divisor
        if name == "attn_q":
            return gain / (layout.attention_scale * math.sqrt(layout.head_size))
        return gain / layout.residual_scale if name.startswith(("attn_output", "ffn_down")) else gain
