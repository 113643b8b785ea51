"""Writes the reference pages that come from the code. Run it after you change an option or a route.

With `--check` it writes nothing, and exits with 1 if a page is out of date.
"""

import inspect
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from haloq.api.http.app import create_app
from haloq.api.http.settings import ServerSettings
from haloq.monitoring.routes import PATHS
from haloq.worker.cli.commands import all_commands
from haloq.worker.cli.options import EngineOptions
from haloq.worker.cli.service_options import CheckpointOptions, WebhookOptions
from haloq.worker.cli.source_options import SourceOptions

_REFERENCE = Path(__file__).parent / "reference"
_NOTICE = "<!-- Written by `python docs/generate.py`. Change the code, and run that again. -->"
_COMMANDS = all_commands()
_CONTEXT = typer.Context(_COMMANDS)
_GROUPS = {
    "source": SourceOptions,
    "engine": EngineOptions,
    "checkpoint": CheckpointOptions,
    "webhook": WebhookOptions,
}

_COMMANDS_INTRODUCTION = """\
This page lists every command and option, as `--help` does. An option with a variable is a
[setting](settings.md), which the settings file can give too. `haloq --version` prints the release.

Data goes to standard output, and everything else to standard error. The exit status is 0 for success, 1
if some requests or checks failed, 2 if nothing could run, and 130 after Ctrl-C. A worker that is stopped
exits with 0."""

_ROUTES_INTRODUCTION = """\
`haloq serve` answers these routes. If it has an API key, send that as `Authorization: Bearer KEY`. [The
HTTP API](http.md) gives the limits, the statuses and the differences from OpenAI's."""

_ROUTES_ENDING = """\
The server and the workers also answer {probes}, which [Monitoring](monitoring.md) describes.

`GET /` is the [web page](../guides/page.md). The routes that it calls, under `/page/` and `/static/`,
are internal."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _prose(text: str) -> str:
    """Help is plain text, in which a flag or a URL's pattern would be taken for markup."""
    literal = r"`[^`]*`|(--[\w-]+|\w+://\S*[\w/]|\w+://\.\.\.|\*\.\w+|\"[^\"]+\")"
    return re.sub(literal, lambda match: f"`{match[1]}`" if match[1] else match[0], inspect.cleandoc(text))


def _leaves(command: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield path, command
        return
    for name, child in command.commands.items():
        yield from _leaves(child, f"{path} {name}")


def _is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def _spelling(parameter: Any) -> str:
    if not _is_option(parameter):
        return f"`{parameter.metavar}`"
    flags = ", ".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return f"`{flags}`"
    return f"`{flags} {parameter.metavar or _kind_of_value(parameter)}`"


def _kind_of_value(option: Any) -> str:
    """Typer's own word for it differs between its releases."""
    shown = option.get_help_record(_CONTEXT)[0].lower().partition(option.opts[0])[2].strip(" <>[]")
    if "|" in shown:
        return shown
    return "N" if "int" in shown else "PATH" if "path" in shown else "TEXT"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.default, bool):
        return "on" if parameter.default else ""
    return "" if parameter.default is None else f"`{parameter.default}`"


def _options_table(parameters: Iterable[Any]) -> str:
    rows = [
        (_spelling(each), _prose(each.help), _default(each), f"`{each.envvar}`" if each.envvar else "")
        for each in parameters
    ]
    return _table(("Option", "Meaning", "Default", "Variable"), rows)


def commands_page() -> Iterator[str]:
    commands = dict(_leaves(_COMMANDS, "haloq"))
    yield from ("# Commands", _NOTICE, _COMMANDS_INTRODUCTION)
    groups: dict[str, list[Any]] = {}
    for path, command in commands.items():
        own, links = list(command.params), []
        for title, group in _GROUPS.items():
            names = {field.name for field in fields(group)}
            members = [each for each in own if each.name in names]
            if len(members) == len(names):
                # A command's own wording of a shared option, such as a worker's `--model`, stays with it.
                shared = {(each.name, each.help) for each in groups.setdefault(title, members)}
                own = [each for each in own if (each.name, each.help) not in shared]
                links.append(f"the [{title} options](#{title}-options)")
        arguments = [
            each.metavar if each.required else f"[{each.metavar}]"
            for each in command.params
            if not _is_option(each)
        ]
        yield from (f"## `{' '.join([path, *arguments])}`", _prose(command.help))
        if links:
            yield f"It takes {', '.join(links[:-1])}{' and ' * (len(links) > 1)}{links[-1]}."
        if own:
            yield _options_table(own)
    for title, members in groups.items():
        yield from (f"## {title.capitalize()} options", _options_table(members))


def routes_page() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as empty:
        settings = ServerSettings(f"unix://{empty}/no-redis", upload_folder=Path(empty))
        paths = create_app(settings).openapi()["paths"]
    rows = [
        (
            f"`{method.upper()} {path}`",
            route["description"],
            ", ".join(f"`{each['name']}`" for each in route.get("parameters", ()) if each["in"] == "query"),
        )
        for path, methods in paths.items()
        for method, route in methods.items()
    ]
    yield from ("# Routes", _NOTICE, _ROUTES_INTRODUCTION)
    yield _table(("Route", "What it does", "Query parameters"), rows)
    yield _ROUTES_ENDING.format(probes=", ".join(f"`GET {path}`" for path in PATHS))


def main() -> None:
    for name, blocks in (("commands.md", commands_page()), ("routes.md", routes_page())):
        page, text = _REFERENCE / name, "\n\n".join(blocks) + "\n"
        if sys.argv[1:] != ["--check"]:
            page.write_text(text, encoding="utf-8")
        elif page.read_text(encoding="utf-8") != text:
            sys.exit(f"{page} is out of date: run `python docs/generate.py`")


if __name__ == "__main__":
    main()
