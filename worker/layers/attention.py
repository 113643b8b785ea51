"""Grouped-query attention over every earlier position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from haloq.native import Tensor, Type
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.layer import Transform, specs
from haloq.worker.layers.rotary import Rotary
from haloq.worker.layers.state_map import Entries, Held
from haloq.worker.layers.step import Seen, Step

_HEAD_MULTIPLE = 16  # what the kernels take


@dataclass(frozen=True, kw_only=True)
class Attention(Transform):
    width: int
    heads: int
    key_heads: int
    head_size: int
    scale: float  # multiplies q.k
    rotary: Rotary
    # Qwen norms each query and key, and then turns value i with value i + pairs. Llama turns neighbours.
    normed: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    unused: tuple[TensorSpec, ...] = ()  # the file may hold these too

    def tensors(self) -> Iterator[TensorSpec]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        yield from specs(
            {
                "attn_q": (self.width, 2 * queries if self.gated else queries),
                "attn_k": (self.width, keys),
                "attn_v": (self.width, keys),
                "attn_output": (queries, self.width),
            }
        )
        if self.normed:
            yield from specs({"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)})
        yield from (replace(spec, role=Role.UNUSED) for spec in self.unused)

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        return {"attn_qkv": ("attn_q", "attn_k", "attn_v")}

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {"cache": Entries(2 * self.key_heads * self.room, Type.F16 if packed else Type.F32)}

    def faults(self) -> Iterator[str]:
        if self.heads % self.key_heads:
            yield f"{self.heads} heads cannot share {self.key_heads} key and value heads evenly"
        if (size := self.rotary.size) % 2 or size > self.head_size:
            yield f"the rotary size {size} must be even and at most the head size {self.head_size}"

    @property
    def room(self) -> int:
        """What a head takes in the cache, and in the queries that meet it."""
        return -(-self.head_size // _HEAD_MULTIPLE) * _HEAD_MULTIPLE

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        projected, keys, values = step.project_all(x, "attn_q", "attn_k", "attn_v")
        self.store(step, x, keys, values)
        heads, size = (
            self.attend(step, x, self.turned(step, projected, "attn_q_norm", self.heads)),
            self.head_size,
        )
        if self.gated:
            step.backend.sigmoid_gate(
                heads.reshape(size), projected.reshape(2 * size).columns(size, 2 * size)
            )
        step.backend.matmul(out, heads, step.weights["attn_output"])

    def remember(self, step: Step, x: Tensor) -> None:
        self.store(step, x, *step.project_all(x, "attn_k", "attn_v"))

    def store(self, step: Step, x: Tensor, keys: Tensor, values: Tensor) -> None:
        keys = self.turned(step, keys, "attn_k_norm", self.key_heads)
        values = step.padded(values, self.head_size, self.room)
        step.backend.store_keys(keys, values, step.positions(), step.pages("cache"), self.room)

    def attend(self, step: Step, x: Tensor, queries: Tensor) -> Tensor:
        heads = step.take(queries.width)
        step.backend.attention(heads, queries, step.input(Seen()), step.pages("cache"), self.room, self.scale)
        return step.cropped(heads, self.room, self.head_size)

    def turned(self, step: Step, x: Tensor, norm: str, heads: int) -> Tensor:
        """Queries or keys at their positions, with zeros in the rest of each head's room."""
        angles = self.rotary.angles(step)
        if not self.normed:
            step.backend.rotate(x, angles, self.head_size, 0, False)
            return step.padded(x, self.head_size, self.room)
        out = step.take(heads * self.room) if self.room == self.head_size else step.zeros(heads * self.room)
        return step.norm_heads(out, x, norm, heads, angles)
