"""What decides an answer's bits besides the request: the model, build, back end and arithmetic."""

import hashlib
import importlib.util
from functools import cache
from pathlib import Path

import haloq.api.wire
import haloq.worker
from haloq.native import BUILD
from haloq.worker.devices.choice import choose_backend
from haloq.worker.files.gguf import WHOLE_DIGEST_BYTES, GgufFile, open_gguf
from haloq.worker.files.layouts.vision import companion_path, open_vision
from haloq.worker.files.parts import model_paths
from haloq.worker.settings import EngineSettings

_FOLDERS = ("frontend", "engine", "models", "layers", "memory", "files")
# Those that make tokens, masks, pixels and tables, with their modules.
_LIBRARIES = {
    "gguf": "gguf",
    "jinja2": "jinja2",
    "llguidance": "llguidance",
    "numpy": "numpy",
    "pillow": "PIL",
    "pillow_heif": "pillow_heif",
    "tokenizers": "tokenizers",
}


def fingerprint(settings: EngineSettings) -> str:
    """Loads no weights."""
    gguf = open_gguf(settings.model)
    return fingerprint_of(
        gguf.digest(), open_vision(gguf, settings.vision), choose_backend(settings).arithmetic, settings.exact
    )


def fingerprint_of(model_digest: str, vision: GgufFile | None, backend: str, exact: bool) -> str:
    parts = (model_digest, vision and vision.digest(), BUILD, _source_digest(), backend, exact)
    return "fp_" + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def weight_files(settings: EngineSettings) -> list[Path]:
    """Every piece of the model and of its image encoder."""
    parts = model_paths(Path(settings.model))
    encoder = Path(settings.vision or companion_path(parts[0]))
    return [path for path in (*parts, *model_paths(encoder)) if path.exists()]


def file_times(settings: EngineSettings) -> list[int]:
    """When each file of weights was written."""
    return [path.stat().st_mtime_ns for path in weight_files(settings)]


def file_versions(settings: EngineSettings) -> list[int]:
    """For whatever outlasts the engine. These stand for the weights that a fingerprint only samples."""
    statuses = [path.stat() for path in weight_files(settings)]
    is_sampled = sum(status.st_size for status in statuses) > WHOLE_DIGEST_BYTES
    # A writer can put the time of modification back, but not the time of change.
    return [status.st_ctime_ns if is_sampled else status.st_mtime_ns for status in statuses]


@cache
def _source_digest() -> str:
    """Of the code and data that lie between a request and its answer, and the libraries' versions."""
    hasher = hashlib.sha256(repr([_version(name) for name in _LIBRARIES]).encode())
    worker, wire = (Path(package.__file__ or "").parent for package in (haloq.worker, haloq.api.wire))
    for folder in (wire, *(worker / name for name in _FOLDERS)):
        for path in sorted(path for path in folder.rglob("*") if "__pycache__" not in path.parts):
            if path.is_file():
                hasher.update(hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()


def _version(library: str) -> str | None:
    """From the name of its folder, since parsing its metadata would delay every start."""
    spec = importlib.util.find_spec(_LIBRARIES[library])
    folders = Path(spec.origin).parents[1].glob(f"{library}-*.dist-info") if spec and spec.origin else ()
    return max((folder.name for folder in folders), default=None)
