"""One task's work on one batch: it claims requests whenever it is given a turn, and stores their results."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from haloq.api.store.leases import LeasedRequest, Leases
from haloq.api.store.records import PackedRequest
from haloq.api.wire.errors import StoreError
from haloq.api.wire.results import Result

_RETRY_SECONDS = 0.5
_RESULTS_PER_CALL, _BYTES_PER_CALL = 32, 2**18


@dataclass(frozen=True)
class Turn:
    """Leave to claim about so much, for the model whose leases these are."""

    leases: Leases
    context: int
    room: tuple[int, int, int]  # requests, prompt tokens and stored bytes
    priority: int


@dataclass(frozen=True)
class Claimed:
    """Ends a turn, also one that got nothing."""

    batch_id: str
    turn: Turn
    requests: list[LeasedRequest]


class BatchTask:
    """`run` has a thread to itself, so that a slow link to Redis delays no heartbeat and no other batch."""

    def __init__(
        self,
        batch_id: str,
        stays: bool,
        leases: Leases,
        tell: Callable[[Claimed | Exception | None], None],
        on_stored: Callable[[LeasedRequest, Result], None],
    ) -> None:
        self.batch_id = batch_id
        self.priority = 0
        self.stays = stays  # with nothing in hand, until it has stored a result
        self.trouble: str | None = None  # why Redis takes no more
        self.tally: Counter[str] = Counter()
        # The dispatcher appends to these. An entry goes once Redis has it.
        self.answered: list[tuple[LeasedRequest, Result]] = []
        self.returned: list[tuple[LeasedRequest, int | None]] = []
        self.answered_parts: list[tuple[PackedRequest, str, str]] = []
        self._leases, self._tell, self._on_stored = leases, tell, on_stored
        self._turn: Turn | None = None
        self._cancels = self._ended = False
        self._nudged = threading.Event()

    @property
    def leases(self) -> set[str]:
        return {request.lease for request, _ in [*self.answered, *self.returned]}

    @property
    def is_settled(self) -> bool:
        return not (self.answered or self.returned or self.answered_parts or self._cancels)

    def run(self) -> None:
        """Until the dispatcher has no more use for it."""
        while not self._ended:
            self._nudged.wait()
            self._nudged.clear()
            try:
                self._settle()
                self._claim()
                self.trouble = None
            except StoreError as error:
                self.trouble = str(error)
                self._end_turn([])
                time.sleep(_RETRY_SECONDS)
                self.nudge()
            except Exception as error:  # it ends the worker, or its requests would be held for ever
                self._tell(error)
                return
            self._tell(None)

    def nudge(self) -> None:
        self._nudged.set()

    def give(self, turn: Turn) -> None:
        self._turn, self.priority = turn, turn.priority
        self.nudge()

    def cancel_batch(self) -> None:
        self._cancels, self.stays = True, False
        self.nudge()

    def leave(self) -> None:
        """It need stay no longer."""
        self.stays = False
        self._tell(None)

    def end(self) -> None:
        self._ended = True
        self.nudge()

    def _settle(self) -> None:
        if self._cancels:
            self._leases.cancel(self.batch_id)
            self._cancels = False
        if parts := self.answered_parts[:]:
            self._leases.keep_parts(parts)
            del self.answered_parts[: len(parts)]
        if returned := self.returned[:]:
            self._leases.release(returned)
            del self.returned[: len(returned)]
        while answered := self.answered[:_RESULTS_PER_CALL]:
            counted = self._leases.finish(answered, _BYTES_PER_CALL)
            for (request, result), stored in zip(answered, counted, strict=False):
                if stored:
                    self.stays = False
                    self.tally.update(result.tally())
                    self._on_stored(request, result)
            del self.answered[: len(counted)]

    def _claim(self) -> None:
        if turn := self._turn:
            self._end_turn(turn.leases.claim(turn.context, *turn.room, batch_id=self.batch_id))

    def _end_turn(self, requests: list[LeasedRequest]) -> None:
        if turn := self._turn:
            self._turn = None
            self._tell(Claimed(self.batch_id, turn, requests))
