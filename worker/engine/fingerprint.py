"""What decides an answer's bits besides the request: the model, build, back end and arithmetic."""

import hashlib
from functools import cache
from pathlib import Path

import haloq.worker
from haloq.native import BUILD
from haloq.worker.devices.choice import choose_backend
from haloq.worker.files.gguf import GgufFile, open_gguf
from haloq.worker.files.layouts.vision import open_vision
from haloq.worker.files.parts import model_paths
from haloq.worker.settings import EngineSettings


def fingerprint(settings: EngineSettings) -> str:
    """Loads no weights."""
    gguf = open_gguf(settings.model)
    return fingerprint_of(
        gguf.digest(), open_vision(gguf, settings.vision), choose_backend(settings).arithmetic, settings.exact
    )


def fingerprint_of(model_digest: str, vision: GgufFile | None, backend: str, exact: bool) -> str:
    parts = (model_digest, vision and vision.digest(), BUILD, _source_digest(), backend, exact)
    return "fp_" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def file_times(settings: EngineSettings) -> list[int]:
    """When each file of weights was written. A fingerprint only samples them, so these stand for the rest."""
    named = filter(None, (settings.model, settings.vision))
    parts = [part for path in map(Path, named) for part in model_paths(path)]
    return [part.stat().st_mtime_ns for part in parts if part.exists()]


@cache
def _source_digest() -> str:
    """Of the Python code that lies between a request and its answer."""
    root, hasher = Path(haloq.worker.__file__).parent, hashlib.sha256()
    for folder in ("frontend", "engine", "models", "layers", "memory", "files"):
        for path in sorted((root / folder).rglob("*.py")):
            hasher.update(path.read_bytes())
    return hasher.hexdigest()
