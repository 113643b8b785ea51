"""The delta net and the short memories over one whole sequence, a position at a time."""

import numpy as np

from support.reference import maths


def delta_rule(queries, keys, values, strengths, log_decays):
    """All are [positions, heads, any]. Head h takes key head h modulo their number."""
    queries, keys = (
        np.tile(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), (1, values.shape[1] // x.shape[1], 1))
        for x in (queries, keys)
    )
    state, out = np.zeros((*keys.shape[1:], values.shape[2])), []
    for query, key, value, strength, log_decay in zip(
        queries, keys, values, strengths, log_decays, strict=True
    ):
        state *= np.exp(log_decay)[..., None]
        update = maths.sigmoid(strength) * (value - np.einsum("hkv,hk->hv", state, key))
        state += key[..., None] * update[:, None]
        out.append(np.einsum("hkv,hk->hv", state, query))
    return np.array(out) / np.sqrt(keys.shape[2])


def log_decays(logits, rates, bound):
    return bound * maths.sigmoid(-rates * logits) if bound else rates * np.logaddexp(0, logits)


def convolved(x, taps, dilation=1):
    padded = np.pad(x, (((len(taps) - 1) * dilation, 0), (0, 0)))
    total = sum(weights * padded[tap * dilation :][: len(x)] for tap, weights in enumerate(taps))
    return total * maths.sigmoid(total)


def pooled(values, ratio, gates=None, biases=0):
    """One row for each whole block."""
    whole = len(values) // ratio * ratio
    blocks = values[:whole].reshape(-1, ratio, values.shape[1])
    if gates is None:
        return blocks.mean(1)
    return (maths.softmax(gates[:whole].reshape(blocks.shape) + biases, 1) * blocks).sum(1)


def rotate_halves(x, angles):
    """`x` is [rows, heads, width], and `angles` [rows, pairs]."""
    pairs = angles.shape[1]
    turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles[:, None])
    return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


def signed_root(x):
    return np.where(x < 0, -1, 1) * np.sqrt(np.maximum(np.abs(x), 1e-6))
