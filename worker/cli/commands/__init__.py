"""One module for each group of commands. Each has a Typer `app`, and imports what is slow when it is run."""

import importlib
from typing import Annotated, Any

import typer

# In the order of `haloq --help`.
_MODULES = (
    "run",
    "check",
    "grade",
    "read",
    "plan",
    "batches",
    "worker",
    "pausing",
    "serve",
    "schedule",
    "doctor",
    "bench",
    "score",
    "logits",
)


def all_commands(only: str | None = None) -> Any:
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for name in [only] if only else _MODULES:
        app.add_typer(importlib.import_module(f"{__name__}.{name}").app)
    return typer.main.get_command(app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"haloq {version('haloq')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Batch inference for models larger than memory."""
