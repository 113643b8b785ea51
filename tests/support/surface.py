"""Prints haloq's public names, one a line. It is a program, since the HTTP application starts a thread."""

import inspect
import re
import tempfile
from dataclasses import fields, is_dataclass
from importlib import resources
from pathlib import Path

import haloq.api
from haloq.api.http.app import create_app
from haloq.api.http.settings import ServerSettings
from haloq.api.store.broker import COMPLETE_TASK, WORK_TASK
from haloq.api.tasks import run_batch
from haloq.monitoring.routes import PATHS
from haloq.worker.cli.commands import all_commands


def command_names(command, path="haloq"):
    yield f"command {path}"
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            yield f"argument {path} {parameter.metavar}"
        else:
            yield from (f"flag {path} {flag}" for flag in parameter.opts + parameter.secondary_opts)
        if parameter.envvar:
            yield f"variable {parameter.envvar}"
    for name, child in getattr(command, "commands", {}).items():
        yield from command_names(child, f"{path} {name}")


def parameter_names(name, function):
    """A line for each, so that a new optional one changes no line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"parameter {name} {parameter.name}{default}{position}"


def python_names():
    for name in haloq.api.__all__:
        kind = getattr(haloq.api, name)
        if inspect.isfunction(kind):
            yield from (f"function {name}", *parameter_names(name, kind))
            continue
        yield f"class {name}({kind.__base__.__name__})"
        own = [*vars(kind), *(field.name for field in (fields(kind) if is_dataclass(kind) else ()))]
        yield from (f"attribute {name}.{member}" for member in own if not member.startswith("_"))
    yield from parameter_names("Client", haloq.api.Client)
    for name, method in vars(haloq.api.Client).items():
        if not name.startswith("_"):
            yield from parameter_names(f"Client.{name}", method)
    yield from (f"task {name}" for name in (run_batch.name, COMPLETE_TASK, WORK_TASK))
    yield from parameter_names("run_batch", run_batch.run)


def route_names():
    with tempfile.TemporaryDirectory() as empty:
        settings = ServerSettings(f"unix://{empty}/no-redis", upload_folder=Path(empty))
        paths = create_app(settings).openapi()["paths"]
    yield from (f"route {method.upper()} {path}" for path, methods in paths.items() for method in methods)
    yield from (f"route GET {path}" for path in PATHS)


def metric_names():
    folder = resources.files("haloq.monitoring")
    for file in folder.iterdir():
        if file.name.endswith(".py"):
            yield from (f"metric {name}" for name in re.findall(r'"(haloq_\w+)"', file.read_text()))
    alerts = (folder / "prometheus/alerts.yml").read_text()
    yield from (f"alert {name}" for name in re.findall(r"alert: (\w+)", alerts))


if __name__ == "__main__":
    names = {*command_names(all_commands()), *python_names(), *route_names(), *metric_names()}
    print(*sorted(names), sep="\n")
