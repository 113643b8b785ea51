"""Work in progress and long prefixes, on disk. All of it is a cache: losing a file costs only time.

A full page never changes, so it is one file, named by the tokens up to its end and written once for all who
share it. A `.state` or `.prefix` file has the rest of a state. An `.answers` file has a job's samples.
"""

import json
import math
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from haloq.native import Backend
from haloq.worker.engine.checkpoint_files import CheckpointFiles
from haloq.worker.engine.job import Job
from haloq.worker.engine.sequence import Sequence, Tokens
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.pages import PageMemory, State

# The length, the horizon, and a digest of the tokens. The fixed pages and the last, partial page follow.
_STATE_HEADER = struct.Struct("<QQ32s")
# Saved prefixes are a guess at the future, so they may wear the disk only this fast.
_PREFIX_BYTES_PER_SECOND = 2 * 2**20
# Fixed pages are written anew at each save, and a delta net's take 150 MiB for one sequence.
_FIXED_BYTES_PER_SECOND = 4 * 2**20
_BURST_BYTES = 2**30
# A stopping worker must hand its work back promptly.
_FINAL_SECONDS = 4.0


@dataclass(frozen=True)
class Saved:
    name: str
    length: int
    horizon: int


class _Allowance:
    """Limits how fast something may wear the disk."""

    def __init__(self, bytes_per_second: int) -> None:
        self._bytes_per_second, self._paid_until = bytes_per_second, 0.0

    @property
    def spent(self) -> bool:
        return self._paid_until > time.monotonic() + _BURST_BYTES / self._bytes_per_second

    def spend(self, nbytes: int) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + nbytes / self._bytes_per_second


