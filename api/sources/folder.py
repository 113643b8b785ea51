"""Documents and images, with questions about each."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from haloq.api.documents.content import MAX_FILE_BYTES, Image
from haloq.api.documents.reader import DocumentReader
from haloq.api.sources.layout import Layout
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.subjects import QuestionSource, Subject
from haloq.api.wire.source import BadLine, Request

# A scan is packed far more tightly than the pictures that are made of its pages.
_GROWTH = {".pdf": 20, ".docx": 20, ".tif": 20, ".tiff": 20}


@dataclass(frozen=True)
class File(Subject):
    path: Path


class FolderSource(QuestionSource[File]):
    def __init__(
        self,
        files: Mapping[str, Path],
        questions: Sequence[Question],
        asking: Asking,
        limit: int | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(questions, asking, limit)
        self._files = files
        self._encoding = encoding
        self._reader = DocumentReader(encoding)

    def subjects(self) -> Iterator[File]:
        for name, path in self._files.items():
            size_bytes = 0
            with suppress(OSError):
                size_bytes = path.stat().st_size * _GROWTH.get(path.suffix.lower(), 2)
            yield File(name, name, {"file": name}, None, size_bytes, path)

    def items(self, subjects: Iterable[File]) -> Iterator[Request | BadLine]:
        with closing(self._reader):
            yield from super().items(subjects)

    def layout(self) -> Layout:
        return Layout.of("file", [], {question.name: question.schema for question in self.questions})

    def _requests(self, subject: File) -> list[Request]:
        document = self._reader.read(subject.path)
        label = dict(subject.label)
        if scans := [part.page for part in document.parts if isinstance(part, Image) and part.page]:
            label["scanned_pages"] = scans
        if document.notes:
            label["notes"] = document.notes
        file, parts = replace(subject, label=label), self._asking.document_parts(document.parts)
        return [self._request(file, question, parts, question.prompt) for question in self.questions]

    def _content_digest(self, subject: File) -> str:
        with suppress(OSError):
            if subject.path.is_file() and subject.path.stat().st_size <= MAX_FILE_BYTES:
                with subject.path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest() + (self._encoding or "")
        return "unreadable"
