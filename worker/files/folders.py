"""Where haloq keeps its files.

Not platformdirs: these places are the same on every system, and its import would add 7 ms to every start.
"""

import os
from pathlib import Path


def home_folder() -> Path:
    """Queue data and checkpoints."""
    return _folder("HALOQ_HOME", "XDG_DATA_HOME", ".local/share")


def results_folder() -> Path:
    """Results that outgrew Redis."""
    return home_folder() / "results"


def cache_folder() -> Path:
    """Converted models, and whatever else can be made again."""
    return _folder("HALOQ_CACHE", "XDG_CACHE_HOME", ".cache")


def settings_file() -> Path | None:
    if chosen := os.environ.get("HALOQ_CONFIG"):
        return Path(chosen).expanduser()
    usual = _xdg_folder("XDG_CONFIG_HOME", ".config") / "config.toml"
    return usual if usual.is_file() else None


def _folder(variable: str, xdg_variable: str, under_home: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser().absolute()
    return _xdg_folder(xdg_variable, under_home)


def _xdg_folder(xdg_variable: str, under_home: str) -> Path:
    return Path(os.environ.get(xdg_variable) or Path.home() / under_home) / "haloq"


def box_address_file() -> Path:
    return home_folder() / "server" / "address"


def box_redis_url() -> str | None:
    """That of the embedded Redis of a running `haloq serve`."""
    try:
        return box_address_file().read_text()
    except OSError:
        return None