class Checkpoints:
    def __init__(
        self,
        files: CheckpointFiles,
        backend: Backend,
        memory: PageMemory,
        shape: StateShape,
        interval_seconds: float,
    ) -> None:
        self._files = files
        self._backend = backend
        self._memory = memory
        self._shape = shape
        self._interval_seconds = interval_seconds
        self._prefixes = {name for name in files.names(".prefix") if name.partition("-")[0].isdecimal()}
        self._saved_at: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._refused: set[str] = set()  # bad files, in case they cannot be removed
        self._written_bytes = 0
        self._saved_lengths: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._for_prefixes, self._for_fixed_pages = (
            _Allowance(_PREFIX_BYTES_PER_SECOND),
            _Allowance(_FIXED_BYTES_PER_SECOND),
        )

    def resume_answers(self, job: Job) -> None:
        if job.identity and (content := self._files.read(self._name(job, ".answers"))):
            *records, prompt_logprobs = json.loads(bytes(content))
            job.prompt_logprobs.replay(prompt_logprobs)
            for choice, record in zip(job.choices, records, strict=True):
                choice.replay(record)

    def find(self, sequence: Sequence) -> Saved | None:
        """The longest state on disk from which the sequence can go on."""
        self._saved_at.setdefault(sequence, time.monotonic())
        found = [*self._own_state(sequence), *self._saved_prefixes(sequence.tokens[: sequence.first_logit])]
        return max(found, key=lambda saved: saved.length, default=None)

    def load(self, saved: Saved, tokens: Tokens, state: State) -> bool:
        """Fills the pages of `state`. After a failure `find` no longer offers `saved`."""
        full = saved.length // self._shape.page_tokens
        names = self._page_names(tokens[: saved.length])
        if self._load_pages(saved.name, _STATE_HEADER.size, state.fixed + state.pages[full:]) and all(
            self._load_pages(name, 0, [page]) for name, page in zip(names, state.pages, strict=False)
        ):
            return True
        self._files.remove(saved.name)
        self._prefixes.discard(saved.name)
        self._refused.add(saved.name)
        return False

    def save(self, sequences: list[Sequence], only_due: bool) -> None:
        now = time.monotonic()
        latest, deadline = (
            (now - self._interval_seconds, math.inf) if only_due else (now, now + _FINAL_SECONDS)
        )
        due = [each for each in sequences if each.job.identity and self._saved_at.get(each, now) <= latest]
        for job in {each.job for each in due if each.choice.tokens or each.job.prompt_logprobs}:
            # One at a time, as each is several times larger until it is bytes.
            answers = [json.dumps(choice.record()).encode() + b"," for choice in job.choices]
            of_prompt = json.dumps(job.prompt_logprobs.record()).encode()
            self._files.write(self._name(job, ".answers"), [b"[", *answers, of_prompt, b"]"])
        for sequence in sorted(due, key=lambda each: self._saved_lengths.get(each, 0) - each.position):
            if time.monotonic() > deadline:
                break
            if (
                sequence.state
                and sequence.position > sequence.base
                and not (only_due and self._for_fixed_pages.spent)
            ):
                self._for_fixed_pages.spend(self._shape.fixed_pages * self._shape.page_bytes)
                self._saved_lengths[sequence] = sequence.position
                tokens = sequence.tokens[: sequence.position]
                self._write_state(
                    self._state_name(sequence), tokens, sequence.state, sequence.horizon, deadline
                )
            self._saved_at[sequence] = time.monotonic()

    def forget(self, job: Job) -> None:
        """Its full pages stay until they are the oldest files, since others may share them."""
        if job.identity:
            for suffix in (".answers", *(f"-{index}.state" for index in range(len(job.choices)))):
                self._files.remove(self._name(job, suffix))

    def keep_prefix(self, tokens: Tokens, state: State) -> None:
        if self._for_prefixes.spent:
            return
        name, before = f"{len(tokens)}-{self._digest(tokens).hex()}.prefix", self._written_bytes
        if self._write_state(name, tokens, state, len(tokens)):
            self._prefixes.add(name)
        self._for_prefixes.spend(self._written_bytes - before)

    def _own_state(self, sequence: Sequence) -> Iterator[Saved]:
        name = self._state_name(sequence)
        content = self._files.read(name) if sequence.job.identity and name not in self._refused else None
        if content and len(content) >= _STATE_HEADER.size:
            length, horizon, digest = _STATE_HEADER.unpack_from(content)
            tokens = sequence.tokens
            fits = length <= sequence.first_logit and horizon <= len(tokens)
            if fits and digest == self._digest(tokens[:length]):
                yield Saved(name, length, horizon)

    def _saved_prefixes(self, tokens: Tokens) -> Iterator[Saved]:
        hasher, hashed = self._files.hasher(), 0
        for length in sorted({int(name.partition("-")[0]) for name in self._prefixes}):
            if length > len(tokens):
                return
            hasher.update(tokens[hashed:length].tobytes())
            hashed = length
            if (name := f"{length}-{hasher.hexdigest()}.prefix") in self._prefixes:
                yield Saved(name, length, length)

    def _write_state(
        self, name: str, tokens: Tokens, state: State, horizon: int, deadline: float = math.inf
    ) -> bool:
        shape = self._shape
        if shape.pages(len(tokens)) * shape.page_bytes > self._files.limit_bytes // 2:
            return False
        for page_name, page in zip(self._page_names(tokens), state.pages, strict=False):
            if self._files.touch(page_name):
                continue
            if time.monotonic() > deadline or not self._write_pages(page_name, b"", [page]):
                return False
        partial = state.pages[len(tokens) // shape.page_tokens : -(-len(tokens) // shape.page_tokens)]
        self._refused.discard(name)
        header = _STATE_HEADER.pack(len(tokens), horizon, self._digest(tokens))
        return self._write_pages(name, header, state.fixed + partial)

    def _write_pages(self, name: str, header: bytes, pages: list[int]) -> bool:
        self._written_bytes += len(pages) * self._shape.page_bytes
        contents = [self._backend.download(self._memory.tensor(page)).tobytes() for page in pages]
        return self._files.write(name, [header, *contents])

    def _load_pages(self, name: str, offset: int, pages: list[int]) -> bool:
        content, page_bytes = self._files.read(name), self._shape.page_bytes
        if content is None or len(content) != offset + len(pages) * page_bytes:
            return False
        for index, page in enumerate(pages):
            data = np.frombuffer(content, np.uint8, page_bytes, offset + index * page_bytes)
            self._backend.upload(self._memory.tensor(page), data)
        return True

    def _page_names(self, tokens: Tokens) -> Iterator[str]:
        hasher, step = self._files.hasher(), self._shape.page_tokens
        for stop in range(step, len(tokens) + 1, step):
            hasher.update(tokens[stop - step : stop].tobytes())
            yield f"{hasher.hexdigest()}.page"

    def _digest(self, tokens: Tokens) -> bytes:
        hasher = self._files.hasher()
        hasher.update(tokens.tobytes())
        return hasher.digest()

    def _state_name(self, sequence: Sequence) -> str:
        index = next(index for index, choice in enumerate(sequence.job.choices) if choice is sequence.choice)
        return self._name(sequence.job, f"-{index}.state")

    def _name(self, job: Job, suffix: str) -> str:
        hasher = self._files.hasher()
        hasher.update(job.identity.encode())
        return hasher.hexdigest() + suffix
