"""The requests that a worker has in hand, and what is to become of each. Plain bookkeeping."""

from collections.abc import Container, Iterable
from dataclasses import replace

from haloq.api.store.leases import LeasedRequest
from haloq.api.store.live_ids import is_live
from haloq.api.store.records import unfinished_result
from haloq.api.wire.results import Failure, Result
from haloq.worker.memory.counters import EngineInfo

# A crash blames every request that the engine had. One crash is taken for bad luck. After a second,
# each of them runs alone, so that only the culprit goes on collecting strikes.
STRIKES_TO_ISOLATE = 2
STRIKES_TO_FAIL = 5
_LIVE_REQUESTS, LIVE_BYTES = 16, 16 * 2**20  # beyond the room for batches


class InFlight:
    def __init__(self) -> None:
        self._unsent: list[LeasedRequest] = []
        self._sent: dict[str, LeasedRequest] = {}  # by ticket, oldest first
        self._sent_count = 0
        self._begun_count = 0
        # These wait for Redis. Whoever takes them on clears them.
        self.answered: list[tuple[LeasedRequest, Result]] = []
        self.returned: list[tuple[LeasedRequest, int | None]] = []
        self.answered_parts: list[tuple[LeasedRequest, str, str]] = []

    def __len__(self) -> int:
        return len(self._unsent) + len(self._sent)

    @property
    def leases(self) -> set[str]:
        settled = [*(request for request, _ in self.answered), *(request for request, _ in self.returned)]
        return {request.lease for request in (*self._unsent, *self._sent.values(), *settled)}

    @property
    def batch_ids(self) -> set[str]:
        return {request.batch_id for request in (*self._unsent, *self._sent.values())}

    def live_room(self) -> tuple[int, int, int] | None:
        """As `room`, for live calls, which do not wait for it."""
        live = [each.packed for each in (*self._unsent, *self._sent.values()) if is_live(each.lease)]
        requests = _LIVE_REQUESTS - len(live)
        size_bytes = LIVE_BYTES - sum(len(each.record) for each in live)
        return (requests, 2**30, size_bytes) if min(requests, size_bytes) > 0 else None

    def room(self, engine: EngineInfo, most_bytes: int) -> tuple[int, int, int] | None:
        """How many more requests, prompt tokens and stored bytes to lease.

        Enough wait to refill every sequence and the next sweep. More would be kept from other workers.
        """
        waiting_count = self._sent_count - self._begun_count
        waiting = [*self._unsent, *(list(self._sent.values())[-waiting_count:] if waiting_count > 0 else [])]
        requests = 2 * engine.max_sequences - len(self)
        tokens = 2 * engine.sweep_tokens - sum(request.tokens for request in waiting)
        if min(requests, tokens) <= 0 or (self._sent and any(map(_is_suspect, self._unsent))):
            return None
        packed = [request.packed for request in (*self._unsent, *self._sent.values())]
        payloads = {digest: payload for each in packed for digest, payload in each.payloads.items()}
        size_bytes = most_bytes - sum(len(each.record) for each in packed) - sum(map(len, payloads.values()))
        return (requests, tokens, size_bytes) if size_bytes > 0 else None

    def add(self, requests: Iterable[LeasedRequest]) -> None:
        self._unsent += requests

    def take_for_engine(self) -> list[LeasedRequest]:
        if any(_is_suspect(request) for request in self._sent.values()):
            return []
        suspects = [request for request in self._unsent if _is_suspect(request)]
        if suspects and not self._sent:
            taken = suspects[:1]
        else:
            taken = [request for request in self._unsent if not suspects]
        self._sent |= {request.ticket: request for request in taken}
        self._unsent = [request for request in self._unsent if request.ticket not in self._sent]
        self._sent_count += len(taken)
        return taken

    def note_begun(self, count: int) -> None:
        """How many of all that were sent to the present engine no longer wait."""
        self._begun_count = count

    def answer(self, ticket: str, result: Result) -> None:
        if request := self._sent.pop(ticket, None):
            self.answered.append((request, result))

    def answer_part(self, ticket: str, name: str, answer: str) -> None:
        if request := self._sent.get(ticket):
            self.answered_parts.append((request, name, answer))

    def leave_for_larger_worker(self, ticket: str, needed_context: int) -> None:
        if request := self._sent.pop(ticket, None):
            self.returned.append((request, needed_context))

    def forget(self, leases: Container[str]) -> list[str]:
        """Drops the requests of lost leases. Returns the tickets that the engine should cancel."""
        self._unsent = [request for request in self._unsent if request.lease not in leases]
        tickets = [ticket for ticket, request in self._sent.items() if request.lease in leases]
        for ticket in tickets:
            del self._sent[ticket]
        return tickets

    def hand_back(self, crash: str | None = None) -> None:
        """The engine is gone, for the reason given if it crashed."""
        for request in self._sent.values():
            strikes = request.strikes + (crash is not None)
            if strikes < STRIKES_TO_FAIL:
                self.returned.append((replace(request, strikes=strikes), None))
            else:
                message = f"the engine crashed {strikes} times with this request, also alone: {crash}"
                failure = Failure("engine_crashed", message, status_code=500)
                self.answered.append((request, unfinished_result(request.packed.record, failure)))
        self.returned += [(request, None) for request in self._unsent]
        self._unsent, self._sent, self._sent_count, self._begun_count = [], {}, 0, 0


def _is_suspect(request: LeasedRequest) -> bool:
    return request.strikes >= STRIKES_TO_ISOLATE
