"""What the file of an image encoder must hold, and whether it goes with a text model."""

import logging
from collections.abc import Callable
from pathlib import Path

from haloq.worker.files.gguf import GgufFile, open_gguf
from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.keys import Keys
from haloq.worker.files.layouts.vision.base import VisionLayout
from haloq.worker.files.layouts.vision.deepseek import DeepseekVision, read_deepseek_vision
from haloq.worker.files.layouts.vision.smolvlm import SmolVision, read_smol_vision

__all__ = [
    "AnyVision",
    "DeepseekVision",
    "SmolVision",
    "VisionLayout",
    "companion_path",
    "is_encoder",
    "open_vision",
    "read_vision",
    "warn_of_other_revision",
]

AnyVision = DeepseekVision | SmolVision
_READERS: dict[str, Callable[[Keys], AnyVision]] = {
    DeepseekVision.architecture: read_deepseek_vision,
    SmolVision.architecture: read_smol_vision,
}
_log = logging.getLogger(__name__)


def is_encoder(gguf: GgufFile) -> bool:
    return gguf.architecture in _READERS


def companion_path(model: Path) -> Path:
    """Where a model's encoder is found without `--vision`. The name is llama.cpp's."""
    return model.with_name(f"mmproj-{model.name}")


def open_vision(model: GgufFile, named: Path | None, header_only: bool = False) -> GgufFile | None:
    """The file that `--vision` names, else the model's companion, if it has one."""
    path = named or companion_path(model.path)
    may_see = model.architecture in (DeepseekVision.text_architecture, SmolVision.text_architecture)
    return open_gguf(path, header_only) if named or (may_see and path.exists()) else None


def read_vision(gguf: GgufFile, model: Layout | None = None) -> AnyVision:
    """Needs only headers. Refuses what haloq would not compute correctly, or `model` cannot use."""
    if not is_encoder(gguf):
        raise gguf.error(f"--vision takes an image encoder, but this is a {gguf.architecture!r} file")
    layout = _READERS[gguf.architecture](Keys(gguf)).with_tensors_of(gguf)
    if model:
        for misfit in layout.misfits(model):
            name = model.tensors["token_embd"].path.name
            raise gguf.error(f"this image encoder does not go with {name}: {misfit}")
    return layout


def warn_of_other_revision(gguf: GgufFile, model: GgufFile) -> None:
    ours, theirs = (each.text("general.source.revision", "") for each in (gguf, model))
    if ours and theirs and ours != theirs:
        _log.warning("%s is from the checkpoint %s, but the model is from %s.", gguf.path, ours, theirs)
