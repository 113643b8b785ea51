"""What a schedule remembers of a file or row: its content, and which questions about that are answered."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from haloq.api.schedules.schedule import Schedule
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.subjects import QuestionSource, digest_of, setup_of

FAILED = "failed"


class Content(NamedTuple):
    digest: str
    version: str  # with all that is asked
    answered: frozenset[str]  # digests of questions
    has_failed: bool


def question_digest(question: Question, asking: Asking) -> str:
    """Of all that decides the answer. The name does not."""
    return digest_of(setup_of([Question("", question.prompt, question.schema)], asking))[:12]


def question_digests(source: QuestionSource[Any]) -> dict[str, str]:
    return {question.name: question_digest(question, source.asking) for question in source.questions}


def remembered(digest: str, answered: Iterable[str], has_failed: bool) -> str:
    return " ".join([digest, *answered, *[FAILED] * has_failed])


class History:
    """Reads what `remembered` wrote. Format 1 had one digest of the content and all the questions instead."""

    def __init__(self, schedule: Schedule, source: QuestionSource[Any]) -> None:
        self._source = source
        earlier = schedule.format_1_recipe
        asked = earlier if earlier and earlier.questions else source
        self._earlier_setup = setup_of(asked.questions, asked.asking)
        self._earlier_digests = frozenset(
            question_digest(question, asked.asking) for question in asked.questions
        )

    def recall(self, subject: Any, stored: str) -> Content:
        content = self._source.content_digest(subject)
        digest, (stored_digest, *questions) = digest_of(content), stored.split(" ")
        answered = frozenset(questions if stored_digest == digest else ())
        if not questions and stored == digest_of(self._earlier_setup + content):
            answered = self._earlier_digests
        return Content(digest, self._source.version_of(content), answered - {FAILED}, stored.endswith(FAILED))
