"""SmolVLM's encoder: SigLIP, with learned positions and layer norms, and one product over merged patches."""

from collections.abc import Callable

import numpy as np

from haloq.native import Backend, Tensor
from haloq.worker.files.layouts.vision.smolvlm import SmolVision
from haloq.worker.layers.vision.encoder import Encoder, Grid, Patches


class SmolEncoder(Encoder):
    def __init__(self, layout: SmolVision, backend: Backend, on_progress: Callable[[], None] | None) -> None:
        super().__init__(layout, backend, on_progress)
        means, deviations = np.array([layout.pixel_means, layout.pixel_deviations])[:, :, None]
        self.pixel_values = ((np.arange(256) / 255 - means) / deviations).astype(np.float32)

    def embed(self, tile: Patches, pixels: Tensor) -> None:
        self.backend.gather(tile.x, self.weights["v.position_embd.weight"], tile.positions)
        self.backend.add(tile.x, self.linear(pixels, "v.patch_embd"), 1)

    def queries_keys_values(self, layer: int, tile: Patches) -> tuple[Tensor, Tensor]:
        block = f"v.blk.{layer}"
        normed = self._norm(tile.x, f"{block}.ln1")
        self.linear(normed, f"{block}.attn_q", tile.queries)
        return self.linear(normed, f"{block}.attn_k"), self.linear(normed, f"{block}.attn_v")

    def after_attention(self, layer: int, x: Tensor, heads: Tensor) -> None:
        block = f"v.blk.{layer}"
        self.backend.add(x, self.linear(heads, f"{block}.attn_out"), 1)
        hidden = self.linear(self._norm(x, f"{block}.ln2"), f"{block}.ffn_up")
        self.backend.gelu(hidden, True)
        self.backend.add(x, self.linear(hidden, f"{block}.ffn_down"), 1)

    def final_norm(self, x: Tensor) -> None:
        self._norm(x, "v.post_ln", x)

    def project(self, merged: Tensor, tokens: Grid) -> Tensor:
        return self.linear(merged, "mm.model.fc")

    def _norm(self, x: Tensor, name: str, out: Tensor | None = None) -> Tensor:
        out = out or self.scratch.take(x.rows, x.width)
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        self.backend.layer_norm(out, x, weight, bias, self.layout.norm_epsilon)
        return out
