"""Turns what the user gave as `--model` into a local GGUF file.

The hub's client and NumPy are imported only for a model that is not yet cached.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from haloq.worker.errors import ModelError
from haloq.worker.files.folders import cache_folder
from haloq.worker.files.gguf import GgufFile, open_gguf
from haloq.worker.files.held import HeldFiles
from haloq.worker.files.locks import taking_turns
from haloq.worker.files.parts import (
    is_companion,
    model_paths,
    models_among,
    part_names,
    part_paths,
    piece_names,
)

if TYPE_CHECKING:
    from haloq.worker.files.repository import Repository

# Raise this when the conversion writes something else, or the cache's layout changes.
_CACHE_VERSION = 1
_HUB_NAME = re.compile(r"hf:(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+?))?/?", re.ASCII)
_CHECKPOINT_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "model.safetensors.index.json",
)
Check = Callable[[GgufFile], None] | None


def resolve_model(name: str | Path, weights: bool = True, check: Check = None) -> Path:
    """`name` is a GGUF file, a folder with one model in it, or hf:OWNER/REPO[/FILE].

    Without `weights` none are downloaded or converted, and the result may end after its header. `check` sees
    the header of a file before it is downloaded, and may refuse it.
    """
    try:
        if str(name).startswith("hf:"):
            return _resolve_hub_name(str(name), weights, check)
        path = Path(name).expanduser().absolute()
        if not path.exists() and not (path := _in_pieces(path)).exists():
            raise ModelError(f"The model {path} does not exist. Name a GGUF file, or hf:OWNER/REPO[/FILE].")
        return _resolve_folder(path, weights) if path.is_dir() else path
    except OSError as error:
        raise ModelError(f"Cannot prepare the model {name}: {error}.") from None


def _in_pieces(path: Path) -> Path:
    """Publishers name a file that they have cut by the name of the whole."""
    first = part_paths(path)[0]
    return first if first.name.startswith(path.name) else path


def _resolve_folder(folder: Path, weights: bool) -> Path:
    files = sorted(path.name for path in folder.iterdir() if path.is_file())
    if file := _choose_gguf(str(folder), files):
        return folder / file
    sources = [folder / file for file in files if file in _CHECKPOINT_FILES or file.endswith(".safetensors")]
    identity = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sources])
    held = HeldFiles(sources)

    def convert(entry: Path) -> Path:
        path = _convert(folder, entry, folder.name, weights)
        held.require_in_place()
        return path

    return _made_once(folder.name, identity, weights, convert)


def _resolve_hub_name(name: str, weights: bool, check: Check) -> Path:
    match = _HUB_NAME.fullmatch(name)
    if not match:
        raise ModelError(f"{name!r} is not of the form hf:OWNER/REPO or hf:OWNER/REPO/FILE.")
    repository, file = match["repository"], match["file"]
    return _made_once(
        repository.split("/")[1],
        f"{repository}/{file or ''}",
        weights,
        lambda entry: _fetch(repository, file, entry, weights, check),
    )


def _made_once(label: str, identity: str, weights: bool, make: Callable[[Path], Path]) -> Path:
    """`make` gets a folder of its own. A link to its result appears there when all is complete."""
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    entry = cache_folder() / f"models-v{_CACHE_VERSION}" / f"{label}-{digest[:12]}"
    kinds = ("whole",) if weights else ("whole", "header")

    def finished() -> Path | None:
        for kind in kinds:
            if (link := entry / f"{kind}.link").is_symlink():
                path = entry / link.readlink()
                if path.is_file() if kind == "header" else all(map(Path.is_file, model_paths(path))):
                    return path
        return None

    if path := finished():
        return path
    folder = entry / kinds[-1]
    folder.mkdir(parents=True, exist_ok=True)
    with taking_turns(folder.with_suffix(".lock"), f"prepares {label}"):
        if path := finished():
            return path
        link = folder.with_suffix(".link")
        link.unlink(missing_ok=True)
        path = make(folder)
        link.symlink_to(path.relative_to(entry) if path.is_relative_to(entry) else path)
        return path


def _fetch(repository_name: str, file: str | None, folder: Path, weights: bool, check: Check) -> Path:
    from haloq.worker.files.repository import Repository

    repository = Repository(repository_name)
    if file := file or _choose_gguf(f"hf:{repository_name}", repository.files):
        return _fetch_gguf(repository, file, folder, weights, check)
    return _fetch_checkpoint(repository, folder, weights)


def _fetch_gguf(repository: "Repository", file: str, folder: Path, weights: bool, check: Check) -> Path:
    name = f"hf:{repository.name}"
    parts = [piece_names(part, repository.files) for part in part_names(file, repository.files)]
    files = [piece for pieces in parts for piece in pieces]
    for each in files:
        if each not in repository.files or ".gguf" not in Path(each).suffixes:
            raise ModelError(
                f"{name} has no GGUF file {each}. {_offer(name, models_among(repository.files))}"
            )
    if not all(map(repository.has_downloaded, files)):
        headers = [folder / Path(pieces[0]).name for pieces in parts]
        for pieces, header in zip(parts, headers, strict=True):
            header.write_bytes(repository.download_header(pieces))
        if not weights:
            return headers[0]
        if check:
            check(open_gguf(headers[0], header_only=True))
        for header in headers:
            header.unlink()
    return repository.download_weights(files)[0]


def _fetch_checkpoint(repository: "Repository", folder: Path, weights: bool) -> Path:
    from haloq.worker.files.conversion.checkpoint import shard_names
    from haloq.worker.files.download import require_room

    files = [file for file in _CHECKPOINT_FILES if file in repository.files]
    paths = [repository.download_small(file) for file in files]
    checkpoint, label = paths[0].parent, repository.name.split("/")[1]
    header = _convert(checkpoint, folder, label, weights=False)  # this too refuses before the download
    if not weights:
        return header
    converted_bytes = sum(tensor.nbytes for tensor in open_gguf(header, header_only=True).tensors.values())
    header.unlink()
    require_room(folder, converted_bytes, f"The conversion of {label}", "HALOQ_CACHE")
    repository.download_weights(shard_names(checkpoint))
    return _convert(checkpoint, folder, label, weights=True)


def _convert(checkpoint: Path, folder: Path, label: str, weights: bool) -> Path:
    from haloq.worker.files.conversion.convert import convert

    target = folder / f"{label}-Q8_0.gguf"
    convert(checkpoint, target, label, header_only=not weights)
    return target


def _choose_gguf(name: str, files: Sequence[str]) -> str | None:
    """The only GGUF model among `files`, or None for a checkpoint that is to be converted."""
    models = models_among(files)
    is_checkpoint = "config.json" in files and any(file.endswith(".safetensors") for file in files)
    if len(models) == 1 and not (is_checkpoint and is_companion(models[0])):
        return models[0]
    if is_checkpoint:
        return None
    if models:
        raise ModelError(f"{name} holds {len(models)} models. {_offer(name, models)}")
    raise ModelError(f"{name} holds neither a GGUF model nor safetensors with a config.json.")


def _offer(name: str, models: Sequence[str]) -> str:
    if not models:
        return f"Name just {name} to convert its safetensors."
    return "Name one of these: " + ", ".join(f"{name}/{model}" for model in models)
