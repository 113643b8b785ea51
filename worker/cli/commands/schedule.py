"""`haloq schedule` and `haloq scheduler`. They work in a client-only install."""

import json
import logging
import os
import signal
import socket
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from haloq.api.wire.errors import HaloqError, NewerFormatError, NotFoundError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson
from haloq.worker.cli.service_options import Priority, RedisUrl, WebhookOptions, warn_about
from haloq.worker.cli.source_options import SourceOptions
from haloq.worker.cli.terminal import printable, say
from haloq.worker.units import parse_duration

if TYPE_CHECKING:
    from haloq.api.schedules.schedule import Firing, ScheduleState
    from haloq.api.schedules.store import Schedules

app = typer.Typer()
schedule = typer.Typer(no_args_is_help=True, help="Recurring batches, which `haloq scheduler` fires.")
app.add_typer(schedule, name="schedule")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]


@schedule.command()
@with_option_groups
def add(
    name: Name,
    source: SourceOptions,
    cron: Annotated[str, typer.Option(metavar="TIMES", help='When to fire, such as "0 2 * * *".')],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="DIR", help="The folder that gets a file for each firing."),
    ],
    redis: RedisUrl,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The time zone of --cron. By default this machine's.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV and not JSONL.")] = False,
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="The results' format: jsonl (the default), csv, tsv, xlsx or parquet.",
        ),
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep one table of all current answers in this file.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="Let only this host's schedulers fire it.")
    ] = None,
    priority: Priority = 0,
    settle: Annotated[
        str, typer.Option(metavar="TIME", help="How long a file must stay the same to count as written.")
    ] = "5s",
) -> None:
    """Add a schedule, or replace the one of that name."""
    from tzlocal import get_localzone_name

    from haloq.api.schedules.plan import open_subjects
    from haloq.api.schedules.schedule import Schedule
    from haloq.api.schedules.timetable import Timetable
    from haloq.api.sources.outputs import Format
    from haloq.api.wire.source import UnreadableSourceError

    if source.places == ["-"]:
        raise HaloqError("a schedule cannot read standard input")
    if len(source.places) > 1 and any(Path(place).is_file() for place in source.places):
        raise HaloqError(
            "a list of files would never gain a new one: name a folder, or put the glob in quotes"
        )
    if Path(output).is_file():
        raise HaloqError(f"--output {output} is a file: name a folder")
    chosen = (form or ("csv" if as_csv else "jsonl")).lower()
    if chosen not in get_args(Format) or (as_csv and chosen != "csv"):
        raise HaloqError("--format is one of jsonl, csv, tsv, xlsx and parquet, and takes the place of --csv")
    if table:
        _check_table(table, source.places)
    added = Schedule(
        name,
        replace(source.recipe(), places=[_absolute(place) for place in source.places]),
        Timetable(cron, timezone or get_localzone_name() or "UTC"),
        _absolute(output),
        cast(Format, chosen),
        [str(path) for path in source.own_files()],
        host,
        priority,
        parse_duration(settle),
        _absolute(table) if table else None,
    )
    try:
        open_subjects(added)
    except UnreadableSourceError as error:  # it may be on another machine, or yet to come
        say(f"warning: {error}. A firing fails unless the scheduler can read it")
    schedules = _schedules(redis)
    warn_about(schedules.connection)
    verb = "added" if schedules.save(added) else "replaced"
    say(f"{verb} {name}: next firing {added.timetable.show(schedules.state(name).next_due)}")
    if not schedules.has_scheduler(added):
        say("note: no scheduler is running for it. Start `haloq scheduler` on the folder's host")


def _check_table(table: str, places: list[str]) -> None:
    from haloq.api.sources.outputs import format_of

    path = Path(_absolute(table))
    if format_of(table) == "jsonl" and path.suffix.lower() != ".jsonl":
        raise HaloqError(f"--table {table} must end in .xlsx, .csv, .tsv, .parquet or .jsonl")
    if path.is_dir() or any(path.resolve() == Path(_absolute(place)).resolve() for place in places):
        raise HaloqError(f"--table {table} is a folder, or the source itself: name another file")


@schedule.command("list")
def list_schedules(redis: RedisUrl, as_json: AsJson = False) -> None:
    """Show each schedule's last firing and its outcome, and the next."""
    schedules = _schedules(redis)
    states, unreadable = [], 0
    for name in schedules.names():
        try:
            states.append(schedules.state(name))
        except NotFoundError:
            continue  # removed just now
        except NewerFormatError as error:
            say(f"haloq: {error}")
            unreadable += 1
    if as_json:
        print(json.dumps([_document(state) for state in states]))
    else:
        print(printable("\n".join(_describe(state, schedules) for state in states) or "no schedules"))
    raise typer.Exit(1 if unreadable else 0)


