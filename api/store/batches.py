"""The submitter's side of the store."""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from haloq.api.store import records
from haloq.api.store.connection import Connection
from haloq.api.store.routes import meaning_of_queue
from haloq.api.store.spool_file import SpoolFile
from haloq.api.wire.errors import HaloqError, IncompleteError, NotFoundError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.status import Batch, Counts, Prefill, Queue, Refusal, ResultKind

KEEP_SECONDS = 30 * 86400
PRIORITIES = range(-100, 101)
LONGEST_LABEL = 200
_LONGEST_SOURCE = 1000
_PAGE, _PAGE_BYTES = 256, 2**19
_BATCH_ID = re.compile(r"batch_[0-9a-f]{24}")

_StoredLine = tuple[int, bytes | None, bytes | None]  # its position, its result and its request


@dataclass(frozen=True)
class Line:
    """Ready to be stored: a request with its route, or a result if the line failed before the queue."""

    record: bytes
    payloads: Mapping[str, bytes]
    route: dict[str, Any] | None = None
    tally: dict[str, int] | None = None


class Batches:
    def __init__(self, connection: Connection, spool_folder: Path | None = None) -> None:
        """Results that outgrew Redis are found in `spool_folder` too."""
        self.connection, self.spool_folder = connection, spool_folder

    def spool_path(self, batch_id: str) -> Path | None:
        return self.spool_folder and self.spool_folder / f"{_checked(batch_id)}.sqlite"

    def create(
        self,
        key: str | None = None,
        *,
        reuse_seconds: float | None = None,
        priority: int = 0,
        keep_seconds: float = KEEP_SECONDS,
        window_seconds: float | None = None,
        metadata: Mapping[str, str] | None = None,
        origin: Mapping[str, Any] | None = None,
        submitted_at: float | None = None,
        quiet: bool = False,
        label: str | None = None,
        source_name: str | None = None,
    ) -> str:
        """Returns the id of an empty batch, or of the one that was already created for `key`.

        With `reuse_seconds`, that one counts only if it is younger, and was not ended early.
        No webhook hears of the end of a `quiet` one.
        """
        if priority not in PRIORITIES:
            raise HaloqError(f"a priority is a whole number from -100 to 100, not {priority}")
        check_keep_seconds(keep_seconds)
        if label is not None and not (isinstance(label, str) and len(label) <= LONGEST_LABEL):
            raise HaloqError(f"a label is text of at most {LONGEST_LABEL} characters")
        details = {"metadata": dict(metadata or {}), "origin": dict(origin or {})}
        batch_id = f"batch_{secrets.token_hex(12)}"
        created: bytes = self.connection.run(
            "create",
            batch=batch_id,
            key=_key_digest(batch_id if key is None else key),
            reuse_seconds=reuse_seconds,
            priority=priority,
            keep_seconds=math.ceil(keep_seconds),
            window_seconds=window_seconds,
            submitted_at=submitted_at,
            quiet=quiet,
            details=json.dumps(
                details | {"label": label, "source": source_name and source_name[:_LONGEST_SOURCE]}
            ),
        )
        return created.decode()

    def find(self, key: str) -> str | None:
        with self.connection.commands() as redis:
            batch_id: bytes | None = redis.get(f"haloq:key:{_key_digest(key)}")
        return batch_id.decode() if batch_id else None

    def forget_key(self, batch_id: str) -> None:
        self.connection.run("forget_key", batch=_checked(batch_id))

    def append(self, batch_id: str, first: int, lines: Sequence[Line]) -> bool:
        """Adds lines from position `first` on, each only once. False if the batch has ended."""
        payloads = {digest: payload for line in lines for digest, payload in line.payloads.items()}
        total = self.connection.run(
            "append",
            [*(line.record for line in lines), *payloads.values()],
            batch=_checked(batch_id),
            first=first,
            lines=[{"route": line.route} if line.route else {"tally": line.tally} for line in lines],
            payloads={digest: number for number, digest in enumerate(payloads, start=1)},
        )
        if total is not None and total < first:
            raise HaloqError(f"Redis has lost the last lines of {batch_id}: submit again to restore them")
        return total is not None

    def start(self, batch_id: str, *, seal: bool) -> None:
        """Lets workers at the batch. It can complete only once it is sealed."""
        self.connection.run("start", batch=_checked(batch_id), seal=seal)

    def stop(self, batch_id: str, status: Literal["cancelled", "expired"]) -> None:
        self.connection.run("stop", batch=_checked(batch_id), status=status)

    def refuse(self, batch_id: str, refusal: Refusal) -> None:
        """Fails a batch that has not started, and frees its lines."""
        failure = json.dumps(asdict(refusal))
        self.connection.run("stop", batch=_checked(batch_id), status="failed", failure=failure)

    def delete(self, batch_id: str) -> None:
        self.connection.run("stop", batch=_checked(batch_id), status="cancelled", delete=True)
        if path := self.spool_path(batch_id):
            SpoolFile(path).remove()

    def status(self, batch_id: str) -> Batch:
        now, flat, running, queues, prefills, refusal = self.connection.run(
            "status", batch=_checked(batch_id)
        )
        if not flat:
            raise NotFoundError(f"there is no batch {batch_id}: it may have expired or been deleted")
        fields = {name.decode(): value.decode() for name, value in zip(flat[::2], flat[1::2], strict=True)}
        counts = Counts.of_tally(fields)
        details = json.loads(fields["details"])
        return Batch(
            id=batch_id,
            status=fields["status"],
            total=int(fields["total"]),
            sealed="sealed" in fields,
            retrying="retrying" in fields,
            running=running,
            counts=counts,
            queues=[
                Queue(*meaning_of_queue(name.decode()), pending + oversize, oversize, int(needed))
                for name, pending, oversize, needed in sorted(queues)
                if pending + oversize
            ],
            priority=int(fields["priority"]),
            refusal=Refusal(**json.loads(fields["failure"])) if "failure" in fields else None,
            discarded=[kind for kind in get_args(ResultKind) if f"discarded:{kind}" in fields],
            created_at=float(fields["created_at"]),
            keep_seconds=int(fields["keep_seconds"]),
            requests_per_second=_rate(fields, counts, float(now)),
            started_at=_time(fields, "started_at"),
            finished_at=_time(fields, "finished_at"),
            retried_at=_time(fields, "resumed_at"),
            deadline=_time(fields, "deadline"),
            metadata=details["metadata"],
            origin=details["origin"],
            label=details.get("label") or details["metadata"].get("label"),
            source=details.get("source"),
            prefill=Prefill.of_workers([Prefill(**json.loads(each)) for each in prefills]),
            store_problem=self.connection.describe(refusal.decode()) if refusal else None,
            moved_to=fields.get("moved_to"),
        )

    def newest_first(self, after: str | None = None) -> Iterator[Batch]:
        with self.connection.commands() as redis:
            ids = [batch_id.decode() for batch_id in redis.zrevrange("haloq:batches", 0, -1)]
        if after is not None and after not in ids:
            raise NotFoundError(f"there is no batch {after[:64]!r} to list from")
        return self.existing(ids if after is None else ids[ids.index(after) + 1 :])

    def active(self) -> Iterator[Batch]:
        with self.connection.commands() as redis:
            return self.existing(sorted(batch_id.decode() for batch_id in redis.smembers("haloq:active")))

    def are_active(self, batch_ids: Sequence[str]) -> list[bool]:
        with self.connection.commands() as redis:
            return [bool(flag) for flag in redis.smismember("haloq:active", batch_ids)]

    def results(
        self,
        batch_id: str,
        kind: ResultKind | None = None,
        spool_path: Path | None = None,
        in_full: bool = False,
    ) -> Iterator[Result]:
        """In input order. Lines that a cancel or an expiry left unfinished are failures.

        Raises `IncompleteError` after the last, if any is missing.
        """
        batch = self.status(batch_id)
        found, has_unfinished = 0, batch.finished and batch.unfinished > 0
        for page in self._pages(batch, "unanswered" if has_unfinished else None):
            for _, stored, request in _with_spooled(page, spool_path or self.spool_path(batch_id)):
                if stored:
                    result = records.unpack_result(stored, in_full)
                elif request:
                    result = _not_run(batch, request)
                else:
                    continue
                if kind is None or (result.failure is None) == (kind == "output"):
                    found += 1
                    yield result
        lines, answers = batch.total if batch.finished else batch.counts.done, batch.counts.succeeded
        expected = {None: lines, "output": answers, "errors": lines - answers}[kind]
        if found < expected:
            raise IncompleteError(
                f"{expected - found:,} of {expected:,} results of {batch_id} are missing: "
                + _why_missing(self.status(batch_id))
            )

    def results_at(self, batch: Batch, positions: Sequence[int]) -> Iterator[tuple[int, Result]]:
        """As `results`, but of chosen lines, and silent about those that have none."""
        first, requests = 0, "unanswered" if batch.finished else None
        while chosen := list(positions[first : first + _PAGE]):
            reply = self.connection.run(
                "read", batch=batch.id, positions=chosen, bytes=_PAGE_BYTES, requests=requests
            )
            if reply is None:
                raise NotFoundError(f"{batch.id} was deleted, or expired, while it was being read")
            for position, stored, request in _with_spooled(reply[1], self.spool_path(batch.id)):
                if stored:
                    yield position, records.unpack_result(stored)
                elif request:
                    yield position, _not_run(batch, request)
            first += len(reply[1])

    def peek_results(self, batch_id: str) -> dict[int, bytes]:
        """Some stored results by position, for one who keeps them elsewhere and then discards them."""
        reply = self.connection.run("read", batch=_checked(batch_id), count=_PAGE, bytes=_PAGE_BYTES)
        return {position: record for position, record, _ in (reply[1] if reply else ())}

    def claim_results(self, batch_id: str, keeper: str) -> bool:
        """Whether `keeper` was the first to ask for them."""
        first: bytes | None = self.connection.run("claim_results", batch=_checked(batch_id), keeper=keeper)
        return first == keeper.encode()

    def discard(self, batch_id: str, positions: Sequence[int], moved_to: str | None = None) -> None:
        """Frees finished lines. The batch's counts still include them."""
        if positions:
            self.connection.run(
                "discard", batch=_checked(batch_id), requests=list(positions), moved_to=moved_to
            )

    def discard_all(self, batch: Batch, kind: ResultKind) -> None:
        """Frees the answers of a finished batch, or all its other lines."""
        path = self.spool_path(batch.id)
        for page in self._pages(batch):
            lines = _with_spooled(page, path)
            answered = {at for at, stored, _ in lines if stored and records.unpack_result(stored).body}
            self.discard(
                batch.id, chosen := [at for at, *_ in page if (at in answered) == (kind == "output")]
            )
            if path and (file := SpoolFile(path)).exists():
                with closing(file):
                    file.drop(chosen)
        self.connection.run("discard", batch=batch.id, requests=[], kind=kind)

    def free_finished(self, batch_id: str) -> int:
        """Frees the documents and images that finished lines keep for a retry. Says for how many lines."""
        cursor, total = None, 0
        while cursor != "0":
            reply, freed = self.connection.run(
                "free_finished", batch=_checked(batch_id), cursor=cursor or "0"
            )
            cursor, total = reply.decode(), total + freed
        return total

    def retry(self, batch_id: str, max_tokens: int | None = None) -> int:
        """Requeues failed and unfinished requests, and with `max_tokens` the cut-off ones. Says how many."""
        batch = self.status(batch_id)
        if not batch.sealed:
            raise HaloqError(f"{batch_id} never received all its lines: submit its source again")
        if "errors" in batch.discarded:
            raise HaloqError(f"the failed lines of {batch_id} were deleted with its error file")
        requeued = 0
        for page in self._pages(batch, "all", may_change=True):
            lines, new_records = [], []
            for position, stored, request in page:
                result = stored and records.unpack_result(stored)
                if request and (not result or result.failure or (result.cut_off and max_tokens)):
                    sha1 = hashlib.sha1(stored).hexdigest() if stored else ""
                    tally = result.tally() if result else {}
                    lines.append({"request": position, "result_sha1": sha1, "tally": tally})
                    new_records.append(records.with_token_limit(request, max_tokens) if max_tokens else b"")
            if lines:
                requeued += self.connection.run("requeue", new_records, batch=batch_id, lines=lines)
        if not self.status(batch_id).finished:
            self.connection.run("requeue", batch=batch_id, lines=[], last=True)
        return requeued

    def _pages(
        self, batch: Batch, requests: Literal["all", "unanswered"] | None = None, may_change: bool = False
    ) -> Iterator[list[_StoredLine]]:
        """Raises if the batch goes or changes meanwhile."""
        first = 0
        while first < batch.total:
            count = min(_PAGE, batch.total - first)
            reply = self.connection.run(
                "read", batch=batch.id, first=first, count=count, bytes=_PAGE_BYTES, requests=requests
            )
            if reply is None:
                raise NotFoundError(f"{batch.id} was deleted, or expired, while it was being read")
            finished_at, page = reply
            if batch.finished and not may_change and float(finished_at or 0) != batch.finished_at:
                raise IncompleteError(f"{batch.id} was retried while it was being read: read it again")
            yield page
            first += len(page)

    def existing(self, ids: list[str]) -> Iterator[Batch]:
        for batch_id in ids:
            try:
                yield self.status(batch_id)
            except NotFoundError:
                continue  # its keys have expired, and the index has yet to forget it


