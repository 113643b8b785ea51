"""How likely each expert is to be needed."""

import logging
import os
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Ints = NDArray[np.integer]

# Chosen with tests/benchmarks/cache_replay.py.
_RECENT_STEP_WEIGHT = 0.1  # of one decode step in `_recent`
_RECENT_SHARE = 0.7  # of `_recent` in an expert's worth
_REMEMBERED_TOKENS = 2048
_SWEEP_WEIGHT_TOKENS = 1024  # a sweep tells the subject, but must not drown what decode has shown
_PRIOR_TOKENS = 16  # of even routing, so that no expert seems impossible
_OTHER_BATCH_RATIO = 1.5  # steps that differ by more say little about each other
# Experts above this chance are ranked by their share of the pairs, which is steady. Ranked by noise, they
# would push each other out just before their use.
_CERTAIN = 0.95

_MAGIC = b"haloq expert usage 1\n"
_HEADER = struct.Struct("<III")  # layers, experts, CRC-32 of the counts


class Usage:
    """A sequence repeats its own experts, which `_recent` sees. `counts` sees what the subject favours."""

    def __init__(self, layers: int, experts: int, experts_used: int) -> None:
        self._experts_used = experts_used
        self._step_tokens = 1.0
        self._recent = np.zeros((layers, experts))  # the share of the last decode steps that needed it
        self._tie_breaks = np.arange(experts) * 1e-9  # so that equal experts are kept evenly over the layers
        self.counts = np.zeros((layers, experts))  # pairs; old ones fade
        self.worth = np.zeros((layers, experts))  # about the chance that the next decode step needs it
        self.refresh()

    def observe(self, layer: int, experts: Ints, pair_counts: Ints, sweep: bool) -> None:
        tokens = max(int(pair_counts.sum()) / self._experts_used, 1)
        if sweep:
            self.counts[layer][experts] += pair_counts * min(_SWEEP_WEIGHT_TOKENS / tokens, 1)
            self._follow_counts(layer, min(tokens / _REMEMBERED_TOKENS, 0.5))
            return
        if not 1 / _OTHER_BATCH_RATIO < tokens / self._step_tokens < _OTHER_BATCH_RATIO:
            self._step_tokens = tokens
            self.refresh()
        self.counts[layer][experts] += pair_counts
        recent = self._recent[layer]
        recent *= 1 - _RECENT_STEP_WEIGHT
        recent[experts] += _RECENT_STEP_WEIGHT
        self._follow_counts(layer, 0)

    def refresh(self) -> None:
        """Starts afresh from `counts`."""
        for layer in range(len(self.counts)):
            self._follow_counts(layer, 1)

    def chance_among(self, layer: int, tokens: float) -> NDArray[np.float64]:
        """That one of so many independent tokens needs each expert."""
        return _chance(self._shares(layer), tokens)

    def _shares(self, layer: int) -> NDArray[np.float64]:
        """The chance that one token needs each expert."""
        counts = self.counts[layer]
        tokens = float(counts.sum()) / self._experts_used
        if tokens > _REMEMBERED_TOKENS:
            counts *= _REMEMBERED_TOKENS / tokens
            tokens = _REMEMBERED_TOKENS
        prior = _PRIOR_TOKENS * self._experts_used / len(counts)
        shares: NDArray[np.float64] = (counts + prior) / (tokens + _PRIOR_TOKENS)
        return shares

    def _follow_counts(self, layer: int, weight_in_recent: float) -> None:
        shares, recent = self._shares(layer), self._recent[layer]
        usual = _chance(shares, self._step_tokens)
        if weight_in_recent:
            recent += weight_in_recent * (usual - recent)
        chance = _RECENT_SHARE * recent + (1 - _RECENT_SHARE) * usual
        self.worth[layer] = np.minimum(chance, _CERTAIN) + (1 - _CERTAIN) * shares + self._tie_breaks

    def load(self, path: Path) -> None:
        """The file is only a hint, so one that is missing, damaged or of another shape is passed over."""
        start = len(_MAGIC) + _HEADER.size
        try:
            with path.open("rb") as file:
                data = file.read(start + 4 * self.counts.size + 1)
        except OSError:
            return
        if len(data) == start + 4 * self.counts.size and data[:start] == self._header(data[start:]):
            self.counts[:] = np.frombuffer(data, "<f4", offset=start).reshape(self.counts.shape)
            self.refresh()

    def save(self, path: Path) -> None:
        counts = self.counts.astype("<f4").tobytes()
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self._header(counts) + counts)
            draft.replace(path)
        except OSError as error:
            log.warning("Cannot save the experts' usage to %s: %s", path, error.strerror)

    def _header(self, counts: bytes) -> bytes:
        return _MAGIC + _HEADER.pack(*self.counts.shape, zlib.crc32(counts))


def _chance(shares: NDArray[np.float64], tokens: float) -> NDArray[np.float64]:
    return -np.expm1(shares * -tokens)
