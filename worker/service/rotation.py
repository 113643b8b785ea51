"""When a worker with several models changes the one that is loaded. Plain bookkeeping."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Model = TypeVar("Model")

_LOADS_IN_A_TURN = 10  # so loading takes at most about a tenth of the time
_TURNS_AMONG_EQUALS = 10
_PAUSE_SECONDS = 1.0  # a source that is still being read leaves gaps like this


@dataclass(frozen=True)
class Swap(Generic[Model]):
    model: Model
    at_once: bool  # or else the requests in hand are finished first


class Rotation:
    def __init__(self, least_turn_seconds: float) -> None:
        self._least_turn_seconds = self._turn_seconds = least_turn_seconds
        self._loaded_at = self._busy_at = 0.0
        self._last_priority: int | None = None

    def note_load(self, now: float, load_seconds: float) -> None:
        self._turn_seconds = max(self._least_turn_seconds, _LOADS_IN_A_TURN * load_seconds)
        self._loaded_at, self._busy_at, self._last_priority = now, now, None

    def note_work(self, now: float, priority: int) -> None:
        self._busy_at, self._last_priority = now, priority

    def next_swap(self, now: float, priority: int | None, others: Mapping[Model, int]) -> Swap[Model] | None:
        """Takes the highest priority of the loaded model's work, if it has any, and of each other model's.

        Among equals, the first of `others` is chosen.
        """
        if not others:
            return None
        model = max(others, key=others.__getitem__)
        if priority is None:
            # Someone who has just had an answer is likely to ask again.
            outranked = self._last_priority is not None and self._last_priority > others[model]
            patience_seconds = self._turn_seconds if outranked else _PAUSE_SECONDS
            return Swap(model, at_once=True) if now - self._busy_at >= patience_seconds else None
        turns = (now - self._loaded_at) / self._turn_seconds
        if others[model] > priority and turns >= 1:
            return Swap(model, at_once=True)
        if others[model] == priority and turns >= _TURNS_AMONG_EQUALS:
            return Swap(model, at_once=False)
        return None