def check_keep_seconds(keep_seconds: float) -> None:
    if not 1 <= keep_seconds <= 3650 * 86400:
        raise HaloqError("a finished batch is kept for between 1 second and 3650 days")


def _with_spooled(page: Iterable[_StoredLine], path: Path | None) -> Iterator[_StoredLine]:
    """Read Redis first: a result is on disk before it leaves there."""
    if not (path and (file := SpoolFile(path)).exists()):
        yield from page
        return
    with closing(file):
        for position, stored, request in page:
            yield position, stored or (None if request else file.get(position)), request


def _not_run(batch: Batch, request: bytes) -> Result:
    ended = Failure(f"batch_{batch.status}", f"not run, because the batch was {batch.status}")
    return records.unfinished_result(request, ended)


def _why_missing(batch: Batch) -> str:
    if batch.discarded:
        return f"its {' and '.join(batch.discarded)} file was deleted"
    if batch.moved_to:
        return f"they outgrew Redis, and were moved to {batch.moved_to}"
    return "it was retried, or a file of it was deleted, while it was being read"


def _time(fields: dict[str, str], name: str) -> float | None:
    return float(fields[name]) if name in fields else None


def _rate(fields: dict[str, str], counts: Counts, now: float) -> float | None:
    """Since a worker first took the batch, or since its last retry."""
    if "started_at" not in fields:
        return None
    began = max(float(fields["started_at"]), float(fields.get("resumed_at", 0)))
    seconds = float(fields.get("finished_at", now)) - began
    return max(0, counts.done - int(fields.get("done_before", 0))) / seconds if seconds > 0 else None


def _checked(batch_id: str) -> str:
    if not _BATCH_ID.fullmatch(batch_id):
        raise NotFoundError(f"there is no batch {batch_id[:64]!r}")
    return batch_id


def _key_digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
