"""A few bytes about each result of a batch, by which its rows are filtered and ordered without being read."""

import math
import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from haloq.api.sources.layout import Layout
from haloq.api.store.batches import Batches
from haloq.api.wire.results import Result
from haloq.api.wire.status import Batch

Filter = Literal["all", "failed", "flagged", "least_confident"]

_ABSENT, _OK, _FLAGGED, _CUT_OFF, _FAILED = range(5)
_STEP = 500
_TURN_SECONDS = 0.25  # of reading for one call, so that the first rows of a large batch show at once


class ResultIndex:
    """Rows are known by their number among those that have a result. Hold `lock` while using one."""

    def __init__(self, batches: Batches, layout: Layout) -> None:
        self.lock = threading.Lock()
        self.layout = layout
        self._batches = batches
        self._states, self._confidences, self._keys = bytearray(), array("d"), array("q")  # by position
        self._history: object = None
        self._progress: object = None
        self._cursor: int | None = None  # where the present pass over the absent results goes on
        self._group()

    @property
    def is_current(self) -> bool:
        return self._cursor is None

    @property
    def first_answer(self) -> int | None:
        return next((at for at, state in enumerate(self._states) if _ABSENT < state < _FAILED), None)

    def update(self, batch: Batch) -> None:
        """Reads only the results that are new."""
        history = (batch.retried_at, batch.retrying and batch.counts.done, batch.discarded)
        if history != self._history:
            self._forget(from_state=_OK if batch.discarded else _CUT_OFF)
            self._history, self._progress, self._cursor = history, None, None
        added = max(0, batch.total - len(self._states))
        self._states += bytes(added)
        self._confidences.extend([math.inf] * added)
        self._keys.extend([0] * added)
        progress = (batch.total, batch.counts.done, batch.finished_at)
        if progress != self._progress and self._cursor is None:
            self._progress, self._cursor = progress, 0
        if self._cursor is not None:
            self._read_on(batch, self._cursor)
            self._group()
            if self._cursor is None and progress != self._progress:
                self._progress, self._cursor = progress, 0

    def rows(self, wanted: Filter) -> Sequence[int]:
        return self._rows[wanted]

    def positions(self, row: int) -> list[int]:
        return [at for at in range(self._firsts[row], self._lasts[row] + 1) if self._states[at]]

    def _forget(self, from_state: int) -> None:
        """A retry takes back results that failed or were cut off."""
        self._states = self._states.translate(bytes(range(from_state)).ljust(256, b"\0"))

    def _read_on(self, batch: Batch, cursor: int) -> None:
        absent, ends_at = self._absent(cursor), time.monotonic() + _TURN_SECONDS
        expected = batch.total if batch.finished else batch.counts.done
        while positions := list(islice(absent, _STEP)):
            for position, result in self._batches.results_at(batch, positions):
                self._note(position, result)
            if len(self._states) - self._states.count(_ABSENT) >= expected:
                break
            if time.monotonic() > ends_at:
                self._cursor = positions[-1] + 1
                return
        self._cursor = None

    def _absent(self, position: int) -> Iterator[int]:
        while (position := self._states.find(_ABSENT, position)) >= 0:
            yield position
            position += 1

    def _note(self, position: int, result: Result) -> None:
        state = (
            _FAILED if result.failure else _CUT_OFF if result.cut_off else _FLAGGED if result.flags else _OK
        )
        evidence = (result.body or {}).get("evidence", {}).values()
        known = [each["confidence"] for each in evidence if each.get("confidence") is not None]
        self._states[position], self._confidences[position] = state, min(known, default=math.inf)
        if len(self.layout.answers) > 1 and result.label:
            self._keys[position] = hash(result.label[self.layout.key])
        else:
            self._keys[position] = position

    def _group(self) -> None:
        """The results of one file or input row stand together."""
        firsts, lasts, states, confidences, last_key = array("l"), array("l"), bytearray(), array("d"), None
        entries = zip(self._states, self._confidences, self._keys, strict=True)
        for position, (state, confidence, key) in enumerate(entries):
            if state and key == last_key:
                lasts[-1], states[-1] = position, max(states[-1], state)
                confidences[-1] = min(confidences[-1], confidence)
            elif state:
                firsts.append(position)
                lasts.append(position)
                states.append(state)
                confidences.append(confidence)
                last_key = key
        rows = range(len(firsts))
        rated = (row for row in rows if confidences[row] < math.inf)
        self._firsts, self._lasts = firsts, lasts
        self._rows: dict[Filter, Sequence[int]] = {
            "all": rows,
            "failed": array("l", (row for row in rows if states[row] == _FAILED)),
            "flagged": array("l", (row for row in rows if states[row] in (_FLAGGED, _CUT_OFF))),
            "least_confident": array("l", sorted(rated, key=confidences.__getitem__)),
        }
