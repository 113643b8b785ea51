"""The settings file. An option with a `HALOQ_*` variable is a setting: flag, then variable, then file.

Typer applies that order. pydantic-settings would add 160 ms to every start, which now takes 150.
"""

import os
from pathlib import Path
from typing import Any

from haloq.api.wire.errors import HaloqError, NewerFormatError
from haloq.worker.files.folders import box_redis_url, settings_file

FORMAT_VERSION = 1
_PREFIX = "HALOQ_"
# These have no flag, and child processes read them from the environment.
_FOLDERS = ("home", "cache")

_Values = dict[str, str | list[str]]  # as text, so that they pass the same checks as a flag's


class SettingsFile:
    def __init__(self, path: Path | None, values: _Values) -> None:
        self._path = path
        self._values = values

    def __bool__(self) -> bool:
        return bool(self._values)

    def defaults(self, command: Any) -> dict[str, Any]:
        """The `default_map` of the Typer command."""
        known = set(_FOLDERS)
        defaults = self._defaults(command, known)
        if unknown := sorted(self._values.keys() - known):
            raise HaloqError(
                f"{self._path}: `{unknown[0]}` is not a setting. These are: {', '.join(sorted(known))}"
            )
        return defaults

    def _defaults(self, command: Any, known: set[str]) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            name: self._defaults(child, known) for name, child in getattr(command, "commands", {}).items()
        }
        for option in command.params:
            if not (isinstance(option.envvar, str) and option.envvar.startswith(_PREFIX)):
                continue
            key = option.envvar.removeprefix(_PREFIX).lower().replace("_", "-")
            known.add(key)
            if (value := self._values.get(key)) is None:
                continue
            if option.multiple:
                defaults[option.name] = [value] if isinstance(value, str) else value
            elif key != "model" or isinstance(value, str):  # only a worker takes several
                defaults[option.name] = _single(key, value)
        return defaults


def read_settings_file() -> SettingsFile:
    """Also puts the folders that it names into the environment."""
    path = settings_file()
    values = _read(path) if path else {}
    for folder in _FOLDERS:
        variable, value = _PREFIX + folder.upper(), _single(folder, values.get(folder, ""))
        if value and not os.environ.get(variable):
            os.environ[variable] = value
    if url := box_redis_url():
        values.setdefault("redis", url)
    return SettingsFile(path, values)


def _read(path: Path) -> _Values:
    import tomllib

    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise HaloqError(f"cannot read the settings file {path}: {error.strerror}") from None
    except ValueError as error:
        raise HaloqError(f"the settings file {path} is not TOML in UTF-8: {error}") from None
    if str(version := document.pop("format", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise NewerFormatError(f"the settings file {path}", version, FORMAT_VERSION)
    values: _Values = {}
    for name, value in document.items():
        key = name.replace("_", "-")
        if isinstance(value, dict):
            raise HaloqError(f"{path}: settings stand at the top of the file, and not in a table [{name}]")
        if key in values:
            raise HaloqError(f"{path}: `{key}` is given twice")
        values[key] = [str(item) for item in value] if isinstance(value, list) else str(value)
    return values


def _single(key: str, value: str | list[str]) -> str:
    if isinstance(value, list):
        raise HaloqError(f"the setting `{key}` takes one value, not a list")
    return value
