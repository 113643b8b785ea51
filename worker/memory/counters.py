"""What an engine tells about itself. Plain values, so that they cross a pipe."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EngineInfo:
    fingerprint: str
    backend: str
    backend_reason: str
    context: int
    max_sequences: int
    sweep_tokens: int  # the prompt tokens that one sweep can carry


@dataclass
class Counters:
    """Totals since the engine started. They move within a sweep too."""

    prefill_tokens: int = 0  # computed; with `cached_tokens` they add up to the prompts
    cached_tokens: int = 0
    decode_tokens: int = 0  # sampled
    images: int = 0  # encoded; one that a shared prefix covers is not
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    sweeps: int = 0
    decode_steps: int = 0
    progress: int = 0  # moves with every row tile, so it tells a long sweep from a stall
    admission_waits: int = 0
    expert_hits: int = 0
    expert_host_hits: int = 0  # those of the hits that came from RAM to a discrete GPU
    expert_transfer_bytes: int = 0
    expert_misses: int = 0
    expert_read_bytes: int = 0
    read_stall_seconds: float = 0.0
    engram_reads: int = 0
    engram_read_bytes: int = 0

    # Levels, not totals.
    waiting_jobs: int = 0
    running_sequences: int = 0
    expert_slots: int = 0
    host_expert_slots: int = 0
    loaded_share: float = 0.0  # of the weights that are read at the start
    ledger_bytes: dict[str, int] = field(default_factory=dict)


class StepMeter:
    """Counts a step as it goes. A sweep can take minutes, and rates would otherwise be zeros and spikes."""

    def __init__(self, counters: Counters, is_sweep: bool) -> None:
        self._counters, self._is_sweep = counters, is_sweep
        self._counted_at = time.perf_counter()
        self._counted_tokens = 0

    def reach(self, prompt_tokens: int) -> None:
        """So many of the step's prompt tokens are done by now. A cancel takes none back."""
        now = time.perf_counter()
        if self._is_sweep:
            self._counters.prefill_seconds += now - self._counted_at
        else:
            self._counters.decode_seconds += now - self._counted_at
        self._counters.prefill_tokens += max(prompt_tokens - self._counted_tokens, 0)
        self._counted_at, self._counted_tokens = now, max(prompt_tokens, self._counted_tokens)

    def skip(self) -> None:
        """The time since the last count went to other steps."""
        self._counted_at = time.perf_counter()

    def finish(self, prompt_tokens: int) -> None:
        self.reach(prompt_tokens)
        self._counters.sweeps += self._is_sweep
        self._counters.decode_steps += not self._is_sweep
