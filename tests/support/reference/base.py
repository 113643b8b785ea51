"""What the reference models share. They use the project's file reader, and none of its forward passes."""

import numpy as np

from haloq.worker.files.values import read_floats
from support.reference import maths


class Reference:
    def __init__(self, layout):
        self.layout, self.layer = layout, 0
        self.choices = {}  # by kind and layer, as an `Overseer` takes them

    def weight(self, name):
        """Of the current layer, or else of the whole model."""
        tensors = self.layout.tensors
        return read_floats(tensors.get(f"blk.{self.layer}.{name}") or tensors[name]).astype(float)

    def stored(self, name, rows):
        tensor = self.layout.tensors[name]
        return np.memmap(tensor.path, np.uint8, "r", tensor.offset, (rows, tensor.nbytes // rows))

    def times(self, name, x):
        return x @ self.weight(name).T

    def normed(self, name, x):
        return self.weight(name) * maths.norm(x, self.layout.norm_epsilon)

    def routed(self, x, ids, scores, limit):
        self.choices["experts", self.layer] = ids
        weights = np.take_along_axis(scores, ids, 1)
        weights /= weights.sum(1, keepdims=True)
        total, matrices = (
            np.zeros_like(x),
            [self.weight(f"ffn_{part}_exps") for part in ("gate", "up", "down")],
        )
        for expert, (gate, up, down) in enumerate(zip(*matrices, strict=True)):
            rows, places = (ids == expert).nonzero()
            outputs = maths.swiglu(x[rows] @ gate.T, x[rows] @ up.T, limit) @ down.T
            np.add.at(total, rows, weights[rows, places, None] * outputs)
        return total
