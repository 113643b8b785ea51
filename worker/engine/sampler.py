"""A step's sampling, in three calls: `prepare` uploads, `launch` only launches, and `collect` downloads."""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from haloq.api.wire.errors import RequestError
from haloq.native import Backend, Tensor, Type
from haloq.native.sample_rows import (
    MOST_ALTERNATIVES,
    NOT_FINITE,
    RESULT,
    SETTINGS_BYTES,
    FixedSettings,
    pack_step,
)
from haloq.worker.engine.adjustments import Adjustments, Tally
from haloq.worker.engine.sampling import Drawn, Sampling, non_finite_logits
from haloq.worker.engine.sequence import Sequence
from haloq.worker.layers.sampling import mask_words, sampling_shapes

_IDLE = bytes(SETTINGS_BYTES)


class PromptRow(NamedTuple):
    """The logits at a position of the prompt, which give the log-probability of the token after it."""

    sequence: Sequence
    position: int


# What a row of logits is for: a sequence's next token, a token of its prompt, or nothing.
Row = Sequence | PromptRow | None


class _Known:
    """What is worked out once for a sequence."""

    def __init__(self, sampling: Sampling, logits: int) -> None:
        self.vocabulary = min(sampling.vocabulary or logits, logits)
        self.alternatives = self.alternatives_for(sampling.top_logprobs)
        self.tally = Tally() if sampling.adjusts else None
        key = hashlib.blake2b(f"{sampling.seed} {sampling.choice}".encode(), digest_size=8).digest()
        self.settings = FixedSettings(
            key=int.from_bytes(key, "little"),
            vocabulary=self.vocabulary,
            top_k=min(max(sampling.top_k, 0), self.vocabulary),
            sharpness=0 if sampling.greedy else 1 / sampling.temperature,
            top_p=sampling.top_p,
            widest_gap=-sampling.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
            repetition=sampling.repetition_penalty,
        ).pack()

    def alternatives_for(self, asked: int | None) -> int:
        if asked is not None and not 0 <= asked <= MOST_ALTERNATIVES:
            raise RequestError(f"A token can have 0 to {MOST_ALTERNATIVES} alternatives, not {asked}.")
        return -1 if asked is None else min(asked, self.vocabulary)


class Sampler:
    """Its buffers never move, so a recorded `launch` can be replayed after any `prepare` of as many rows."""

    def __init__(self, backend: Backend, vocabulary: int, sequences: int) -> None:
        self._backend, self._vocabulary = backend, vocabulary
        self._results, self._settings, self._masks, table = (
            backend.allocate(4 * rows * width).view(Type.I32, rows, width)
            for rows, width in sampling_shapes(vocabulary, sequences)
        )
        self._adjustments = Adjustments(backend, table)
        self._mask_bytes = 4 * mask_words(vocabulary)
        self._known: WeakKeyDictionary[Sequence, _Known] = WeakKeyDictionary()
        # For each prepared row: its number of alternatives, why it failed, or None if it is idle.
        self._expected: list[int | RequestError | None] = []
        self._tallies: list[Tally] = []

    def prepare(self, rows: Iterable[Row]) -> None:
        """Asks the choices for their masks, so it is best called once the model's layers are queued."""
        settings: list[bytes] = []
        masks: list[bytes] = []
        self._expected, self._tallies = [], []
        for row in rows:
            expected: int | RequestError | None
            try:
                packed, expected = (_IDLE, None) if row is None else self._pack(row, masks)
            except RequestError as error:
                packed, expected = _IDLE, error
            settings.append(packed)
            self._expected.append(expected)
        for tensor, parts in ((self._settings, settings), (self._masks, masks)):
            if parts:
                self._backend.upload(tensor.slice(0, len(parts)), np.frombuffer(b"".join(parts), np.int32))

    def launch(self, logits: Tensor) -> None:
        results, settings = self._results.slice(0, logits.rows), self._settings.slice(0, logits.rows)
        self._backend.sample(results, logits, settings, self._masks, self._adjustments.table)

    def collect(self) -> list[Drawn | RequestError | None]:
        """Waits for the device. Gives an entry for each prepared row."""
        words = self._backend.download(self._results.slice(0, len(self._expected)))
        results = words.view(RESULT)[:, 0]
        for tally in self._tallies:
            tally.stored = tally.counted
        collected: list[Drawn | RequestError | None] = []
        heads = zip(self._expected, results["token"].tolist(), results["checksum"].tolist(), strict=True)
        for index, (expected, token, checksum) in enumerate(heads):
            if not isinstance(expected, int):
                collected.append(expected)
            elif token < 0:
                collected.append(non_finite_logits() if token == NOT_FINITE else _nothing_allowed())
            elif expected < 0:
                collected.append(Drawn(token, checksum))
            else:
                _, _, own, masked, top = results[index].item()
                collected.append(Drawn(token, checksum, own, masked, top[:expected].tolist()))
        return collected

    def _pack(self, row: Sequence | PromptRow, masks: list[bytes]) -> tuple[bytes, int]:
        """The row's settings, and its number of alternatives."""
        sequence = row.sequence if isinstance(row, PromptRow) else row
        job, choice = sequence.job, sequence.choice
        if not (known := self._known.get(sequence)):
            known = self._known[sequence] = _Known(choice.sampling, self._vocabulary)
        alternatives, forced, mask, edit = known.alternatives, -1, -1, (-1, -1, 0)
        offer: bytes | int | None
        if isinstance(row, PromptRow):
            alternatives = known.alternatives_for(job.prompt_top_logprobs)
            offer = int(job.prompt[row.position + 1])
        else:
            offer = choice.offer()
            if known.tally:
                edit = self._adjustments.update(sequence, known.tally)
                self._tallies.append(known.tally)
        if isinstance(offer, bytes):
            mask = len(masks)
            masks.append(offer[: self._mask_bytes].ljust(self._mask_bytes, b"\0"))
        elif offer is not None and not 0 <= (forced := offer) < known.vocabulary:
            raise RequestError(f"The token {forced} is outside the vocabulary, 0 to {known.vocabulary - 1}.")
        return known.settings + pack_step(len(choice.tokens), alternatives, forced, mask, *edit), alternatives


def _nothing_allowed() -> RequestError:
    return RequestError("The schema could not be followed: no token can come next.", "grammar_failed")
