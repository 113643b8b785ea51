"""A byte-level BPE tokenizer of any size."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloq.worker.errors import ModelError
from haloq.worker.files.vocabulary import BYTE_SPELLINGS, CONTROL, NORMAL

_LETTERS = "etaoinshrdlucmfw"
_CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def chatml_tokenizer_keys(vocabulary: int) -> dict[str, Any]:
    keys = tokenizer_keys(vocabulary, "smollm", ["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    return keys | {"tokenizer.chat_template": _CHATML_TEMPLATE}


def tokenizer_keys(
    vocabulary: int, pre: str, control: Sequence[str], markers: Sequence[str] = (), adds_bos: bool = False
) -> dict[str, Any]:
    """`control` begins with the first token and the end token. `markers` come last, typed as ordinary."""
    least = len(control) + len(BYTE_SPELLINGS) + 1 + len(markers)
    if vocabulary < least:
        raise ModelError(f"This synthetic model needs at least {least} tokens, not {vocabulary}.")
    merges = _merges(vocabulary - least + 1)
    types = np.repeat([CONTROL, NORMAL], [len(control), vocabulary - len(control)])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*control, *BYTE_SPELLINGS.values(), *map("".join, merges), *markers],
        "tokenizer.ggml.token_type": types.astype(np.int32),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.ggml.add_eos_token": False,
    }


def _merges(count: int) -> list[tuple[str, str]]:
    """Each merge adds a common letter to a shorter token, so no token is made twice."""
    merges: list[tuple[str, str]] = []
    stems = deque("Ġ" + _LETTERS)
    while len(merges) < count:
        stem = stems.popleft()
        merges += [(stem, letter) for letter in _LETTERS]
        stems += [stem + letter for letter in _LETTERS]
    return merges[:count]
