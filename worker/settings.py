"""The engine options, which are the same for every command."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

LARGEST_DEFAULT_CONTEXT = 262_144
NESTED_STEP_ROWS = 512  # a nested step runs live calls between two tiles of a sweep
LIVE_TOKENS = 10_240  # a question, and the default limit of an answer with reasoning

DEFAULT_ANSWER_TOKENS = 2048
_TOKEN_LOGPROBS_BYTES = 4 + 20 * 8  # its own, and the most alternatives
_GRAMMAR_BYTES = 2**18


def answers_room_bytes(sequences: int, context: int) -> int:
    """For each sequence, a usual schema and the log-probabilities of a default answer. More must wait."""
    return sequences * (_GRAMMAR_BYTES + min(context, DEFAULT_ANSWER_TOKENS) * _TOKEN_LOGPROBS_BYTES)


@dataclass(frozen=True)
class EngineSettings:
    """`None` leaves a choice to admission."""

    model: Path  # a local GGUF file: `hf:` names are resolved before an engine starts
    _: KW_ONLY
    vision: Path | None = None  # the image encoder. None takes the model's companion file, if it has one
    model_copies: tuple[Path, ...] = ()  # on other disks, which share the reading of experts
    backend: Literal["auto", "cpu", "hip", "cuda"] = "auto"
    gpu: int = 0
    context: int | None = None
    max_sequences: int | None = None
    live_sequences: int = 0  # of a nested step. 0 keeps no memory for live calls
    expert_cache_bytes: int | None = None
    host_expert_cache_bytes: int | None = None  # in RAM, beside a discrete GPU
    memory_bytes: int | None = None  # the most RAM to plan for
    gpu_memory_bytes: int | None = None
    threads: int | None = None
    exact: bool = False
    sweep_tokens: int | None = None
    # Memory of ours outside the engine: the worker, the command, and twice a local Redis's `maxmemory`.
    other_processes_bytes: int = 0
    uses_tokenizer: bool = True  # the engine's process also holds a tokenizer and grammars
    checkpoint_folder: Path | None = None  # None keeps no checkpoints
    checkpoint_bytes: int = 16 * 2**30
    checkpoint_seconds: float = 60.0
