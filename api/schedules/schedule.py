"""A schedule and its firings. Times are Unix seconds by Redis's clock."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from haloq.api.schedules.timetable import Timetable
from haloq.api.sources.outputs import Format
from haloq.api.sources.recipe import Recipe
from haloq.api.wire.errors import NewerFormatError

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Schedule:
    """Paths are absolute, and those of the scheduler's machine."""

    name: str
    recipe: Recipe
    timetable: Timetable
    output: str
    format: Format = "jsonl"  # of each firing's file
    excluded: list[str] = field(default_factory=list)
    host: str | None = None  # any scheduler may fire it, if none is named
    priority: int = 0
    settle_seconds: float = 5.0
    table: str | None = None  # the file with all current answers
    format_1_recipe: Recipe | None = None  # the last one in that format, which its history of files refers to

    def stored(self) -> str:
        return json.dumps({"version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def of_stored(cls, text: str | bytes) -> "Schedule":
        fields = json.loads(text)
        if (version := fields.pop("version")) > FORMAT_VERSION:
            raise NewerFormatError(f"the schedule {fields.get('name')}", version, FORMAT_VERSION)
        if version == 1:
            fields |= {
                "format": "csv" if fields.pop("as_csv") else "jsonl",
                "format_1_recipe": fields["recipe"],
            }
        if earlier := fields["format_1_recipe"]:
            fields["format_1_recipe"] = Recipe.of_fields(earlier)
        parts = {"recipe": Recipe.of_fields(fields["recipe"]), "timetable": Timetable(**fields["timetable"])}
        return cls(**fields | parts)


@dataclass(frozen=True)
class Outcome:
    """The counts are of files, or of rows or lines."""

    status: Literal["completed", "cancelled", "failed"]
    error: str | None = None  # why the firing failed as a whole
    succeeded: int = 0
    failed: int = 0
    unchanged: int = 0
    being_written: int = 0
    deferred: int = 0  # past the limit
    batch_id: str | None = None
    output: str | None = None

    def __str__(self) -> str:
        if self.error:
            return f"failed: {self.error}"
        counts = {
            "succeeded": self.succeeded,
            "failed": self.failed,
            "unchanged": self.unchanged,
            "still being written": self.being_written,
            "left for later": self.deferred,
        }
        told = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "no files"
        return f"{self.status}: {told}" + (f". Results: {self.output}" if self.output else "")


@dataclass(frozen=True)
class Firing:
    number: int
    due: int
    manual: bool = False
    missed: int = 0  # other due times that it stands for
    outcome: Outcome | None = None

    @classmethod
    def of_stored(cls, text: bytes) -> "Firing":
        fields = json.loads(text)
        return cls(**fields | {"outcome": Outcome(**fields["outcome"]) if fields.get("outcome") else None})


@dataclass(frozen=True)
class ScheduleState:
    schedule: Schedule
    id: str  # differs from that of a removed schedule of the same name
    next_due: int
    next_due_set_at: float
    unfinished: list[Firing]  # the first may be running; another waits for it
    finished: list[Firing]  # the latest first
    problem: str | None  # what holds the running firing up

    def batch_key(self, firing: Firing) -> str:
        return f"schedule {self.id} {firing.number}"


@dataclass(frozen=True)
class ScheduleTotals:
    firings: int
    missed: int
    failed: int
    overdue_seconds: float  # since the earliest due time that no scheduler has fired
