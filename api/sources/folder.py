"""Documents and images, with questions about each."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from haloq.api.documents.content import MAX_FILE_BYTES, Document, Image, PdfPages
from haloq.api.documents.reader import DocumentReader
from haloq.api.documents.stamps import FileStamp
from haloq.api.sources.layout import Layout
from haloq.api.sources.questions import Asking, Json, Question
from haloq.api.sources.subjects import QuestionSource, Subject
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import BadLine, Request

# A scan is packed far more tightly than the pictures that are made of its pages.
_GROWTH = {".pdf": 20, ".docx": 20, ".tif": 20, ".tiff": 20, ".eml": 20, ".msg": 20}
_GROWTH_AS_IMAGES = 100
_HEADINGS = re.compile(
    r"(\s*+\[(Page \d|Slide \d|Sheet \d|Attachment:)[^\n]*\](?=\n|\Z))*+"
)  # which the reader adds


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
        pdf: str | None = None,
    ) -> None:
        super().__init__(questions, asking, limit)
        self._files = files
        self._reader = DocumentReader(encoding, PdfPages(pdf or PdfPages.TEXT))
        self._encoding = encoding or ""
        self._pdf = "" if pdf == PdfPages.TEXT else pdf or ""

    def subjects(self) -> Iterator[File]:
        for name, path in self._files.items():
            size_bytes = 0
            with suppress(OSError):
                size_bytes = path.stat().st_size * (
                    _GROWTH_AS_IMAGES if self._pdf else _GROWTH.get(path.suffix.lower(), 2)
                )
            yield File(name, name, {"file": name}, None, size_bytes, path)

    def items(self, subjects: Iterable[File]) -> Iterator[Request | BadLine]:
        with closing(self._reader):
            yield from super().items(subjects)

    def layout(self) -> Layout:
        return self._layout("file")

    def _read(self, path: Path) -> Document:
        stamp = FileStamp(path)
        try:
            return self._reader.read(path)
        finally:
            if stamp.has_changed():
                raise RequestError("it was written to while it was being read: run it again", "file_changed")

    def _requests(self, subject: File) -> list[Request]:
        document = self._read(subject.path)
        label = dict(subject.label)
        if scans := [part.page for part in document.parts if isinstance(part, Image) and part.page]:
            label["scanned_pages"] = scans
        if document.notes:
            label["notes"] = document.notes
        if document.dispensable_images:
            label["images"] = document.dispensable_images
        file, parts = replace(subject, label=label), self.asking.document_parts(document.parts)
        spans = _spans(document) if self.asking.evidence else []
        return [self._request(file, question, parts, question.prompt, spans) for question in self.questions]

    def content_digest(self, subject: File) -> str:
        with suppress(OSError):
            if subject.path.is_file() and subject.path.stat().st_size <= MAX_FILE_BYTES:
                with subject.path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest() + self._encoding + self._pdf
        return "unreadable"


def _spans(document: Document) -> list[Json]:
    """The document's own words. None reaches from one page into the next, or across an image."""
    text, places = document.text, {offset for offset, _ in document.places}
    part_ends = accumulate(len(part) for part in document.parts if isinstance(part, str))
    spans = []
    for start, end in pairwise(sorted({0, *part_ends, *(min(at, len(text)) for at in places)})):
        place, headings = document.place_at(start), _HEADINGS.match(text, start, end)
        start = headings.end() if headings and start in places else start
        where = {"page": place.number, "attachment": place.attachment}
        spans.append({"start": start, "end": end} | {name: value for name, value in where.items() if value})
    return spans
