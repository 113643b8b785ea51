"""Qwen and GLM get all that the engine promises, from any of the ways in which their files are written."""

import numpy as np
import pytest

from haloq.worker.engine import checkpoints
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.values import read_floats
from haloq.worker.files.writer import NewTensor, write_gguf
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from haloq.worker.tools.summary import summarise
from support.chat import prepare
from support.engines import (
    all_logits,
    engine_for,
    finish,
    plain_trace,
    prompt_tree,
    random_tokens,
    trace,
    traced_job,
)
from support.gguf_edits import copied, edited, split
from support.golden import Overseer, relative_error
from support.models import WIRED_ARCHITECTURES
from support.variants import WIRED_VARIANTS, variant

TOKENS = random_tokens(0, 70)
HYBRIDS = ("qwen35moe", "qwen4exp", "glm5-next")
MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def logits_of(model, tokens=TOKENS, **settings):
    with engine_for(model, **settings) as engine:
        return all_logits(engine, tokens)


def smallest_cache(model):
    return {"expert_cache_bytes": Geometry(read_layout(open_gguf(model))).least_bytes}


@pytest.mark.parametrize("name", WIRED_VARIANTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_the_same_bits_in_any_batch_and_chunking_and_after_a_fork(name, seed):
    random = np.random.default_rng([seed, WIRED_VARIANTS.index(name)])
    prompts = prompt_tree(random, 5, 150)
    jobs = [traced_job(index, prompt, 10, 1 + (index == 1)) for index, prompt in enumerate(prompts)]
    with engine_for(
        variant(name), sweep_tokens=int(random.integers(5, 90)), max_sequences=4, threads=2
    ) as engine:
        for job in jobs:
            engine.submit(job)
            for _ in range(random.choice([0, 0, 1, 4])):
                engine.step()
        finish(engine)
    with engine_for(variant(name)) as engine:
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize("name", HYBRIDS)
def test_questions_on_one_document_compute_it_once(name):
    document = random_tokens(0, 531)  # it ends inside a tile, a page, a chunk and a block
    jobs = [traced_job(n, [*document, n, *random_tokens(n, 9)], 3, choices=1 + n % 2) for n in range(3)]
    with engine_for(variant(name)) as engine:
        outcomes = finish(engine, *jobs[:2]) | finish(engine, jobs[2])
        assert [outcomes[job.id].cached_tokens for job in jobs] == [0, 531, 531]
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_job_survives_the_loss_of_its_engine_after_every_step(name, tmp_path):
    outcomes, prefill_tokens = [], 0
    while not outcomes:
        with engine_for(
            variant(name), checkpoint_folder=tmp_path, checkpoint_seconds=0, sweep_tokens=37
        ) as engine:
            engine.submit(traced_job("job", TOKENS, 4, identity="the request"))
            outcomes = engine.step()
        prefill_tokens += engine.counters.prefill_tokens
    assert prefill_tokens == len(TOKENS)
    with engine_for(variant(name)) as engine:
        assert trace(outcomes[0].job) == plain_trace(engine, outcomes[0].job)


def test_states_are_saved_only_so_fast_and_the_longest_first_but_answers_always(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BURST_BYTES", 100)
    monkeypatch.setattr(checkpoints, "_FIXED_BYTES_PER_SECOND", 1)

    def jobs():
        return [traced_job(n, random_tokens(n, n), 4, identity=str(n)) for n in (20, 50, 30)]

    with engine_for(variant("qwen35"), checkpoint_folder=tmp_path, checkpoint_seconds=0) as engine:
        for job in jobs():
            engine.submit(job)
        engine.step()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".answers"] * 3 + [".state"]
    with engine_for(variant("qwen35"), checkpoint_folder=tmp_path) as engine:
        finish(engine, *(resumed := jobs()))
        assert engine.counters.prefill_tokens < 60
        assert [trace(job) for job in resumed] == [plain_trace(engine, job) for job in resumed]


@pytest.mark.parametrize("name", ["qwen3moe", *HYBRIDS])
def test_streamed_experts_change_no_bit(name):
    with engine_for(variant(name), **smallest_cache(variant(name))) as engine:
        finish(engine, job := traced_job("job", TOKENS, 4))
        assert engine.counters.expert_misses > 4 * 3
        assert (engine.counters.engram_reads > 0) == (name == "qwen4exp")
    with engine_for(variant(name)) as engine:
        assert trace(job) == plain_trace(engine, job)


@pytest.mark.parametrize("name", WIRED_VARIANTS)
def test_fast_arithmetic_is_close_to_exact(name):
    """With the same experts and blocks, since a near tie may fall either way."""
    choices = {}

    def note(kind, layer, _positions, chosen):
        return choices.setdefault((kind, layer), chosen)

    with engine_for(variant(name), exact=True) as engine:
        engine.model.overseer = note
        exact = all_logits(engine, TOKENS)
    with engine_for(variant(name)) as engine:
        engine.model.overseer = Overseer(choices, forced=True)
        assert 0 < relative_error(all_logits(engine, TOKENS), exact) < 0.06


@pytest.mark.parametrize("architecture", WIRED_ARCHITECTURES)
def test_merged_tensors_split_files_and_prediction_layers_change_no_bit(architecture, tmp_path):
    model = variant(architecture, weight_type="F32")
    gguf = open_gguf(model)
    left, tensors = dict(gguf.tensors), [NewTensor("blk.4.nextn.eh_proj.weight", "F8_E4M3", (512, 256), None)]
    for layer in range(4):
        for name, parts in MERGES.items():
            if all(f"blk.{layer}.{part}.weight" in left for part in parts):
                joined = np.concatenate(
                    [read_floats(left.pop(f"blk.{layer}.{part}.weight")) for part in parts], -2
                )
                tensors.append(NewTensor(f"blk.{layer}.{name}.weight", "F32", joined.shape[::-1], [joined]))
    keys = {f"{architecture}.block_count": 5, f"{architecture}.nextn_predict_layers": 1}
    write_gguf(tmp_path / "merged.gguf", gguf.metadata | keys, [*tensors, *map(copied, left.values())])
    first, *_ = split(tmp_path / "merged.gguf", tmp_path, 3)
    assert len(tensors) > 4
    assert np.array_equal(logits_of(first), logits_of(model))


@pytest.mark.parametrize("table_type", ["Q4_0", "IQ4_NL", "BF16"])
def test_an_ngram_table_of_any_type_is_read_as_its_values(table_type, tmp_path):
    model = variant("qwen4exp", tensor_types={"per_layer_token_embd": table_type})
    tensors = dict(open_gguf(model).tensors)
    table = tensors.pop("per_layer_token_embd.weight")
    plain = NewTensor(table.name, "F32", table.shape, [read_floats(table)])
    write_gguf(tmp_path / "plain.gguf", open_gguf(model).metadata, [plain, *map(copied, tensors.values())])
    assert np.array_equal(logits_of(model), logits_of(tmp_path / "plain.gguf"))


def test_a_file_that_lost_its_block_size_attends_densely_and_says_so(tmp_path, caplog):
    model = variant("qwen4exp")
    dense = edited(model, tmp_path / "dense.gguf", {"qwen4exp.attention.compress_ratios": [0] * 4})
    differences = np.abs(logits_of(dense, exact=True) - logits_of(model, exact=True)).max(axis=1)
    assert differences[:27].max() < 1e-4 < 0.1 < differences[27:].max()
    assert "past 24 tokens this file's answers differ" in caplog.text
    assert "Warning: past 24 tokens" in str(summarise(open_gguf(dense)))
    warnings = [
        prepare(Frontend(file), prompt=[5] * count).warnings
        for file, count in ((dense, 24), (model, 25), (dense, 25))
    ]
    assert list(map(len, warnings)) == [0, 0, 1]


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("qwen3", {"rope.scaling.type": "longrope"}, "rope.scaling.type is 'longrope'"),
        ("qwen3", {"attention.head_count_kv": 3}, "4 heads cannot share 3"),
        ("qwen3", {"attention.sliding_window": 64}, "sliding_window is 64"),
        ("qwen3moe", {"expert_used_count": 13}, "cannot use 13 of 12"),
        ("qwen35", {"ssm.group_count": 3}, "4 value heads cannot share 3"),
        ("qwen35", {"attention.recurrent_layers": [True]}, "for each of 4 layers"),
        ("qwen35", {"full_attention_interval": 4}, "blk.1.ssm_beta.weight is missing"),
        ("qwen35", {"nextn_predict_layers": 4}, "outside 0 to 3"),
        ("qwen4exp", {"attention.compress_ratios": [0, 4, 0, 2]}, "one ratio"),
        ("qwen4exp", {"attention.indexer.top_k": 25}, "blocks of 4 must divide its 25"),
        ("qwen4exp", {"ple.layers": [0, 2]}, "must name one of the 4 layers"),
        ("qwen4exp", {"ple.head_offsets": [0, 0, 0, 4000]}, "do not fit in the 4000 rows"),
        ("qwen4exp", {"ple.layer_multipliers": [1, 3, 2**62]}, "do not suit the vocabulary"),
        ("glm5-next", {"expert_weights_norm": False}, "expert_weights_norm is False"),
        ("glm5-next", {"expert_group_count": 4}, "expert_group_count is 4"),
        ("glm5-next", {"attention.indexer.types": [True, False, True, True]}, "none before it to share"),
        ("glm5-next", {"rope.dimension_count": 16}, "dimension_count is 16"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, architecture, keys, message):
    whole_keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=message):
        read_layout(open_gguf(edited(variant(architecture), tmp_path / "edited.gguf", whole_keys)))
