"""How fast this machine last ran each model, so that `check` can turn tokens into hours."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from haloq.worker.errors import ModelError
from haloq.worker.files.folders import home_folder
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.counters import Counters

# Less work than this says more about start-up than about speed.
_LEAST_PROMPT_TOKENS, _LEAST_OUTPUT_TOKENS = 64, 8


@dataclass(frozen=True)
class Rates:
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def record_rates(model: Path, counters: Counters) -> None:
    enough = (
        counters.prefill_tokens >= _LEAST_PROMPT_TOKENS and counters.decode_tokens >= _LEAST_OUTPUT_TOKENS
    )
    if not (enough and counters.prefill_seconds and counters.decode_seconds):
        return
    rates = Rates(
        counters.prefill_tokens / counters.prefill_seconds, counters.decode_tokens / counters.decode_seconds
    )
    with suppress(OSError, ModelError):  # only an estimate depends on it
        path = home_folder() / "rates-v1" / _name(model)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(asdict(rates)))
        partial.replace(path)


def known_rates(model: Path) -> Rates | None:
    try:
        return Rates(**json.loads((home_folder() / "rates-v1" / _name(model)).read_text()))
    except (OSError, ValueError, TypeError):
        return None


@cache
def _name(model: Path) -> str:
    """Speed depends on the tensors' sizes, and not on their values or the file's place."""
    tensors = open_gguf(model, header_only=True).tensors
    sizes = sorted((name, tensor.nbytes) for name, tensor in tensors.items())
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:24] + ".json"
