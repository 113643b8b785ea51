"""From a layout to its model. To add a family, write its layout and its `Model`, and list it here."""

from collections.abc import Callable
from typing import Any

from haloq.native import Backend
from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.vision import AnyVision, SmolVision, VisionLayout
from haloq.worker.layers.model import Model, common_host_bytes, common_scratch_bytes
from haloq.worker.layers.vision.deepseek import DeepseekEncoder
from haloq.worker.layers.vision.encoder import Encoder
from haloq.worker.layers.vision.inputs import vision_bytes
from haloq.worker.layers.vision.smolvlm import SmolEncoder
from haloq.worker.memory.dense import dense_bytes
from haloq.worker.memory.needs import Needs
from haloq.worker.models.deepseek.v4 import DeepseekV4
from haloq.worker.models.deepseek.v41 import DeepseekV41
from haloq.worker.models.llama import Llama

# By `general.architecture`.
FAMILIES: dict[str, type[Model[Any]]] = {
    "deepseek41": DeepseekV41,
    "deepseek4": DeepseekV4,
    "granitemoe": Llama,
    "llama": Llama,
}


def needs_of(layout: Layout, exact: bool, vision: VisionLayout | None = None) -> Needs:
    """`exact` state is held as F32, and not packed."""
    family = FAMILIES[layout.architecture]
    shape = family.shape_of_state(layout, not exact)
    return Needs(
        dense_bytes(layout.dense),
        shape,
        lambda *sizes: (
            family.scratch_bytes(layout, not exact, *sizes) + common_scratch_bytes(layout, shape, *sizes)
        ),
        lambda tokens: family.host_bytes(layout, tokens) + common_host_bytes(layout),
        vision_bytes(vision, exact) if vision else 0,
    )


def load_encoder(
    layout: AnyVision, backend: Backend, on_progress: Callable[[], None] | None = None
) -> Encoder:
    if isinstance(layout, SmolVision):
        return SmolEncoder(layout, backend, on_progress)
    return DeepseekEncoder(layout, backend, on_progress)
