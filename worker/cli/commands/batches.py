"""The commands for batches on a shared Redis. They work in a client-only install."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.api.wire.errors import HaloqError, IncompleteError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson
from haloq.worker.cli.service_options import Keep, Priority, RedisUrl, warn_about
from haloq.worker.cli.source_options import AsCsv, SourceOptions
from haloq.worker.cli.terminal import drop_standard_output, say
from haloq.worker.units import parse_duration

if TYPE_CHECKING:
    from haloq.api.client import Client
    from haloq.api.store.batches import Batches
    from haloq.api.store.spool import Spool
    from haloq.api.wire.status import Batch

app = typer.Typer()

BatchId = Annotated[str, typer.Argument(metavar="BATCH", help="The id that `submit` printed.")]


@app.command()
@with_option_groups
def submit(
    source: SourceOptions,
    redis: RedisUrl,
    wait: Annotated[bool, typer.Option("--wait", help="Feed the batch as it runs, and wait for it.")] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Wait, and write the results.")
    ] = None,
    priority: Priority = 0,
    key: Annotated[str | None, typer.Option(help="Make at most one batch for this name.")] = None,
    keep: Keep = "30d",
    label: Annotated[str | None, typer.Option(help="What `status` calls the batch.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reuse no answer of an earlier batch.")] = False,
    as_csv: AsCsv = False,
) -> None:
    """Queue a batch and print its id. If interrupted, run it again: it resumes."""
    from haloq.api.sources.feeding import Window
    from haloq.api.sources.submission import create_batch, feed_batch
    from haloq.worker.cli.output import STANDARD_OUTPUT, check_output, outlive_terminal
    from haloq.worker.cli.reuse import Reuse
    from haloq.worker.cli.watching import Watcher

    if output:
        check_output(output, source.places, as_csv)
        outlive_terminal(output)
    elif as_csv:
        raise HaloqError("--csv goes with --output. `haloq results --csv` can also write it later")
    requests, batches, wait = source.open(output), _batches(redis), wait or output is not None
    if not requests.measure().requests:
        raise HaloqError("the input holds no requests")
    warn_about(batches.connection)
    batch_key = key or _passing_key(batches, f"submit {requests.identity()} {priority}")
    batch = create_batch(
        batches,
        requests,
        batch_key,
        priority=priority,
        keep_seconds=parse_duration(keep),
        label=label,
        source_name=source.name,
    )
    reuse = Reuse(batches, batch, source, requests, fresh)
    spool = _spool(batches, batch.id, writes_them=bool(output)) if wait else None
    with Watcher(batches, batch.id, feeds_it=True, spool=spool) as watcher:
        take_results = spool.take if spool else None
        window = Window(watcher.pause, note=watcher.note, take_results=take_results) if wait else None
        feed = partial(feed_batch, batches, batch.id, reuse.requests, window, reuse.answer)
        if wait:
            _announce(batch.id) if output != STANDARD_OUTPUT else say(batch.id)
        feed()
        reuse.report()
        batch = watcher.until_finished(if_unsealed=feed) if wait else watcher.look()
    if output and spool:
        spool.relieve()
        try:
            _write_results(batches, batch, output, as_csv)
        except IncompleteError:
            if not key and batches.status(batch.id).moved_to:
                batches.forget_key(batch.id)  # or running it again would only find the same batch
            raise
    if wait:
        watcher.summarise(batch)
        if batch.moved_to and not output:
            say(f"the results outgrew Redis: `haloq results` on this machine finds them in {batch.moved_to}")
    else:
        refused = f", of which {batch.counts.failed:,} have failed" if batch.counts.failed else ""
        say(f"{batch.total:,} request{'' if batch.total == 1 else 's'}{refused}")
        print(batch.id, flush=True)
    if not key:
        batches.forget_key(batch.id)
    raise typer.Exit(1 if wait and (batch.status != "completed" or batch.counts.failed) else 0)


def _announce(batch_id: str) -> None:
    """The batch must be fed, whether or not anyone still listens."""
    try:
        print(batch_id, flush=True)
    except OSError as error:
        drop_standard_output()
        say(f"the id {batch_id} could not be written to standard output: {error.strerror}")


def _passing_key(batches: "Batches", key: str) -> str:
    """The content is the key only until `submit` has ended, so that the same file can be run again."""
    if earlier := batches.find(key):
        if batches.status(earlier).status in ("cancelled", "expired"):
            batches.forget_key(earlier)
        else:
            say(f"resuming {earlier}")
    return key


@app.command()
def status(
    redis: RedisUrl,
    batch_id: Annotated[
        str | None, typer.Argument(metavar="BATCH", help="A batch's id. Without it, the latest batches.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the batch until it has finished.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a batch, or the latest batches, and the workers."""
    from haloq.worker.cli.status_text import print_status
    from haloq.worker.cli.watching import Watcher

    batches = _batches(redis)
    if watch:
        for watched in [batch_id] if batch_id else [batch.id for batch in batches.active()]:
            with Watcher(batches, watched) as watcher:
                watcher.until_finished()
    print_status(batches, batch_id, as_json)


