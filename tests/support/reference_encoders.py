"""The image encoders as plain formulas in f64, on the weights as their files hold them."""

import math

import numpy as np

from haloq.worker.files.layouts.vision import DeepseekVision
from haloq.worker.files.values import read_floats


def reference_span(layout, frame):
    weights = {name: read_floats(info).astype(float) for name, info in layout.tensors.items()}
    return (_deepseek if isinstance(layout, DeepseekVision) else _smolvlm)(layout, weights, frame)


def _deepseek(layout, weights, frame):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + layout.norm_epsilon) * weights[f"{name}.weight"]

    def rotated(x):
        a, b = np.split(x.reshape(len(x), layout.heads, -1), 2, axis=2)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)

    mantissas, exponents = np.frexp((frame / 255 - 0.5) / 0.5)
    patches, (rows, columns) = _patches(np.ldexp(np.round(mantissas * 256) / 256, exponents), layout)
    steps = layout.head_size // 4
    speeds = layout.rope_base ** (-np.arange(steps) / steps)
    angles = np.array([[*(y * speeds), *(x * speeds)] for y in range(rows) for x in range(columns)])[:, None]
    cos, sin = np.cos(angles), np.sin(angles)

    x = _linear(weights, patches, "vision.patch_embed.proj")
    for block in (f"vision.blocks.{layer}" for layer in range(layout.layers)):
        q, k, v = np.split(_linear(weights, norm(x, f"{block}.norm1"), f"{block}.attn.wqkv"), 3, axis=1)
        x = x + _linear(weights, _attention(rotated(q), rotated(k), v, layout), f"{block}.attn.wo")
        gate, up = np.split(_linear(weights, norm(x, f"{block}.norm2"), f"{block}.mlp.w1"), 2, axis=1)
        x = x + _linear(weights, gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.w2")

    side = layout.merge
    grid = np.pad(norm(x, "vision.norm").reshape(rows, columns, -1), ((0, side), (0, side), (0, 0)))
    span = [weights["image_start"]]
    for y in range(0, rows, side):
        for x in range(0, columns, side):
            hidden = _linear(
                weights, grid[y : y + side, x : x + side].transpose(2, 0, 1).ravel(), "aligner.w1"
            )
            gelu = hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
            span.append(_linear(weights, gelu, "aligner.w2"))
        span.append(weights["image_newline"])
    return np.array([*span, weights["image_end"]])


def _smolvlm(layout, weights, frame):
    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + layout.norm_epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches, (rows, columns) = _patches((frame / 255 - layout.pixel_means) / layout.pixel_deviations, layout)
    x = _linear(weights, patches, "v.patch_embd") + weights["v.position_embd.weight"]
    for block in (f"v.blk.{layer}" for layer in range(layout.layers)):
        q, k, v = (_linear(weights, norm(x, f"{block}.ln1"), f"{block}.attn_{name}") for name in "qkv")
        x = x + _linear(weights, _attention(q, k, v, layout), f"{block}.attn_out")
        up = _linear(weights, norm(x, f"{block}.ln2"), f"{block}.ffn_up")
        gelu = up * (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))) / 2
        x = x + _linear(weights, gelu, f"{block}.ffn_down")

    grid, side = norm(x, "v.post_ln").reshape(rows, columns, -1), layout.merge
    merged = [
        grid[y : y + side, x : x + side].ravel()
        for y in range(0, rows, side)
        for x in range(0, columns, side)
    ]
    return _linear(weights, np.array(merged), "mm.model.fc")


def _patches(values, layout):
    side = layout.patch_pixels
    tops, lefts = range(0, values.shape[0], side), range(0, values.shape[1], side)
    patches = [values[y : y + side, x : x + side].transpose(2, 0, 1).ravel() for y in tops for x in lefts]
    return np.array(patches), (len(tops), len(lefts))


def _linear(weights, x, name):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _attention(q, k, v, layout):
    heads = []
    for own_q, own_k, own_v in zip(
        *(np.split(each, layout.heads, axis=1) for each in (q, k, v)), strict=True
    ):
        scores = np.exp(own_q @ own_k.T / math.sqrt(layout.head_size))
        heads.append(scores / scores.sum(1, keepdims=True) @ own_v)
    return np.concatenate(heads, axis=1)
