"""Where haloq keeps its files."""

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


def _folder(variable: str, xdg_variable: str, under_home: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get(xdg_variable) or Path.home() / under_home) / "haloq"


def box_address_file() -> Path:
    return home_folder() / "server" / "address"


def box_redis_url() -> str | None:
    """That of the embedded Redis of a running `haloq serve`."""
    try:
        return box_address_file().read_text()
    except OSError:
        return None
