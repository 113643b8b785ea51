"""Carries out one firing. Each step may be repeated, so the next scheduler can start at the top."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from haloq.api.schedules.current_table import replace_table
from haloq.api.schedules.files import create_folder, write_atomically
from haloq.api.schedules.history import FAILED, question_digest, remembered
from haloq.api.schedules.kept_answers import kept_answers
from haloq.api.schedules.plan import Entry, Plan, make_plan, questions_of
from haloq.api.schedules.schedule import Firing, Outcome
from haloq.api.schedules.store import Charge, NotInChargeError
from haloq.api.sources.feeding import BatchEndedError, Window
from haloq.api.sources.submission import submit_items
from haloq.api.store.batches import Batches
from haloq.api.store.oversize import fail_oversize, fail_unserved
from haloq.api.store.spool import Spool
from haloq.api.wire.errors import FileChangedError, HaloqError, IncompleteError, StoreError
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
            create_folder(Path(plan.schedule.output))
            if plan.schedule.table:
                create_folder(Path(plan.schedule.table).parent)
        except (StoreError, NotInChargeError):
            raise
        except FileChangedError:
            return Outcome("completed", being_written=1)
        except HaloqError as error:
            return Outcome("failed", _printable(error))
        stored = plan.stored()
    plan = Plan.of_stored(charge.keep_plan(stored))
    outcome = _answer(charge, plan, pause)
    is_half_written = plan.skipped.get("being_written") and plan.layout.key != "file"
    if plan.schedule.table and not is_half_written:
        try:
            replace_table(plan.schedule, Path(plan.schedule.table))
        except HaloqError as error:  # it must not hold up the next firing, which replaces the table anyway
            problem = _printable(f"the answers are kept, but the table was not replaced: {error}")
            return replace(outcome, status="failed", error=problem)
    return outcome


def _answer(charge: Charge, plan: Plan, pause: Callable[[], None]) -> Outcome:
    if not plan.entries:
        return Outcome("completed", **plan.skipped)  # type: ignore[arg-type]
    batches = Batches(charge.schedules.connection)
    batch_id, path = _create_batch(charge, plan, batches), _output_path(plan, charge.firing)
    # Beside the output, so that another scheduler finds it.
    with closing(Spool(batches, batch_id, path.with_name(f".{batch_id}.sqlite"))) as spool:
        batch = _run_batch(charge, plan, batches, batch_id, spool, pause)
        try:
            write_atomically(path, plan.layout, spool.results())
        except IncompleteError:
            if batches.status(batch_id).finished_at == batch.finished_at:
                batches.delete(batch_id)  # they are gone for good, so the next try runs them again
                spool.remove()
            raise
        if plan.schedule.table:
            with kept_answers(Path(plan.schedule.table)) as kept:
                for entry, results in _by_entry(plan, spool.results()):
                    for asked, result in results:
                        if result:
                            kept.keep(entry.key, asked, entry.content, result)
        succeeded = _mark_done(charge, plan, spool.results())
        spool.remove()
    batches.free_finished(batch.id)  # the next firing reads failed files again
    return Outcome(
        "completed" if batch.status == "completed" else "cancelled",
        None,
        succeeded,
        len(plan.entries) - succeeded,
        batch_id=batch.id,
        output=_printable(path),
        **plan.skipped,
    )


def _create_batch(charge: Charge, plan: Plan, batches: Batches) -> str:
    return batches.create(
        charge.state.batch_key(charge.firing),
        priority=plan.schedule.priority,
        keep_seconds=KEEP_SECONDS,
        metadata={"schedule": plan.schedule.name},
        source_name=f"schedule {plan.schedule.name}",
        origin={"layout": asdict(plan.layout)},
    )


def _run_batch(
    charge: Charge, plan: Plan, batches: Batches, batch_id: str, spool: Spool, pause: Callable[[], None]
) -> Batch:
    def wait() -> None:
        # One line that no worker can take must not hold up every later firing.
        fail_oversize(batches, batch := batches.status(batch_id))
        if not plan.schedule.recipe.questions and batch.queues and charge.keeps_another_waiting():
            fail_unserved(batches, batch)  # only in JSONL does each line name its own model
        pause()
        spool.relieve()

    batch = batches.status(batch_id)
    items = None if batch.sealed or batch.finished else plan.items()
    charge.report(None)
    if items is not None:
        with suppress(BatchEndedError):
            submit_items(batches, batch_id, items, Window(wait, note=charge.report, take_results=spool.take))
        charge.report(None)
    while not (batch := batches.status(batch_id)).finished:
        wait()
    spool.relieve()
    return batch


def _output_path(plan: Plan, firing: Firing) -> Path:
    schedule, due = plan.schedule, datetime.fromtimestamp(firing.due, UTC)
    return Path(schedule.output) / f"{schedule.name}-{due:%Y%m%dT%H%M%SZ}-{firing.number}.{schedule.format}"


def _question_digests(plan: Plan) -> dict[str, str]:
    return {
        each.name: question_digest(each, plan.schedule.recipe.asking) for each in questions_of(plan.schedule)
    }


def _by_entry(
    plan: Plan, results: Iterator[Result]
) -> Iterator[tuple[Entry, list[tuple[str, Result | None]]]]:
    """With the digest and the result of each question that it asked."""
    digests = _question_digests(plan)
    for entry in plan.entries:
        yield (
            entry,
            [(asked, next(results, None)) for name, asked in digests.items() if name not in entry.unchanged],
        )


def _mark_done(charge: Charge, plan: Plan, results: Iterator[Result]) -> int:
    """Returns how many files have all their answers."""
    versions: dict[str, str] = {}
    succeeded, digests = 0, _question_digests(plan)
    for entry, own in _by_entry(plan, results):
        answered = [asked for asked, result in own if result and result.body]
        is_whole = len(answered) == len(own)
        if entry.content:
            earlier = (digests[name] for name in entry.unchanged)
            versions[entry.key] = remembered(entry.content, [*earlier, *answered], not is_whole)
        else:  # a firing that began in format 1 ends in it
            versions[entry.key] = entry.version if is_whole else FAILED
        succeeded += is_whole
        if len(versions) == _VERSIONS_PER_CALL:
            charge.mark_done(versions)
            versions = {}
    charge.mark_done(versions)
    return succeeded


def _printable(text: object) -> str:
    return str(text).encode(errors="backslashreplace").decode()
