"""What a firing takes. It is fixed and stored at the start, so that another scheduler can carry on."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from haloq.api.schedules.history import History, question_digests
from haloq.api.schedules.kept_answers import kept_answers
from haloq.api.schedules.schedule import Schedule
from haloq.api.schedules.settling import being_written
from haloq.api.sources.folder import File, FolderSource
from haloq.api.sources.layout import Layout
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.subjects import QuestionSource, Subject
from haloq.api.store.records import pack, unpack
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import BadLine, Request, Source

_WHOLE_LINE = (Question("answer", ""),)
_CHANGED = RequestError("changed or removed during the firing: the next one takes it", "file_changed")


class Entry(NamedTuple):
    key: str
    version: str
    name: str
    label: dict[str, Any]
    content: str = ""  # its digest. A plan of format 1 has none
    unchanged: Sequence[str] = ()  # the questions that need not be asked


@dataclass(frozen=True)
class Plan:
    schedule: Schedule  # as it was then: an edit applies from the next firing
    layout: Layout
    entries: list[Entry]
    skipped: dict[str, int]  # by the names of an outcome's counts

    def stored(self) -> bytes:
        return pack([self.schedule.stored(), asdict(self.layout), self.entries, self.skipped])

    @classmethod
    def of_stored(cls, stored: bytes) -> "Plan":
        schedule, layout, entries, skipped = unpack(stored)
        return cls(
            Schedule.of_stored(schedule), Layout(**layout), [Entry(*each) for each in entries], skipped
        )

    def items(self) -> Iterator[Request | BadLine]:
        """One for each question that an entry asks, whatever has become of its file."""
        source = open_subjects(self.schedule)
        keys = {entry.key for entry in self.entries}
        present = {key: subject for key, subject in keyed(source.subjects()) if key in keys}

        def subjects() -> Iterator[Subject]:
            for entry in self.entries:
                if entry.key in present and source.version(present[entry.key]) == entry.version:
                    yield present[entry.key]
                else:
                    yield Subject(entry.name, entry.key, entry.label, None, 0, error=_CHANGED)

        def asked(items: Iterator[Request | BadLine]) -> Iterator[Request | BadLine]:
            for entry in self.entries:
                for question, item in zip(self.layout.answers, items, strict=False):
                    if not entry.unchanged:
                        yield item
                    elif question not in entry.unchanged:
                        yield replace(item, label=(item.label or {}) | {"unchanged": entry.unchanged})

        return asked(source.items(subjects()))


def make_plan(schedule: Schedule, done: Mapping[str, str], pause: Callable[[], None]) -> Plan:
    """Raises `HaloqError` if the source cannot be read."""
    source = open_subjects(schedule)
    if isinstance(source, FolderSource):
        paths = [file.path for file in source.subjects()]
    else:
        paths = [Path(schedule.recipe.places[0])]
    busy = being_written(paths, schedule.settle_seconds, pause)
    if busy and not isinstance(source, FolderSource):
        return Plan(schedule, source.layout(), [], {"being_written": 1})
    entries: list[Entry] = []
    have_failed: list[bool] = []
    skipped: Counter[str] = Counter()
    history, digests = History(schedule, source), question_digests(source)
    table = Path(schedule.table) if schedule.table else None
    with kept_answers(table) if table and table.parent.exists() else nullcontext() as kept:
        for key, subject in keyed(source.subjects()):
            if isinstance(subject, File) and subject.path in busy:
                skipped["being_written"] += 1
                continue
            content = history.recall(subject, done.get(key, ""))
            answered = content.answered
            if table:  # which cannot show an answer that it was never given
                answered &= kept.answered(key, content.digest) if kept else set()
            unchanged = [question for question, asked in digests.items() if asked in answered]
            if len(unchanged) == len(digests):
                skipped["unchanged"] += 1
                continue
            label = {name: value for name, value in subject.label.items() if name != "columns"}
            entries.append(Entry(key, content.version, subject.name, label, content.digest, unchanged))
            have_failed.append(content.has_failed)
    if (limit := schedule.recipe.limit) and len(entries) > limit:
        # Files that have failed go last, or they could use up the limit for ever.
        chosen = set(sorted(range(len(entries)), key=have_failed.__getitem__)[:limit])
        skipped["deferred"] = len(entries) - limit
        entries = [entry for at, entry in enumerate(entries) if at in chosen]
    return Plan(schedule, source.layout(), entries, dict(skipped))


def open_subjects(schedule: Schedule) -> QuestionSource[Any]:
    output = Path(schedule.output)
    results = output.glob(f"{schedule.name}-????????T??????Z-*")
    own = map(Path, filter(None, [*schedule.excluded, schedule.table]))
    source = replace(schedule.recipe, limit=None).open([output, *results, *own])
    return source if isinstance(source, QuestionSource) else _Lines(source)


def questions_of(schedule: Schedule) -> Sequence[Question]:
    return schedule.recipe.questions or _WHOLE_LINE


def keyed(subjects: Iterable[Subject]) -> Iterator[tuple[str, Subject]]:
    """Equal rows each get a result."""
    seen: Counter[str] = Counter()
    for subject in subjects:
        seen[subject.key] += 1
        yield f"{seen[subject.key]}:{subject.key}", subject


@dataclass(frozen=True)
class _Line(Subject):
    item: Request | BadLine


class _Lines(QuestionSource[_Line]):
    """JSONL, in which each line is a subject and its own question."""

    def __init__(self, lines: Source) -> None:
        super().__init__(_WHOLE_LINE, Asking(), None)
        self._lines = lines

    def subjects(self) -> Iterator[_Line]:
        for item in self._lines:
            key, name = item.digest if isinstance(item, Request) else "bad", item.custom_id or ""
            yield _Line(name, key, {"custom_id": name}, item.line, 0, item)

    def layout(self) -> Layout:
        return Layout()

    def _requests(self, subject: _Line) -> list[Request | BadLine]:
        return [subject.item]

    def content_digest(self, subject: _Line) -> str:
        return subject.key