@app.command()
def results(
    batch_id: BatchId,
    redis: RedisUrl,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file for the results, or - for stdout.")
    ] = "-",
    as_csv: AsCsv = False,
) -> None:
    """Write a batch's results in input order. While it runs, those so far."""
    from haloq.worker.cli.output import check_output

    check_output(output)
    batches = _batches(redis)
    batch = batches.status(batch_id)
    written, failed = _write_results(batches, batch, output, as_csv)
    if not batch.finished:
        say(f"the batch is still running: these are {written:,} of {batch.total:,} results")
    raise typer.Exit(1 if failed or (batch.finished and not batch.sealed) else 0)


@app.command()
def cancel(batch_id: BatchId, redis: RedisUrl) -> None:
    """Stop a batch. Its finished results are kept."""
    batch = _client(redis).cancel(batch_id)
    say(f"{batch.id} is {batch.status}, with {batch.counts.done:,} of {batch.total:,} results")


@app.command()
def retry(
    batch_id: BatchId,
    redis: RedisUrl,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="A higher token limit. Answers that were cut off then run again too."),
    ] = None,
) -> None:
    """Run the failed and unfinished lines again, in the same batch."""
    client = _client(redis)
    counts = client.status(batch_id).counts
    requeued = client.retry(batch_id, max_tokens=max_tokens)
    say(f"requests queued again: {requeued:,}")
    if (left := counts.failed + (counts.cut_off if max_tokens else 0) - requeued) > 0:
        say(f"Redis holds no request for {left:,} more lines: submit their source again")
    print(batch_id)


@app.command()
def delete(batch_id: BatchId, redis: RedisUrl) -> None:
    """Remove a batch and its results from Redis."""
    batches = _batches(redis)
    batches.delete(batches.status(batch_id).id)


def _client(redis_url: str) -> "Client":
    from haloq.api.client import Client

    return Client(redis_url)


def _batches(redis_url: str) -> "Batches":
    from haloq.api.store.batches import Batches
    from haloq.api.store.connection import Connection
    from haloq.worker.files.folders import results_folder

    return Batches(Connection(redis_url), results_folder())


def _spool(batches: "Batches", batch_id: str, writes_them: bool) -> "Spool":
    from haloq.api.store.connection import SUBMISSION_SHARE
    from haloq.api.store.spool import LAST_SHARE, Spool, remove_old_spools

    remove_old_spools(batches)
    path = batches.spool_path(batch_id)
    assert path
    return Spool(batches, batch_id, path, SUBMISSION_SHARE if writes_them else LAST_SHARE)


def _write_results(batches: "Batches", batch: "Batch", output: str, as_csv: bool) -> tuple[int, int]:
    """Returns how many were written, and how many of them are failures."""
    from haloq.api.sources.layout import Layout
    from haloq.worker.cli.output import result_writer

    written = failed = 0
    with result_writer(output, Layout(**batch.origin.get("layout", {})), as_csv) as write:
        for result in batches.results(batch.id):
            write(result)
            written, failed = written + 1, failed + (result.failure is not None)
    if batch.finished and not (batch.sealed or batch.refusal):
        say(f"the batch was {batch.status} before it had all its lines: these are the first {written:,}")
    return written, failed
