"""Runs the rounds of all the inquiries that a worker has in hand, a few jobs at a time."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from haloq.api.sources.questions import Json
from haloq.worker.engine.engine import Engine
from haloq.worker.engine.job import Outcome
from haloq.worker.frontend.documents.inquiry import Inquiry
from haloq.worker.frontend.documents.question import Fitting, TooLong
from haloq.worker.frontend.responses import Prepared


@dataclass
class _Work:
    inquiry: Inquiry
    document: tuple[str, int | None]  # its digest, and the size of its parts if it is split
    parts: list[list[Json]]
    known: Mapping[str, str]  # responses from before a crash
    on_end: Callable[[Json | Exception], None]
    live: bool
    begun: int = 0  # jobs of the present round
    responses: dict[int, Json] = field(default_factory=dict)  # to those

    @property
    def place_in_line(self) -> tuple[int, int]:
        return self.inquiry.round, self.inquiry.pending_jobs[self.begun].part


class LongDocuments:
    def __init__(self, model_name: str, on_progress: Callable[[], None]) -> None:
        self._model_name = model_name
        self._on_progress = on_progress
        self._work: dict[str, _Work] = {}  # by ticket, oldest first
        self._jobs: dict[str, tuple[str, int, Prepared]] = {}  # by id: the ticket, the index in its round
        # Ticket, name and answer. Whoever has passed them on clears them.
        self.answered_parts: list[tuple[str, str, str]] = []

    def __len__(self) -> int:
        return len(self._work)

    def add(
        self,
        ticket: str,
        asked: Fitting | TooLong,
        known: Mapping[str, str],
        on_end: Callable[[Json | Exception], None],
        live: bool = False,
    ) -> None:
        """`on_end` gets the response, or why there is none."""
        inquiry = Inquiry(asked)
        content = json.dumps(asked.question.document or ticket)
        document = hashlib.sha256(content.encode()).hexdigest(), inquiry.budget_tokens
        shared = (work.parts for work in self._work.values() if work.document == document)
        parts = next(shared, None) or inquiry.split(self._on_progress)
        inquiry.begin(parts)
        self._work[ticket] = _Work(inquiry, document, parts, known, on_end, live)

    def feed(self, engine: Engine) -> None:
        """A live call has room of its own."""
        while ticket := self._next_in_line(2 * engine.info.max_sequences):
            try:
                self._begin_job(engine, ticket, self._work[ticket])
            except Exception as error:
                self._end(engine, ticket, error)
            self._on_progress()

    def accept(self, engine: Engine, outcome: Outcome) -> None:
        """Ignores the outcomes of other jobs."""
        if outcome.job.id not in self._jobs:
            return
        ticket, index, prepared = self._jobs.pop(outcome.job.id)
        work = self._work[ticket]
        try:
            response = prepared.response(outcome, self._model_name, engine.info.fingerprint)
            name = _name(engine, work, index)
            self._note(engine, ticket, index, response)
            if ticket in self._work and work.inquiry.budget_tokens is not None:
                self.answered_parts.append((ticket, name, json.dumps(response)))
        except Exception as error:
            self._end(engine, ticket, error)

    def cancel(self, engine: Engine, ticket: str) -> None:
        if self._work.pop(ticket, None):
            for job_id in [job_id for job_id, job in self._jobs.items() if job[0] == ticket]:
                del self._jobs[job_id]
                engine.cancel(job_id)

    def _next_in_line(self, most_jobs: int) -> str | None:
        """All the questions about one part run together, so that they share its prefill."""
        ready = {
            ticket: work for ticket, work in self._work.items() if work.begun < len(work.inquiry.pending_jobs)
        }
        live = {ticket: work for ticket, work in ready.items() if work.live}
        if live and sum(self._work[ticket].live for ticket, _, _ in self._jobs.values()) < most_jobs:
            ready = live
        elif len(self._jobs) >= most_jobs:
            return None
        oldest = next((work.document for work in ready.values()), None)
        relatives = [ticket for ticket, work in ready.items() if work.document == oldest]
        return min(relatives, key=lambda each: ready[each].place_in_line, default=None)

    def _begin_job(self, engine: Engine, ticket: str, work: _Work) -> None:
        index = work.begun
        work.begun += 1
        name = _name(engine, work, index)
        if name in work.known:
            self._note(engine, ticket, index, json.loads(work.known[name]))
        else:
            prepared = work.inquiry.pending_jobs[index].prepare()
            engine.submit(replace(prepared.job, id=f"{ticket}/{name}", live=work.live))
            self._jobs[f"{ticket}/{name}"] = (ticket, index, prepared)

    def _note(self, engine: Engine, ticket: str, index: int, response: Json) -> None:
        work = self._work[ticket]
        work.responses[index] = response
        if len(work.responses) == len(work.inquiry.pending_jobs):
            work.inquiry.accept([work.responses[at] for at in sorted(work.responses)])
            work.begun, work.responses = 0, {}
            if work.inquiry.response:
                self._end(engine, ticket, work.inquiry.response)

    def _end(self, engine: Engine, ticket: str, result: Json | Exception) -> None:
        on_end = self._work[ticket].on_end
        self.cancel(engine, ticket)
        on_end(result)


def _name(engine: Engine, work: _Work, index: int) -> str:
    """Holds all that decides the answer, other than the request."""
    return f"{engine.info.fingerprint}:{engine.info.context}:{work.inquiry.round}:{index}"
