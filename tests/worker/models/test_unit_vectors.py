"""Single operations against the reference fixtures, some at the real model's sizes."""

from dataclasses import replace

import numpy as np
import pytest

from haloq.native import CpuBackend, Type, rotary_angles, row_bytes
from haloq.worker.files.layouts.engram import build_engram
from haloq.worker.models.deepseek import Deepseek, rotary_of
from haloq.worker.tools.synthetic.model import synthetic_layout
from support.operands import Operands
from support.shared import fixture_path


@pytest.fixture(scope="module")
def vectors():
    return dict(np.load(fixture_path("unit_vectors.npz")))


@pytest.fixture(params=CpuBackend.instruction_sets())
def on(request):
    return Operands(CpuBackend(1, True, request.param))


@pytest.mark.parametrize(
    ("name", "type"), [("q8", Type.E4M3_32), ("q4c", Type.E2M1_16), ("q4i", Type.E2M1_32)]
)
def test_cache_rounding(vectors, on, name, type):
    unpacked = on.out(*vectors["round.input"].shape)
    on.backend.gather(unpacked, on.packed(vectors["round.input"], type), None)
    np.testing.assert_array_equal(on.get(unpacked), vectors[f"round.{name}"])


@pytest.mark.parametrize(
    ("name", "type"),
    [("q8_0", Type.Q8_0), ("q2_k", Type.Q2_K), ("iq2_xxs", Type.IQ2_XXS), ("engram_row", Type.E4M3_32)],
)
def test_number_formats(vectors, on, name, type):
    width = 32 if type == Type.Q8_0 else 256
    expected = vectors[f"{name}.values"].reshape(-1, width)
    out = on.out(*expected.shape)
    on.backend.gather(
        out, on.raw(vectors[f"{name}.bytes"].reshape(-1, row_bytes(type, width)), type, width), None
    )
    assert (np.abs(on.get(out) - expected) <= 1e-6 * np.abs(expected).max(axis=1, keepdims=True)).all()


def test_stream_weights(vectors, on):
    """Each row's streams are a unit vector, which picks that row's z out of the projection."""
    rows, width = len(vectors["hc.z"]), 4 * len(vectors["hc.z"])
    streams, projection = (
        np.eye(rows, width),
        np.pad(vectors["hc.z"].T, ((0, 0), (0, width - rows))) / width**0.5,
    )
    constants = on.put(vectors["hc.base"][None]), on.put(vectors["hc.scale"][None])
    on.backend.stream_weights(
        z := on.out(rows, 24), on.put(streams), on.put(projection), *constants, 20, 0, 1e-6
    )
    expected = np.hstack([vectors[f"hc.{part}"].reshape(z.rows, -1) for part in ("read", "write", "mix")])
    np.testing.assert_allclose(on.get(z), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["plain", "yarn"])
def test_rotary_angles_of_the_real_model(vectors, kind):
    omega, positions = (
        rotary_of(synthetic_layout("deepseek41", "real"), kind == "yarn").frequencies,
        vectors["real_rope.positions"],
    )
    np.testing.assert_allclose(omega, vectors[f"real_rope.{kind}.omega"], rtol=1e-6)
    errors = rotary_angles(positions, omega) - vectors[f"real_rope.{kind}.cos_sin"].reshape(
        len(positions), -1
    )
    assert (np.abs(errors) <= 1e-6 + 2e-7 * positions[:, None]).all()


def test_engram_rows_of_the_real_model(vectors):
    folded, pad_id = vectors["real_engram.folded_ids"], vectors["real_engram.pad_id"].item()
    primes, multipliers = (
        tuple(vectors[f"real_engram.{key}"].ravel().tolist()) for key in ("primes", "multipliers")
    )
    engram = build_engram(
        packed=True, layers=(1, 14), primes=primes, multipliers=multipliers, token_map=(), pad_id=pad_id
    )
    ngrams = np.array(
        [[folded[t - k] if t >= k else pad_id for k in range(4)] for t in range(len(folded))], np.int64
    )
    tables = Deepseek.wire(replace(synthetic_layout("deepseek41", "real"), engram=engram)).ngram_tables
    rows = np.stack([table.rows_for(ngrams) for table in tables.values()], axis=1)
    np.testing.assert_array_equal(rows, vectors["real_engram.rows"])
