"""Recorded decode steps, and what they read from the disk."""

from haloq.worker.memory.rows import RowReader
from support.engines import engine_for, finish, plain_trace, random_tokens, trace, traced_job
from support.models import tiny_model


def test_a_step_has_room_for_wide_ngram_rows():
    types = {"per_layer_token_embd": "F32"}
    model = tiny_model("deepseek41", dialect="llama.cpp", engram_hash_heads=16, tensor_types=types)
    jobs = [traced_job(seed, random_tokens(seed, 3), 3) for seed in range(8)]
    with engine_for(model, max_sequences=8) as engine:
        assert engine.model.disk_bytes_for_a_row(engine.model.layout) > 64 * 2**10
        finish(engine, *jobs)
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


def test_each_table_is_read_once_for_a_step(monkeypatch):
    fetched, fetch = [], RowReader.fetch
    monkeypatch.setattr(RowReader, "fetch", lambda self, rows: fetched.append(rows) or fetch(self, rows))
    with engine_for(tiny_model("deepseek41")) as engine:
        finish(engine, traced_job(0, random_tokens(0, 3), 5))
    assert len(fetched) == 2 * 5
