"""A request that takes several jobs: its document is split, or its answer gets quotes, or both."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from haloq.api.sources.questions import Json
from haloq.worker.frontend.documents.question import Fitting, TooLong
from haloq.worker.frontend.documents.quoting import PendingJob, Quoting
from haloq.worker.frontend.documents.rounds import PartAnswer, Rounds
from haloq.worker.frontend.documents.splitting import split_document


class Inquiry:
    """Raises `RequestError`. The same responses always lead to the same next round."""

    def __init__(self, asked: Fitting | TooLong) -> None:
        self._asked = asked
        self._rounds = Rounds(asked) if isinstance(asked, TooLong) else None
        self.budget_tokens = self._rounds.budget_tokens if self._rounds is not None else None  # of a part
        self.round = 0
        self.pending_jobs: list[PendingJob] = []  # of this round
        self.response: Json | None = None  # once there are no more
        self._usage: Json = {}

    def split(self, on_progress: Callable[[], None]) -> list[list[Json]]:
        question = self._asked.question
        if self.budget_tokens is None:
            return [question.document]
        return list(split_document(question.document, self.budget_tokens, question.frontend, on_progress))

    def begin(self, parts: list[list[Json]]) -> None:
        self._plan = self._all_rounds(parts)
        self.pending_jobs = next(self._plan)

    def accept(self, responses: list[Json]) -> None:
        """Those to all the jobs of this round."""
        for response in responses:
            self._usage = _sum(response["usage"], self._usage)
        self.round += 1
        try:
            self.pending_jobs = self._plan.send(responses)
        except StopIteration as end:
            self.pending_jobs, self.response = [], end.value | {"usage": self._usage}

    def _all_rounds(self, parts: list[list[Json]]) -> Generator[list[PendingJob], list[Json], Json]:
        asked, rounds = self._asked, self._rounds
        quoting = Quoting(asked.question, parts) if asked.question.wants_evidence else None
        if isinstance(asked, Fitting):
            answering = [PendingJob(0, lambda: asked.prepared)]
        else:
            assert rounds is not None
            rounds.begin(parts)
            answering = _pending_jobs(rounds)
        # What is asked of one part goes together, so that it shares that part's prefill.
        groups = [
            [pending, *(quoting.pending_jobs(pending.part) if quoting else ())] for pending in answering
        ]
        responses = iter((yield [pending for group in groups for pending in group]))
        answers = []
        for part, group in enumerate(groups):
            answers.append(next(responses))
            if quoting:
                quoting.accept(part, [next(responses) for _ in group[1:]])
        while rounds is not None and not rounds.is_last:
            for index, answer in enumerate(answers):
                rounds.accept(index, PartAnswer.of(answer))
            answers = yield _pending_jobs(rounds)
        response = answers[0] if rounds is None else rounds.whole_response(answers[0])
        return (yield from quoting.finish(response)) if quoting else response


def _pending_jobs(rounds: Rounds) -> list[PendingJob]:
    return [PendingJob(index, partial(rounds.prepare, index)) for index in range(len(rounds))]


def _sum(usage: Any, more: Any) -> Any:
    if isinstance(usage, dict):
        return {name: _sum(value, (more or {}).get(name)) for name, value in usage.items()}
    return usage + (more or 0)
