"""What a model file must hold: its sizes and its tensors, checked, under one set of names."""

from collections.abc import Callable

from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.layouts.base import Layout
from haloq.worker.files.layouts.deepseek import DeepseekLayout
from haloq.worker.files.layouts.deepseek_dialects import read_deepseek
from haloq.worker.files.layouts.llama import LlamaLayout, read_llama

__all__ = ["AnyLayout", "DeepseekLayout", "Layout", "LlamaLayout", "read_layout"]

AnyLayout = LlamaLayout | DeepseekLayout
_READERS: dict[str, Callable[[GgufFile], AnyLayout]] = {
    "deepseek41": read_deepseek,
    "deepseek4": read_deepseek,
    "granitemoe": read_llama,
    "llama": read_llama,
}


def read_layout(gguf: GgufFile) -> AnyLayout:
    """Needs only the header. Refuses, by name, whatever haloq would not compute correctly."""
    if gguf.architecture not in _READERS:
        raise gguf.error(
            f"the architecture {gguf.architecture!r} is not supported. haloq runs {', '.join(_READERS)}"
        )
    return _READERS[gguf.architecture](gguf)