@schedule.command()
def remove(name: Name, redis: RedisUrl) -> None:
    """Remove a schedule, and cancel its running firing. Its result files stay."""
    _schedules(redis).remove(name)


@schedule.command("run-now")
def run_now(
    name: Name,
    redis: RedisUrl,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the outcome.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Take unchanged files too.")] = False,
) -> None:
    """Fire a schedule once. If no scheduler is running, this command does the work, and so waits."""
    from haloq.api.schedules.scheduler import TICK_SECONDS, Scheduler
    from haloq.worker.cli.progress import Progress

    schedules = _schedules(redis)
    number = schedules.run_now(name, everything)
    fired = schedules.state(name).schedule
    alone = fired.host in (None, socket.gethostname()) and not schedules.has_scheduler(fired)
    say(f"{name}: firing {number} " + ("runs here, as no scheduler is running" if alone else "is queued"))
    if not (wait or alone):
        return
    progress = Progress()

    def finished() -> "Firing | None":
        state = schedules.state(name)
        for note in _obstacles(state, schedules):
            progress.note(f"note: {note}", topic=note.partition(":")[0])
        return next((firing for firing in state.finished if firing.number == number), None)

    if alone:
        Scheduler(schedules, socket.gethostname()).run(lambda: bool(finished()), only=name)
    while not (firing := finished()) or not (outcome := firing.outcome):
        time.sleep(TICK_SECONDS)
    if outcome.error:
        raise HaloqError(f"the firing failed: {outcome.error}")
    say(str(outcome))
    raise typer.Exit(1 if outcome.failed else 0)


@app.command()
@with_option_groups
def scheduler(
    redis: RedisUrl,
    webhook: WebhookOptions,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The name that `schedule add --host` matches. By default this machine's."
        ),
    ] = None,
) -> None:
    """Fire the schedules. Run it where their folders are; two may run at once."""
    from haloq.api.schedules.scheduler import Scheduler
    from haloq.worker.service.logs import start_logging

    start_logging()
    schedules, host = _schedules(redis), host or socket.gethostname()
    if sender := webhook.sender():
        sender.start(redis)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    logging.getLogger(__name__).info("firing schedules as the host %s", host)
    Scheduler(schedules, host).run(lambda: bool(signals))


def _schedules(redis_url: str) -> "Schedules":
    from haloq.api.schedules.store import Schedules
    from haloq.api.store.connection import Connection

    return Schedules(Connection(redis_url, timeout_seconds=10.0))


def _absolute(place: str) -> str:
    """Links stay, since one may point to each night's folder."""
    return os.path.abspath(Path(place).expanduser())  # noqa: PTH100


def _document(state: "ScheduleState") -> dict[str, Any]:
    """Spelled out, so that what is stored can change without it."""
    return {
        "name": state.schedule.name,
        "source": state.schedule.recipe.places,
        "output": state.schedule.output,
        "table": state.schedule.table,
        "cron": state.schedule.timetable.cron,
        "timezone": state.schedule.timetable.timezone,
        "next_due": state.next_due,
        "problem": state.problem,
        "unfinished": [asdict(firing) for firing in state.unfinished],
        "finished": [asdict(firing) for firing in state.finished],
    }


def _describe(state: "ScheduleState", schedules: "Schedules") -> str:
    timetable = state.schedule.timetable

    def when(firing: "Firing") -> str:
        details = ["run-now"] * firing.manual + [f"{firing.missed:,} missed"] * bool(firing.missed)
        return timetable.show(firing.due) + (f" ({', '.join(details)})" if details else "")

    lines = [
        f'{state.schedule.name}  "{timetable.cron}" {timetable.timezone}',
        f"  source   {', '.join(state.schedule.recipe.places)}",
        f"  output   {state.schedule.output}",
        *([f"  table    {state.schedule.table}"] if state.schedule.table else []),
        "  last     " + next((f"{when(firing)}, {firing.outcome}" for firing in state.finished), "never"),
        *(
            f"  {verb}  {when(each)}"
            for verb, each in zip(("running", "waiting"), state.unfinished, strict=False)
        ),
        f"  next     {timetable.show(state.next_due)}",
    ]
    notes = _obstacles(state, schedules)
    if not schedules.has_scheduler(state.schedule):
        notes.append("no scheduler is running for it")
    return "\n".join(lines + [f"  note     {note}" for note in notes])


def _obstacles(state: "ScheduleState", schedules: "Schedules") -> list[str]:
    from haloq.api.store.batches import Batches
    from haloq.api.store.leases import live_workers

    notes = [f"held up: {state.problem}"] if state.problem else []
    batches = Batches(schedules.connection)
    if state.unfinished and (batch_id := batches.find(state.batch_key(state.unfinished[0]))):
        batch = batches.status(batch_id)
        notes.append(f"its batch is {batch_id}: {batch.counts.done:,} of {batch.total:,} requests are done")
        notes += batch.obstacles(live_workers(schedules.connection))
    return notes
