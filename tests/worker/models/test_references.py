"""The forward passes against NumPy forms written from the models' descriptions."""

from functools import cache

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.layouts import LlamaLayout
from haloq.worker.files.random_blocks import random_engram_rows
from haloq.worker.layers.batch import Chunk
from haloq.worker.memory.pages import State
from haloq.worker.models.families import needs_of, read_layout
from haloq.worker.tools.synthetic.model import write_synthetic
from support.engines import all_logits, engine_for, random_tokens
from support.golden import CRITERIA, Overseer, expected_of, golden_model, relative_error
from support.models import real_header, tiny_model
from support.reference.deepseek import DeepseekReference
from support.reference.llama import LlamaReference
from support.variants import VARIANTS, variant

TOKENS = random_tokens(0, 271)
LARGEST_ERROR = CRITERIA["A"].largest_error


def layout_of(model):
    return read_layout(open_gguf(model))


@cache
def reference_of(model, rounding):
    layout = layout_of(model)
    reference = (LlamaReference if isinstance(layout, LlamaLayout) else DeepseekReference)(
        layout, TOKENS, rounding
    )
    return reference.logits(), reference.choices


def forced_run(model, choices, tokens=TOKENS, **settings):
    """Nobody picked these tokens for clear choices, so a near tie may fall either way."""
    with engine_for(model, sweep_tokens=150, **settings) as engine:
        engine.model.overseer = overseer = Overseer(choices, forced=True)
        return all_logits(engine, tokens), min(overseer.agreement("experts"), overseer.agreement("entries"))


@pytest.mark.parametrize("name", VARIANTS)
def test_exact_arithmetic_gives_the_logits_and_choices(name):
    expected, choices = reference_of(variant(name), False)
    logits, agreement = forced_run(variant(name), choices, exact=True)
    assert np.abs(logits - expected).max() <= LARGEST_ERROR
    assert agreement >= 0.995


@pytest.mark.parametrize("name", VARIANTS)
def test_fast_arithmetic_is_as_close_as_test_d_asks(name):
    expected, choices = reference_of(variant(name), False)
    logits, agreement = forced_run(variant(name), choices, packed_state=False)
    assert relative_error(logits, expected) <= CRITERIA["D"].relative_error
    assert agreement >= CRITERIA["D"].entry_agreement


@pytest.mark.parametrize(
    "name", [name for name in VARIANTS if "dialect" not in name and "granite" not in name]
)
def test_packed_state_is_rounded_as_described(name):
    expected, choices = reference_of(variant(name), True)
    logits, agreement = forced_run(variant(name), choices, exact=True, packed_state=True)
    unrounded, _ = forced_run(variant(name), choices, exact=True)
    assert relative_error(logits, expected) <= min(
        CRITERIA["B"].relative_error, relative_error(unrounded, expected) / 2
    )
    assert agreement >= 0.95


@pytest.mark.parametrize("architecture", ["deepseek41", "deepseek4"])
def test_the_numpy_form_itself_passes_test_a(architecture):
    stored = expected_of(architecture)
    logits = DeepseekReference(layout_of(golden_model(architecture)), stored["long.tokens"]).logits()
    assert np.abs(logits - stored["long.exact.logits"]).max() <= LARGEST_ERROR


@pytest.mark.parametrize("architecture", ["deepseek41", "deepseek4"])
def test_the_last_positions_of_a_256k_context(architecture):
    """One page of zeros stands for every page of the past, which saves computing it."""
    context, rows = 2**18, 128
    model = tiny_model(architecture, context_length=context, index_heads=2, expert_count=4)
    tokens, start = random_tokens(1, context), context - rows
    reference = DeepseekReference(layout_of(model), tokens, start=start)
    expected = reference.logits()
    overseer = Overseer(reference.choices, forced=True)
    with engine_for(model, exact=True, context=context, max_sequences=1) as engine:
        shape = engine.model.state_shape
        state = State(list(range(2, 2 + shape.fixed_pages)), [0] * (start // shape.page_tokens) + [1], start)
        for page in range(2 + shape.fixed_pages):
            engine.model.backend.zero(engine.model.pages.tensor(page))
        engine.model.overseer = lambda kind, layer, positions, chosen: overseer(
            kind, layer, positions - start, chosen
        )
        blocks = engine.model.forward(
            [Chunk(state, tokens, start, context, start, start)], True, lambda _: None
        )
        logits = np.concatenate([engine.model.backend.download(block) for _, block in blocks])
    assert np.abs(logits - expected).max() <= LARGEST_ERROR
    assert min(overseer.agreement("experts"), overseer.agreement("entries")) >= 0.995


def test_engram_rows_more_than_4_gib_into_their_table(tmp_path):
    path = write_synthetic(
        tmp_path / "sparse.gguf", "deepseek41", contents="sparse", engram_least_prime=16_000_000
    )
    layout, small, tokens = layout_of(path), layout_of(tiny_model("deepseek41")), TOKENS[:40]
    reference, random = DeepseekReference(layout, tokens), np.random.default_rng(0)
    with path.open("r+b") as file:
        for name, tensor in layout.tensors.items():
            if not name.endswith("engram_embd"):
                file.seek(tensor.offset)
                file.write(read_tensor_bytes(small.tensors[name]))
        for table in layout.engram.tables.values():
            offsets = 264 * reference.engram_rows(table).reshape(-1)
            assert offsets.max() > 2**33
            for offset, row in zip(offsets, next(random_engram_rows(random, len(offsets))), strict=True):
                file.seek(layout.tensors[table.rows].offset + int(offset))
                file.write(row)
    expected = reference.logits()
    assert (
        np.abs(forced_run(path, reference.choices, tokens, exact=True)[0] - expected).max() <= LARGEST_ERROR
    )


@pytest.mark.parametrize(
    ("architecture", "tokens", "least_mib"),
    [
        ("deepseek41", 2**16, 58.2),
        ("deepseek41", 2**18, 225.1),
        ("deepseek4", 2**16, 234),
        ("deepseek4", 2**18, 892),
    ],
)
def test_state_at_the_real_size_is_packed_with_little_waste(architecture, tokens, least_mib):
    shape = needs_of(read_layout(open_gguf(real_header(architecture), header_only=True)), exact=False).state
    assert shape.pages(tokens) * shape.page_bytes / 2**20 == pytest.approx(least_mib, rel=0.02)


def test_only_1017_rounds_the_attention_output():
    later, september = variant("v4.1, 1017"), variant("v4.1, 1017", is_1017=False)
    (expected, choices), settings = reference_of(later, True), {"exact": True, "packed_state": True}
    own, other = (forced_run(model, choices, **settings)[0] for model in (later, september))
    assert relative_error(own, expected) < relative_error(other, expected) / 2
