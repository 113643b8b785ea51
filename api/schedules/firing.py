"""Carries out one firing. Each step may be repeated, so the next scheduler can start at the top."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from haloq.api.schedules.plan import FAILED, Plan, make_plan
from haloq.api.schedules.schedule import Firing, Outcome
from haloq.api.schedules.store import Charge, NotInChargeError
from haloq.api.sources.feeding import BatchEndedError, Window
from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_of, format_writer
from haloq.api.sources.submission import submit_items
from haloq.api.store.batches import Batches
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.status import Batch

KEEP_SECONDS = 7 * 86400  # the results are in a file by then
_VERSIONS_PER_CALL = 1000


def carry_out(charge: Charge, pause: Callable[[], None]) -> Outcome:
    """Once work has begun, an error is raised and the firing stays: trying again later loses nothing."""
    stored = charge.stored_plan()
    if stored is None:
        try:
            plan = make_plan(charge.state.schedule, charge.done_versions(), pause)
            # Only now, and never later: creating it could bring back a missing source that it lies in.
            _create_output(Path(charge.state.schedule.output))
        except (StoreError, NotInChargeError):
            raise
        except HaloqError as error:
            return Outcome("failed", str(error).encode(errors="backslashreplace").decode())
        stored = plan.stored()
    plan = Plan.of_stored(charge.keep_plan(stored))
    if not plan.entries:
        return Outcome("completed", **plan.skipped)  # type: ignore[arg-type]
    batches = Batches(charge.schedules.connection)
    batch = _run_batch(charge, plan, batches, pause)
    path = _output_path(plan, charge.firing)
    _write_atomically(path, plan.layout, batches.results(batch.id))
    succeeded = _mark_done(charge, plan, batches.results(batch.id))
    batches.free_finished(batch.id)  # the next firing reads failed files again
    return Outcome(
        "completed" if batch.status == "completed" else "cancelled",
        None,
        succeeded,
        len(plan.entries) - succeeded,
        batch_id=batch.id,
        output=str(path).encode(errors="backslashreplace").decode(),
        **plan.skipped,
    )


def _run_batch(charge: Charge, plan: Plan, batches: Batches, pause: Callable[[], None]) -> Batch:
    batch_id = batches.create(
        charge.state.batch_key(charge.firing),
        priority=plan.schedule.priority,
        keep_seconds=KEEP_SECONDS,
        metadata={"schedule": plan.schedule.name},
        source_name=f"schedule {plan.schedule.name}",
        origin={"layout": asdict(plan.layout)},
    )
    batch = batches.status(batch_id)
    items = None if batch.sealed or batch.finished else plan.items()
    charge.report(None)
    if items is not None:
        with suppress(BatchEndedError):
            submit_items(batches, batch_id, items, Window(pause, note=charge.report))
        charge.report(None)
    while not (batch := batches.status(batch_id)).finished:
        pause()
    return batch


def _output_path(plan: Plan, firing: Firing) -> Path:
    schedule, due = plan.schedule, datetime.fromtimestamp(firing.due, UTC)
    suffix = "csv" if schedule.as_csv else "jsonl"
    return Path(schedule.output) / f"{schedule.name}-{due:%Y%m%dT%H%M%SZ}-{firing.number}.{suffix}"


def _create_output(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HaloqError(f"cannot create the output folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise HaloqError(f"the output folder {folder} is read-only")


def _write_atomically(path: Path, layout: Layout, results: Iterable[Result]) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            with format_writer(file, layout, format_of(path.name)) as write:
                for result in results:
                    write(result)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise HaloqError(f"cannot write to the output folder {path.parent}: {error.strerror}") from None
    finally:
        for leftover in path.parent.glob(f".{path.name}.*"):  # of a crash too
            leftover.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _mark_done(charge: Charge, plan: Plan, results: Iterator[Result]) -> int:
    """Returns how many files have all their answers."""
    versions: dict[str, str] = {}
    succeeded = 0
    for entry in plan.entries:
        own = [next(results, None) for _ in plan.layout.answers]
        answered = all(result and result.body for result in own)
        versions[entry.key] = entry.version if answered else FAILED
        succeeded += answered
        if len(versions) == _VERSIONS_PER_CALL:
            charge.mark_done(versions)
            versions = {}
    charge.mark_done(versions)
    return succeeded
