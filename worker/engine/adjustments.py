"""Penalties and bias, as a table on the device with a row for each answer that has any.

A row is uploaded once. After that each step carries the one word that its last token changed.
"""

import struct
from collections import Counter, OrderedDict

import numpy as np

from haloq.native import Backend, Tensor
from haloq.worker.engine.sequence import Sequence

_pack_float = struct.Struct("<f").pack


class Tally:
    """An answer's tokens as the table knows them."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.counted = 0
        self.stored = 0  # fewer if a step was prepared and never run


class Adjustments:
    def __init__(self, backend: Backend, table: Tensor) -> None:
        self._backend, self.table = backend, table
        self._slots: OrderedDict[Tally, int] = OrderedDict()  # the least recently used first

    def update(self, sequence: Sequence, tally: Tally) -> tuple[int, int, int]:
        """The sequence's row of the table, a token in it or -1, and that token's new word."""
        tokens = sequence.choice.tokens
        tally.counts.update(tokens[tally.counted :])
        tally.counted = len(tokens)
        slots = self._slots
        is_new = tally not in slots
        if is_new:
            slots[tally] = len(slots) if len(slots) < self.table.rows else slots.popitem(last=False)[1]
        slots.move_to_end(tally)
        if is_new or len(tokens) > tally.stored + 1:
            self._upload(sequence, tally)
        if not tokens:
            return slots[tally], -1, 0
        return slots[tally], tokens[-1], _word(sequence, tally, tokens[-1])

    def _upload(self, sequence: Sequence, tally: Tally) -> None:
        row, prompt = np.zeros(self.table.width, np.uint32), sequence.job.prompt
        for token in (*sequence.choice.sampling.logit_bias, *tally.counts):
            row[token] = _word(sequence, tally, token)
        row[prompt[prompt >= 0]] |= 1
        slot = self._slots[tally]
        self._backend.upload(self.table.slice(slot, slot + 1), row)
        tally.stored = tally.counted


def _word(sequence: Sequence, tally: Tally, token: int) -> int:
    """What is added to the token's logit. The lowest bit says that the token has been seen."""
    sampling, count = sequence.choice.sampling, tally.counts[token]
    penalty = count * sampling.frequency_penalty + sampling.presence_penalty if count else 0
    bits = int.from_bytes(_pack_float(sampling.logit_bias.get(token, 0) - penalty), "little")
    return bits & ~1 | (count > 0)
