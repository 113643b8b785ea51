"""From a file to its layout and its model. To add a family, write its module and list it here."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from haloq.native import Backend
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.deepseek_dialects import read_deepseek
from haloq.worker.files.layouts.llama import read_llama
from haloq.worker.files.layouts.vision import (
    AnyVision,
    SmolVision,
    VisionLayout,
    is_encoder,
    read_vision,
)
from haloq.worker.files.refusals import refusal
from haloq.worker.files.vocabulary import read_pre_tokenizer
from haloq.worker.layers.batch import TILE_ROWS
from haloq.worker.layers.model import Model, common_host_bytes, common_scratch_bytes
from haloq.worker.layers.sampling import sampling_bytes
from haloq.worker.layers.stack import Wired
from haloq.worker.layers.vision.deepseek import DeepseekEncoder
from haloq.worker.layers.vision.encoder import Encoder
from haloq.worker.layers.vision.inputs import vision_bytes
from haloq.worker.layers.vision.smolvlm import SmolEncoder
from haloq.worker.layers.wired_layout import Wire, describe, read_wired
from haloq.worker.layers.wiring import Caveat
from haloq.worker.memory.dense import dense_bytes
from haloq.worker.memory.needs import Needs
from haloq.worker.models import glm5_next, qwen3, qwen4exp, qwen35
from haloq.worker.models.deepseek import Deepseek
from haloq.worker.models.llama import Llama


class Family(NamedTuple):
    read: Callable[[GgufFile], Layout]
    model: type[Model[Any]]
    wire: Wire | None = None


def _wired(wire: Wire) -> Family:
    return Family(partial(read_wired, wire=wire), Wired, wire)


# By `general.architecture`.
FAMILIES = {
    "deepseek41": Family(read_deepseek, Deepseek),
    "deepseek4": Family(read_deepseek, Deepseek),
    "granitemoe": Family(read_llama, Llama),
    "llama": Family(read_llama, Llama),
    "glm5-next": _wired(glm5_next.wire),
    "qwen3": _wired(qwen3.wire),
    "qwen3moe": _wired(qwen3.wire),
    "qwen35": _wired(qwen35.wire),
    "qwen35moe": _wired(qwen35.wire),
    "qwen4exp": _wired(qwen4exp.wire),
}


def read_layout(gguf: GgufFile) -> Layout:
    """Needs only the header. Refuses, by name, whatever haloq would not compute correctly."""
    try:
        return _read_by_family(gguf)
    except ModelError:
        raise refusal(gguf, _read_by_family) from None


def caveat_of(gguf: GgufFile) -> Caveat | None:
    family = FAMILIES.get(gguf.architecture)
    return describe(gguf, family.wire).wiring.caveat if family and family.wire and gguf.tensors else None


def require_runnable(header: GgufFile) -> None:
    """Refuses a model or an image encoder now, not after hours of download."""
    if is_encoder(header):
        read_vision(header)
    else:
        read_layout(header)
        read_pre_tokenizer(header)


def _read_by_family(gguf: GgufFile) -> Layout:
    if gguf.architecture not in FAMILIES:
        raise gguf.error(
            f"the architecture {gguf.architecture!r} is not supported. haloq runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[gguf.architecture].read(gguf)


def needs_of(
    layout: Layout, exact: bool, vision: VisionLayout | None = None, tile_rows: int = TILE_ROWS
) -> Needs:
    """`exact` state is held as F32, and not packed."""
    family = FAMILIES[layout.architecture].model
    shape, disk_bytes = family.shape_of_state(layout, not exact), family.disk_bytes_for_a_row(layout)

    def scratch_bytes(tokens: int, sequences: int, context: int) -> int:
        # A family counts tiles of TILE_ROWS. A larger tile takes no more than several of those.
        more_tiles = (min(tokens, tile_rows) - 1) // TILE_ROWS
        own = family.scratch_bytes(layout, not exact, tokens, sequences, context)
        own += more_tiles * family.scratch_bytes(layout, not exact, TILE_ROWS, sequences, context)
        return own + common_scratch_bytes(layout, shape, tokens, sequences, context, disk_bytes)

    return Needs(
        dense_bytes(layout.dense) + layout.derived_bytes,
        shape,
        scratch_bytes,
        lambda tokens: family.host_bytes(layout, tokens, tile_rows) + common_host_bytes(layout),
        vision_bytes(vision, exact) if vision else 0,
        lambda sequences: sampling_bytes(layout.vocabulary, sequences),
    )


def load_encoder(
    layout: AnyVision, backend: Backend, on_progress: Callable[[], None] | None = None
) -> Encoder:
    if isinstance(layout, SmolVision):
        return SmolEncoder(layout, backend, on_progress)
    return DeepseekEncoder(layout, backend, on_progress)
