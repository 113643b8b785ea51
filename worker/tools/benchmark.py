"""Measures an engine on random prompts, with no queue and no text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from haloq.worker.engine.engine import Engine
from haloq.worker.engine.job import Job
from haloq.worker.engine.sampling import Drawn, Sampling


@dataclass
class GreedyChoice:
    """Takes the likeliest token, and never stops early."""

    length: int
    tokens: list[int] = field(default_factory=list)
    sampling = Sampling(temperature=0)

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= self.length

    def offer(self) -> None:
        return None

    def accept(self, drawn: Drawn) -> None:
        self.tokens.append(drawn.token)

    def record(self) -> Any:
        return self.tokens

    def replay(self, record: Any) -> None:
        self.tokens = list(record)


def random_jobs(
    engine: Engine, prompt_tokens: int, output_tokens: int, sequences: int, seed: int = 0
) -> Iterator[Job]:
    random = np.random.default_rng(seed)
    for number in range(sequences):
        prompt = random.integers(engine.model.layout.vocabulary, size=prompt_tokens, dtype=np.int32)
        yield Job(str(number), prompt, output_tokens, [GreedyChoice(output_tokens)])


def measure(engine: Engine, prompt_tokens: int, output_tokens: int, sequences: int) -> dict[str, Any]:
    for job in random_jobs(engine, prompt_tokens, output_tokens, sequences):
        engine.submit(job)
    counters = engine.counters
    read_before = counters.expert_read_bytes + counters.engram_read_bytes
    stepped_tokens = 0
    while not engine.idle:
        tokens, steps = counters.decode_tokens, counters.decode_steps
        engine.step()
        # An answer's first token comes out of the sweep, and so does not count.
        stepped_tokens += (counters.decode_tokens - tokens) * (counters.decode_steps - steps)
    return {
        "backend": engine.info.backend,
        "prefill_tokens_per_second": counters.prefill_tokens
        / (counters.prefill_seconds or counters.decode_seconds),
        "decode_tokens_per_second": stepped_tokens / counters.decode_seconds if stepped_tokens else 0.0,
        "disk_read_bytes": counters.expert_read_bytes + counters.engram_read_bytes - read_before,
        "prefill_seconds": counters.prefill_seconds,
        "decode_seconds": counters.decode_seconds,
        "read_stall_seconds": counters.read_stall_seconds,
    }
