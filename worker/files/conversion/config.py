"""Reads a checkpoint's config.json as a layout."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.errors import ModelError
from haloq.worker.files.conversion.checkpoint import read_json
from haloq.worker.files.layouts import LlamaLayout
from haloq.worker.files.layouts.keys import LARGEST_SIZE, MOST_LAYERS

_WITH_VISION = "Idefics3ForConditionalGeneration"
_ARCHITECTURES = {"LlamaForCausalLM": "llama", "GraniteMoeForCausalLM": "granitemoe", _WITH_VISION: "llama"}
_MOST_TOKENS = 2**20
# The settings of which haloq implements one value.
_FIXED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


class Config:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "config.json"
        self.settings = read_json(self._path)
        self._class_name = (self.settings.get("architectures") or ["unnamed"])[0]
        self.tied = bool(self.settings.get("tie_word_embeddings"))
        self.has_vision = self._class_name == _WITH_VISION
        if self.has_vision:
            self.settings = self.settings["text_config"]
            if (text_type := self.settings.get("model_type", "llama")) != "llama":
                raise self._error(f"haloq does not implement the text model {text_type!r}")
        self._rope = self.settings.get("rope_parameters") or self.settings.get("rope_scaling") or {}
        self._rope_type = self._rope.get("rope_type", self._rope.get("type", "default"))
        self.layout = self._read_layout()

    def rope_freqs(self) -> NDArray[np.float32] | None:
        """Llama 3 divides the slow frequencies by a factor, and blends those between slow and fast."""
        if self._rope_type != "llama3":
            return None
        size = self.layout.rope_size
        turns = self._number("original_max_position_embeddings") / (
            2 * math.pi * self.layout.rope_base ** (np.arange(0, size, 2) / size)
        )
        low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
        fast_share = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        return np.array(1 / ((1 - fast_share) / self._number("factor") + fast_share), np.float32)

    def _read_layout(self) -> LlamaLayout:
        class_name = self._class_name
        if class_name not in _ARCHITECTURES:
            raise self._error(
                f"haloq converts {', '.join(_ARCHITECTURES)}, not {class_name}. Name a GGUF file instead"
            )
        for name, value in _FIXED.items():
            if (found := self._rope.get(name, self.settings.get(name))) not in (None, value):
                raise self._error(f"haloq does not implement {name} = {found!r}")
        if self._rope_type not in ("default", "linear", "llama3"):
            raise self._error(f"haloq does not implement the rope type {self._rope_type!r}")

        width, heads = self._size("hidden_size"), self._size("num_attention_heads")
        head_size = self._size("head_dim", width // heads)
        family: dict[str, Any] = {"expert_count": 0, "experts_used": 0, "attention_scale": head_size**-0.5}
        if _ARCHITECTURES[class_name] == "granitemoe":
            family = {
                "expert_count": self._size("num_local_experts"),
                "experts_used": self._size("num_experts_per_tok"),
                "attention_scale": self._number("attention_multiplier", 1),
                "embedding_scale": self._number("embedding_multiplier", 1),
                "residual_scale": self._number("residual_multiplier", 1),
                "logit_divisor": self._number("logits_scaling", 1),
            }
        layout = LlamaLayout(
            architecture=_ARCHITECTURES[class_name],
            vocabulary=self._size("vocab_size", most=_MOST_TOKENS),
            layers=self._size("num_hidden_layers", most=MOST_LAYERS),
            context_length=self._size("max_position_embeddings"),
            width=width,
            heads=heads,
            key_value_heads=self._size("num_key_value_heads", heads),
            head_size=head_size,
            rope_size=head_size,
            rope_base=self._number("rope_theta", 10_000),
            rope_linear_scale=self._number("factor") if self._rope_type == "linear" else 1.0,
            feed_forward_width=self._size("intermediate_size"),
            norm_epsilon=self._number("rms_norm_eps", 1e-6),
            **family,
        )
        for fault in layout.faults():
            raise self._error(fault)
        return layout

    def _size(self, name: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        size = self.settings.get(name) or default
        if type(size) is not int or not 0 < size <= most:
            raise self._error(f"{name} must be an integer from 1 to {most:,}, not {size!r}")
        return size

    def _number(self, name: str, default: float | None = None) -> float:
        number = self._rope.get(name, self.settings.get(name, default))
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            raise self._error(f"{name} must be a number above 0, not {number!r}")
        return float(number)

    def _error(self, reason: str) -> ModelError:
        return ModelError(f"{self._path}: {reason}.")
