"""Reads the keys under a model's own prefix, with the bounds that every size must keep."""

import reprlib
from collections.abc import Mapping
from typing import Any

from haloq.worker.files.gguf import GgufFile

MOST_LAYERS = 1024
LARGEST_SIZE = 2**31 - 1

# Keys with which llama.cpp changes the arithmetic of any model, and the values at which they do nothing.
_NEUTRAL_VALUES: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "hidden_activation": "silu",
    "pooling_type": 0,
    "rope.scaling.alpha": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
}


def metadata_of(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """What a file must hold for `Keys` to read `keys` from it."""
    prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, **prefixed}


class Keys:
    def __init__(self, gguf: GgufFile) -> None:
        self.gguf = gguf

    def __contains__(self, key: str) -> bool:
        return self.whole(key) in self.gguf.metadata

    def whole(self, key: str) -> str:
        return f"{self.gguf.architecture}.{key}"

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self.gguf.metadata.get(self.whole(key))
        if isinstance(value, list) and value and type(value[0]) is int and len(set(value)) == 1:
            size = value[0]  # given for each layer
        else:
            size = self.gguf.integer(self.whole(key), default)
        if not least <= size <= most:
            raise self.gguf.error(f"the key {self.whole(key)} is {size}, outside {least} to {most:,}")
        return size

    def positive(self, key: str, default: float | None = None) -> float:
        number = self.gguf.number(self.whole(key), default)
        if number <= 0:
            raise self.gguf.error(f"the key {self.whole(key)} must be above 0, but is {number}")
        return number

    def integers(self, key: str) -> tuple[int, ...]:
        integers = tuple(self.gguf.integers(self.whole(key)))
        if min(integers, default=0) < 0:
            raise self.gguf.error(f"the key {self.whole(key)} holds the negative number {min(integers)}")
        return integers

    def of_each_layer(self, key: str, layers: int, default: float | None = None) -> list[float]:
        """From one number or flag, or from a list that may go on past these layers."""
        value = self.gguf.metadata.get(self.whole(key), default)
        if value is None:
            raise self.gguf.error(f"the key {self.whole(key)} is missing")
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) < layers or any(isinstance(each, str | list) or not each >= 0 for each in values):
            raise self.gguf.error(
                f"the key {self.whole(key)} must give a number from 0 up for each of {layers} layers, "
                f"but is {reprlib.repr(value)}"
            )
        return values

    def vocabulary(self) -> int:
        tokens = self.gguf.texts("tokenizer.ggml.tokens", [])
        vocabulary = self.size("vocab_size", len(tokens) or None)
        if len(tokens) > vocabulary:
            raise self.gguf.error(
                f"the tokenizer has {len(tokens)} tokens, but {self.whole('vocab_size')} is {vocabulary}"
            )
        return vocabulary

    def require(self, key: str, *implemented: Any) -> None:
        """The key may be absent."""
        value = self.gguf.metadata.get(self.whole(key), implemented[0])
        if value not in implemented:
            raise self.gguf.error(
                f"the key {self.whole(key)} is {reprlib.repr(value)}, "
                f"but haloq implements only {' or '.join(map(repr, implemented))}"
            )

    def require_plain_arithmetic(self, fixed: Mapping[str, Any]) -> None:
        for key, value in {**_NEUTRAL_VALUES, **fixed}.items():
            self.require(key, value)
        self.require("expert_group_count", 0, 1)
        for key in self.gguf.metadata:
            if ".hadamard." in key:
                raise self.gguf.error(f"haloq does not implement rotated weights (the key {key})")
