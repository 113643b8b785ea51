"""Saved prefixes in memory. They are a cache: dropping one costs only time."""

from collections import deque
from dataclasses import dataclass

from haloq.worker.engine.sequence import Tokens, common_length
from haloq.worker.memory.pages import PagePool, State

_MOST_SNAPSHOTS = 32
_RECENT_PROMPTS = 16


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: Tokens
    state: State


class PrefixCache:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._snapshots: list[Snapshot] = []  # the least recently used first
        # Where a prompt parts from an earlier one, a third is likely to as well.
        self.recent_prompts: deque[Tokens] = deque(maxlen=_RECENT_PROMPTS)

    def find(self, tokens: Tokens) -> tuple[int, Snapshot | None]:
        """The longest start of `tokens` that a snapshot can stand for."""
        best: tuple[int, Snapshot | None] = (0, None)
        for snapshot in self._snapshots:
            length = common_length(tokens, snapshot.tokens)
            if length > best[0] and (self._pool.rewinds or length == len(snapshot.tokens)):
                best = (length, snapshot)
        return best

    def touch(self, snapshot: Snapshot) -> None:
        self._snapshots.remove(snapshot)
        self._snapshots.append(snapshot)

    def save(self, tokens: Tokens, state: State) -> None:
        if self.find(tokens)[0] == len(tokens):
            return
        if len(self._snapshots) == _MOST_SNAPSHOTS:
            self.evict()
        self._snapshots.append(Snapshot(tokens.copy(), self._pool.snapshot(state, len(tokens))))

    def evict(self, sparing: Snapshot | None = None) -> bool:
        """Drops the least recently used snapshot, if there is one."""
        for snapshot in self._snapshots:
            if snapshot is not sparing:
                self._snapshots.remove(snapshot)
                self._pool.drop(snapshot.state)
                return True
        return False
