"""The layout of a family that is only a wiring of layers. They say which tensors the file must hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from haloq.worker.files.gguf import GgufFile, TensorInfo
from haloq.worker.files.layouts.base import Layout, TensorSpec, matching_tensor, with_scale
from haloq.worker.files.layouts.keys import MOST_LAYERS, Keys
from haloq.worker.files.tensor_types import WEIGHT_TYPES, tensor_bytes
from haloq.worker.layers.wiring import Wiring

# Takes the file's keys, the number of blocks, and the width.
Wire = Callable[[Keys, int, int], Wiring]


@dataclass(frozen=True, kw_only=True)
class WiredLayout(Layout):
    wiring: Wiring = field(repr=False)

    @property
    def expert_layers(self) -> Sequence[int]:
        return list(self.wiring.experts)

    def tensor_specs(self) -> Iterator[TensorSpec]:
        yield TensorSpec("token_embd", (self.width, self.vocabulary))
        yield from self.wiring.head.tensors()
        yield TensorSpec("output", (self.width, self.vocabulary), optional=True)
        yield from (table.spec for table in self.wiring.ngram_tables.values())
        for layer, block in enumerate(self.wiring.blocks):
            yield from (replace(spec, name=f"blk.{layer}.{spec.name}") for spec in block.all_tensors())

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from (
            fault for block in self.wiring.blocks for layer in block.walk() for fault in layer.faults()
        )
        for table in self.wiring.ngram_tables.values():
            yield from table.faults(self.vocabulary)

    def merges(self) -> Iterator[tuple[TensorSpec, list[TensorSpec]]]:
        """Each matrix that a file may hold in place of several, with those."""
        specs = {spec.name: spec for spec in self.tensor_specs()}
        for index, block in enumerate(self.wiring.blocks):
            for name, names in (merge for layer in block.walk() for merge in layer.merges().items()):
                parts = [specs[f"blk.{index}.{part}"] for part in names]
                inputs, _, *experts = parts[0].shape
                shape = inputs, sum(part.shape[1] for part in parts), *experts
                yield replace(parts[0], name=f"blk.{index}.{name}", shape=shape), parts


def describe(gguf: GgufFile, wire: Wire) -> WiredLayout:
    """From the keys alone. Blocks that predict further tokens are not part of it."""
    keys = Keys(gguf)
    blocks, width = keys.size("block_count", most=MOST_LAYERS), keys.size("embedding_length")
    layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    keys.require_plain_arithmetic({"attention.sliding_window": 0})
    wiring = wire(keys, layers, width)
    experts = next(iter(wiring.experts.values()), None)
    return WiredLayout(
        architecture=gguf.architecture,
        vocabulary=keys.vocabulary(),
        layers=layers,
        context_length=keys.size("context_length"),
        width=width,
        feed_forward_width=experts.hidden_width if experts else keys.size("feed_forward_length"),
        expert_count=experts.count if experts else 0,
        experts_used=experts.used if experts else 0,
        norm_epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        wiring=wiring,
    )


def read_wired(gguf: GgufFile, wire: Wire) -> WiredLayout:
    layout = describe(gguf, wire)
    skipped = tuple(f"blk.{layer}." for layer in range(layout.layers, Keys(gguf).size("block_count")))
    offered = {name: tensor for name, tensor in gguf.tensors.items() if not name.startswith(skipped)}
    for spec, parts in layout.merges():
        if spec.file_name in offered and not any(part.file_name in offered for part in parts):
            merged = matching_tensor(
                gguf, offered.pop(spec.file_name), spec.file_name, spec.shape, WEIGHT_TYPES
            )
            offered.update(_split(with_scale(gguf, merged, spec, offered), parts))
    return layout.with_tensors_of(gguf, offered)


def _split(merged: TensorInfo, parts: list[TensorSpec]) -> Iterator[tuple[str, TensorInfo]]:
    """So a model computes the same, to the bit, however its file is laid out."""
    offset, stride = (
        merged.offset,
        tensor_bytes(merged.type, merged.shape[:2]) if len(merged.shape) > 2 else 0,
    )
    for part in parts:
        nbytes = tensor_bytes(merged.type, part.shape)
        yield (
            part.file_name,
            replace(merged, shape=part.shape, offset=offset, nbytes=nbytes, expert_stride=stride),
        )
        offset += tensor_bytes(merged.type, part.shape[:2])
