"""How experts lie in slots, and how many slots a budget buys. Known from the header alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from haloq.native._disk import BLOCK_BYTES
from haloq.worker.files.layouts.base import ExpertTensors, Layout

# One slot is computed on while the next is read.
LEAST_SLOTS = 2


class Geometry:
    """Layers whose experts are equally large form a class, and share slots.

    A matrix keeps the place within a block that it has in the file, so that the disk can write it directly.
    """

    def __init__(self, layout: Layout, copies: Sequence[Mapping[Path, Path]] = ()) -> None:
        self.copies = copies  # of `paths`, on other disks
        self.experts = layout.expert_count
        self.paths = sorted({tensor.path for tensors in layout.experts.values() for tensor in tensors})
        # For each layer, expert and matrix, the reader's span: file, offset, bytes, place in the slot.
        self.spans = np.zeros((len(layout.experts), layout.expert_count, 3, 4), np.int64)
        classes: dict[int, list[int]] = {}
        for layer, tensors in layout.experts.items():
            self.spans[layer] = self._spans(tensors, layout.expert_count)
            classes.setdefault(sum(tensor.nbytes for tensor in tensors), []).append(layer)
        self.class_layers = list(classes.values())
        self.class_of = {layer: kind for kind, layers in enumerate(self.class_layers) for layer in layers}
        ends = _whole_blocks(self.spans[:, :, -1, 3] + self.spans[:, :, -1, 2])
        self.slot_bytes = [int(ends[layers].max()) for layers in self.class_layers]
        self.resident_slots = [len(layers) * layout.expert_count for layers in self.class_layers]
        self.least_slots = [min(LEAST_SLOTS, slots) for slots in self.resident_slots]
        self.resident_bytes = self.bytes_of(self.resident_slots)
        self.least_bytes = self.bytes_of(self.least_slots)

    def bytes_of(self, slots: list[int]) -> int:
        return sum(count * size for count, size in zip(slots, self.slot_bytes, strict=True))

    def keys_of(self, kind: int) -> NDArray[np.intp]:
        """Of the experts in a class: `layer * experts + expert`."""
        firsts = np.array(self.class_layers[kind], np.intp) * self.experts
        return np.add.outer(firsts, np.arange(self.experts)).ravel()

    def slots_within(self, budget_bytes: int) -> list[int]:
        """For each class. All get the same share of their experts, and never fewer than work."""
        if budget_bytes >= self.resident_bytes:
            return list(self.resident_slots)
        if budget_bytes <= self.least_bytes:
            return list(self.least_slots)
        spare, wanted = budget_bytes - self.least_bytes, self.resident_bytes - self.least_bytes
        return [
            least + (most - least) * spare // wanted
            for least, most in zip(self.least_slots, self.resident_slots, strict=True)
        ]

    def _spans(self, tensors: ExpertTensors, experts: int) -> NDArray[np.int64]:
        spans = np.empty((experts, 3, 4), np.int64)
        start = np.zeros(experts, np.int64)
        for matrix, tensor in enumerate(tensors):
            nbytes = tensor.nbytes // experts
            offsets = tensor.offset + np.arange(experts) * (tensor.expert_stride or nbytes)
            places = start + offsets % BLOCK_BYTES
            columns = np.broadcast_arrays(self.paths.index(tensor.path), offsets, nbytes, places)
            spans[:, matrix] = np.stack(columns, axis=1)
            start = _whole_blocks(places + nbytes)
        return spans


def _whole_blocks(nbytes: NDArray[np.int64]) -> NDArray[np.int64]:
    return -(-nbytes // BLOCK_BYTES) * BLOCK_BYTES
