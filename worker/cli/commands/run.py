"""`haloq run`."""

import signal
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import EngineOptions, require_engine
from haloq.worker.cli.service_options import CheckpointOptions, model_names
from haloq.worker.cli.source_options import AsCsv, SourceOptions
from haloq.worker.cli.terminal import say
from haloq.worker.units import format_duration

if TYPE_CHECKING:
    from haloq.worker.cli.progress import Progress
    from haloq.worker.service.local.attempt import RunState

app = typer.Typer()


@app.command()
@with_option_groups
def run(
    invocation: typer.Context,
    source: SourceOptions,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file for the results, or - for stdout.")
    ],
    engine: EngineOptions,
    checkpoints: CheckpointOptions,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reuse no answer of an earlier run.")] = False,
    as_csv: AsCsv = False,
) -> None:
    """Run a batch on this machine. Run again, it resumes."""
    require_engine()
    from haloq.api.sources.recipe import layout_of
    from haloq.worker.cli.output import check_output, is_stream, outlive_terminal, result_writer
    from haloq.worker.cli.progress import Progress, summary
    from haloq.worker.service.local.folder import folder_of, run_folder
    from haloq.worker.service.local.local_worker import LocalWorker
    from haloq.worker.service.local.run import run_batch

    began = time.monotonic()
    check_output(output, source.places, as_csv)
    outlive_terminal(output)
    requests = source.open(output)
    settings = checkpoints.applied_to(engine.settings())
    name = f"the results of {source.name}" if is_stream(output) else Path(output).resolve()
    # A sample is known by its source, so that a full run finds it whatever their outputs are.
    sample_name = f"a sample of {source.name}"
    name, sample = (sample_name, None) if source.limit else (name, None if fresh else folder_of(sample_name))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            run_folder(str(name), fresh) as folder,
            result_writer(output, layout_of(requests), as_csv) as write,
            Progress() as progress,
            closing(invocation.obj or LocalWorker()) as worker,  # `main` has usually started it
        ):
            show, model_name = _Display(progress).show, model_names(engine.model)[0]
            state = run_batch(requests, settings, model_name, folder, worker, write, show, sample)
    except KeyboardInterrupt:
        say("Stopped. Finished answers are kept: run the same command to resume.")
        raise typer.Exit(130) from None
    counts = state.counts
    outcome, *details = summary(counts, state.total, state.examples)
    reused = f" ({state.reused:,} reused from an earlier run)" if state.reused else ""
    say("\n".join([f"{outcome}{reused}, in {format_duration(time.monotonic() - began)}", *details]))
    if not state.computed + state.reused:
        unit = "file or row" if source.prompt or source.questions else "line"
        raise HaloqError(f"no {unit} of {source.places[0]} can be made into a request")
    raise typer.Exit(1 if counts.failed else 0)


class _Display:
    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self._loaded_at: float | None = None

    def show(self, state: "RunState") -> None:
        counts, worker, seconds_left = state.counts, state.worker, None
        if state.is_outdated:
            self._progress.note(
                "note: the interrupted run had another model, back end or build of haloq, "
                "so its answers are computed again"
            )
        if state.reused and worker:
            self._progress.note(f"resuming: {state.reused:,} answers are reused", topic="resuming")
        if worker and worker.backend:
            self._loaded_at = self._loaded_at or time.monotonic()
            self._progress.note(f"{worker.names[0]}: context {worker.context:,}, on {worker.backend}")
        if worker and worker.problem:
            self._progress.note(f"warning: {worker.problem}")
        if self._loaded_at and state.computed:
            seconds_left = (time.monotonic() - self._loaded_at) / state.computed * (state.total - counts.done)
        self._progress.show(counts, state.total, [worker] if worker else [], seconds_left)
