"""`--model` and the engine options, which are the same for every command."""

import importlib.machinery
import importlib.util
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.settings import EngineSettings
from haloq.worker.units import parse_size

if TYPE_CHECKING:
    from haloq.worker.files.gguf import GgufFile


def setting(name: str, description: str, **details: Any) -> Any:
    """An option that a `HALOQ_*` variable or the settings file can also give."""
    variable = "HALOQ_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=description, **details)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[str, setting("model", "A GGUF file, a folder, or hf:OWNER/REPO[/FILE].", metavar="M")]
Vision = Annotated[
    str | None,
    setting("vision", "The model's image encoder: a GGUF file, or hf:OWNER/REPO/FILE.", metavar="FILE"),
]
Context = Annotated[
    int | None,
    setting("context", "The most tokens of a prompt and its answer. By default, all that fit.", min=2),
]


class Backend(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    HIP = "hip"
    CUDA = "cuda"


@dataclass(frozen=True)
class EngineOptions:
    """An option group: see `with_option_groups`."""

    model: Model
    vision: Vision = None
    model_copy: Annotated[
        Path | None,
        setting("model-copy", "The same file on a second disk, to read experts from both.", metavar="FILE"),
    ] = None
    backend: Annotated[Backend, setting("backend", "Where to compute.")] = Backend.AUTO
    gpu: Annotated[int, setting("gpu", "The index of the GPU.", min=0)] = 0
    context: Context = None
    max_sequences: Annotated[
        int | None, setting("max-sequences", "How many answers to write at once.", min=1)
    ] = None
    expert_cache: Annotated[
        str, setting("expert-cache", "Memory for experts, such as 92GiB.", metavar="auto|SIZE")
    ] = "auto"
    host_expert_cache: Annotated[
        str, setting("host-expert-cache", "RAM for experts, beside a discrete GPU.", metavar="auto|SIZE")
    ] = "auto"
    memory: Annotated[str | None, setting("memory", "Use at most this much RAM.", metavar="SIZE")] = None
    gpu_memory: Annotated[
        str | None, setting("gpu-memory", "Use at most this much GPU memory.", metavar="SIZE")
    ] = None
    sweep_tokens: Annotated[
        int | None, setting("sweep-tokens", "Prompt tokens that share one pass over the weights.", min=1)
    ] = None
    threads: Annotated[
        int | None, setting("threads", "CPU threads. By default, one for each core.", min=1, max=1024)
    ] = None
    exact: Annotated[bool, setting("exact", "Compute in f32 with no rounding. Slow.")] = False

    def settings(self, weights: bool = True) -> EngineSettings:
        """Downloads and converts the model if need be."""
        sizes = (self.expert_cache, self.host_expert_cache, self.memory, self.gpu_memory)
        cache, host_cache, memory, gpu_memory = (
            None if size is None or size == "auto" else parse_size(size) for size in sizes
        )
        return EngineSettings(
            model=model_path(self.model, weights),
            vision=vision_path(self.vision, weights),
            model_copies=(self.model_copy.expanduser().absolute(),) if self.model_copy else (),
            backend=self.backend.value,
            gpu=self.gpu,
            context=self.context,
            max_sequences=self.max_sequences,
            expert_cache_bytes=cache,
            host_expert_cache_bytes=host_cache,
            memory_bytes=memory,
            gpu_memory_bytes=gpu_memory,
            sweep_tokens=self.sweep_tokens,
            threads=self.threads,
            exact=self.exact,
        )


def model_path(model: str, weights: bool = True) -> Path:
    """The local file that `--model` names. Without `weights`, it may hold only a header."""
    require_engine()
    from haloq.worker.files.hub import resolve_model

    def check(header: "GgufFile") -> None:
        from haloq.worker.models.families import require_runnable

        require_runnable(header)

    return resolve_model(model, weights, check)


def vision_path(vision: str | None, weights: bool = True) -> Path | None:
    """The local file that `--vision` names. Its header is checked first, lest a whole model be downloaded."""
    if not vision:
        return None
    header = model_path(vision, weights=False)
    from haloq.worker.files.gguf import open_gguf
    from haloq.worker.files.layouts.vision import read_vision

    read_vision(open_gguf(header, header_only=True))
    return model_path(vision) if weights else header


def require_engine() -> None:
    """Call this before importing anything that a client-only install lacks."""
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    package = importlib.util.find_spec("haloq.native")  # importing it takes time, and may be impossible
    places = package.submodule_search_locations if package else None
    folders = [folder for folder in map(Path, places or []) if folder.is_dir()]
    if not any(file.name.endswith(suffixes) for folder in folders for file in folder.iterdir()):
        raise HaloqError(
            "this command needs the engine, but haloq is installed here as a client. "
            "Install it on Linux with a C++ compiler, and without HALOQ_CLIENT_ONLY"
        )
