"""What the worker and its engine child say to each other. The child first gets a `Load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from haloq.api.store.records import PackedRequest
from haloq.api.wire.deltas import Delta
from haloq.api.wire.results import Result
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.settings import EngineSettings


@dataclass(frozen=True)
class Load:
    settings: EngineSettings
    model_name: str


@dataclass(frozen=True)
class Assignment:
    ticket: str
    packed: PackedRequest
    submitted_at: float
    part_answers: Mapping[str, str]  # of a long document, from an earlier attempt


@dataclass(frozen=True)
class Work:
    """All of these are submitted before the next step, so that they can share a sweep and their prefix."""

    assignments: list[Assignment]


@dataclass(frozen=True)
class Cancel:
    tickets: list[str]


@dataclass(frozen=True)
class Stop:
    """Save a checkpoint, and exit with status 0."""


@dataclass(frozen=True)
class Identified:
    """Before the weights are loaded."""

    fingerprint: str


@dataclass(frozen=True)
class Ready:
    info: EngineInfo


@dataclass(frozen=True)
class Failed:
    """The child's last word: why it could not load, or cannot go on."""

    message: str
    may_pass: bool = False  # such as memory or a GPU that someone else has now


@dataclass(frozen=True)
class Answer:
    ticket: str
    result: Result
    needed_context: int | None = None  # set if a worker with a larger context could do better


@dataclass(frozen=True)
class Report:
    """Also the sign of life: it comes from the thread that computes."""

    counters: Counters
    received: int  # assignments so far
    waiting: int  # of those, how many the engine has not begun
    answers: list[Answer]
    part_answers: Sequence[tuple[str, str, str]] = ()  # the ticket, the name of a part, and its answer
    deltas: Sequence[tuple[str, Sequence[Delta]]] = ()  # of streamed live calls, by ticket
    # Of each prompt that is not yet read, by ticket: the tokens that are done, and all of them.
    prompts: Mapping[str, tuple[int, int]] = field(default_factory=dict)


ToEngine = Load | Work | Cancel | Stop
FromEngine = Identified | Ready | Failed | Report
