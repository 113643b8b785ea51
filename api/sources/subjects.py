"""A source that asks every question about every subject: a file, or a row of a table."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from haloq.api.sources.layout import Kind, Layout
from haloq.api.sources.questions import Asking, Json, Question
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import ENDPOINTS, BadLine, Request, SourceSize


@dataclass(frozen=True)
class Subject:
    name: str  # begins the `custom_id` of its requests
    key: str  # stays the same from one reading of the source to the next
    label: Json
    line: int | None
    size_bytes: int
    error: RequestError | None = field(default=None, kw_only=True)  # why nothing can be asked about it


S = TypeVar("S", bound=Subject)


def setup_of(questions: Sequence[Question], asking: Asking) -> str:
    return json.dumps([[asdict(question) for question in questions], asking.stated()])


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class QuestionSource(ABC, Generic[S]):
    def __init__(self, questions: Sequence[Question], asking: Asking, limit: int | None) -> None:
        self.questions = questions
        self.asking = asking
        self._limit = limit
        self._setup = setup_of(questions, asking)

    @abstractmethod
    def subjects(self) -> Iterator[S]:
        """All of them, whatever the limit. Listing them reads no document."""

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def _requests(self, subject: S) -> Sequence[Request | BadLine]:
        """One for each question. Raises `RequestError`."""

    @abstractmethod
    def content_digest(self, subject: S) -> str: ...

    def __iter__(self) -> Iterator[Request | BadLine]:
        return self.items(self._taken())

    def items(self, subjects: Iterable[S]) -> Iterator[Request | BadLine]:
        for subject in subjects:
            try:
                yield from (
                    self._failures(subject, subject.error) if subject.error else self._requests(subject)
                )
            except RequestError as error:
                yield from self._failures(subject, error)

    def measure(self) -> SourceSize:
        count = size_bytes = 0
        for subject in self._taken():
            count, size_bytes = count + 1, size_bytes + subject.size_bytes + len(self._setup)
        return SourceSize(count * len(self.questions), size_bytes)

    def identity(self) -> str:
        digest = hashlib.sha256()
        for subject in self._taken():
            digest.update(json.dumps([subject.name, self.version(subject)]).encode())
        return digest.hexdigest()

    def version(self, subject: S) -> str:
        """Changes with the subject's content, and with what is asked about it."""
        return self.version_of(self.content_digest(subject))

    def version_of(self, content_digest: str) -> str:
        return digest_of(self._setup + content_digest)

    def _layout(self, key: str, columns: Sequence[str] = (), kinds: Sequence[Kind] = ()) -> Layout:
        schemas = {question.name: question.schema for question in self.questions}
        return Layout.of(key, columns, schemas, kinds, self.asking.evidence)

    def _failures(self, subject: Subject, error: RequestError) -> Iterator[BadLine]:
        for question in self.questions:
            custom_id, label = self.names(subject, question)
            yield BadLine(custom_id, error, subject.line, label)

    def _request(
        self, subject: Subject, question: Question, document: list[Json], prompt: str, spans: list[Json]
    ) -> Request:
        custom_id, label = self.names(subject, question)
        body = self.asking.body(document, prompt, question.schema, spans)
        return Request(custom_id, ENDPOINTS[0], body, subject.line, label)

    def names(self, subject: Subject, question: Question) -> tuple[str, Json]:
        custom_id = subject.name if len(self.questions) == 1 else f"{subject.name}#{question.name}"
        return custom_id, subject.label | {"question": question.name}

    def _taken(self) -> Iterator[S]:
        return islice(self.subjects(), self._limit)
