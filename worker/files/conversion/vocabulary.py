"""Turns a checkpoint's byte-level BPE tokenizer into GGUF keys."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from haloq.worker.errors import ModelError
from haloq.worker.files.conversion.checkpoint import read_json
from haloq.worker.files.conversion.config import Config
from haloq.worker.files.vocabulary import (
    CONTROL,
    DIGIT_CUT,
    GPT2_CUT,
    NORMAL,
    PRE_TOKENIZERS,
    UNUSED,
    USER_DEFINED,
)

_LOOKS_LIKE_A_MARKER = re.compile(r"<[|｜].*[|｜]>")
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_keys(folder: Path, config: Config) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    tokenizer, settings = read_json(path), read_json(folder / "tokenizer_config.json", optional=True)
    splitter = _splitter_name(tokenizer, config.layout.architecture)
    if not splitter:
        raise ModelError(
            f"{path}: haloq converts byte-level BPE tokenizers that split text in a way that it knows, "
            "such as GPT-2's, SmolLM's or Llama 3's, and this is none of them."
        )
    vocabulary = config.layout.vocabulary
    added = tokenizer.get("added_tokens", [])
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    if not 0 <= min(ids.values()) <= max(ids.values()) < vocabulary:
        raise ModelError(f"{path} has token ids outside the model's vocab_size of {vocabulary}.")
    tokens, types = [f"[PAD{index}]" for index in range(vocabulary)], np.full(vocabulary, UNUSED, np.int32)
    for text, index in ids.items():
        tokens[index], types[index] = text, NORMAL
    for token in added:
        control = token["special"] or _LOOKS_LIKE_A_MARKER.fullmatch(token["content"])
        types[token["id"]] = CONTROL if control else USER_DEFINED

    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitter,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [
            merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]
        ],
        "tokenizer.ggml.add_bos_token": _adds_bos(tokenizer),
    }
    for role, key in _SPECIAL_KEYS.items():
        named = settings.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if isinstance(index := ids.get(text, config.settings.get(f"{role}_token_id")), int) and index >= 0:
            keys[f"tokenizer.ggml.{key}_token_id"] = index
    if template := _chat_template(folder, settings):
        keys["tokenizer.chat_template"] = template
    return keys


def _splitter_name(tokenizer: dict[str, Any], architecture: str) -> str | None:
    """llama.cpp's name for the pre-tokenizer. A wrong guess would change token ids in silence."""
    if tokenizer["model"].get("type", "BPE") != "BPE" or tokenizer.get("normalizer"):
        return None
    splitter = tokenizer.get("pre_tokenizer") or {}
    *before, last = splitter.get("pretokenizers", [splitter])
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space"):
        return None
    cuts = [*map(_cut, before), GPT2_CUT] if last.get("use_regex", True) else map(_cut, before)
    # A name's default for BOS does not count, since the file states its own.
    found = tuple(cuts), bool(tokenizer["model"].get("ignore_merges"))
    name = next(
        (name for name, known in PRE_TOKENIZERS.items() if (known.cuts, known.whole_pieces) == found), None
    )
    return "refact" if (name, architecture) == ("gpt-2", "granitemoe") else name


def _cut(step: dict[str, Any]) -> str:
    """The pattern of a step of a pre-tokenizer, or nothing if the step does more than cut."""
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return DIGIT_CUT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        # To keep only the matches is the same, where a pattern leaves nothing between them.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern if (pattern,) in (known.cuts for known in PRE_TOKENIZERS.values()) else ""
    return ""


def _adds_bos(tokenizer: dict[str, Any]) -> bool:
    processor = tokenizer.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    return any(
        step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0] for step in steps if step
    )


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ModelError(f"{file} is not UTF-8. Save it in that encoding.") from None
    template = (read_json(folder / "chat_template.json", optional=True) or settings).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None
