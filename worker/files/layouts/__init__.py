"""What a model file must hold: its sizes and its tensors, checked, under one set of names."""

from haloq.worker.files.layouts.base import Layout
from haloq.worker.files.layouts.deepseek import DeepseekLayout
from haloq.worker.files.layouts.llama import LlamaLayout

__all__ = ["DeepseekLayout", "Layout", "LlamaLayout"]
