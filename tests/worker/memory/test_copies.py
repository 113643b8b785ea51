"""Loading a model: from two disks, and with progress."""

import os
import shutil

import numpy as np
import pytest

from haloq.worker.engine.loading import open_engine
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.disk import finish, host_buffer, open_reader
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from haloq.worker.settings import EngineSettings
from support.engines import all_logits, engine_for, random_tokens
from support.models import tiny_model


def test_both_disks_serve_one_queue_of_reads(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(b"1" * 4096)
    second.write_bytes(b"2" * 4096)  # they differ only so that the test can tell which was read
    reader, target = open_reader([first], 1, [{first: second}]), host_buffer(256)
    spans, seen = np.array([[0, 0, 1, place] for place in range(256)]), set()
    while len(seen) < 2:
        finish(reader.start(spans, target.ctypes.data, target))
        seen |= set(target.tobytes())
    assert seen == set(b"12")


def test_a_copy_changes_no_bit_and_is_really_read(tmp_path):
    model = tiny_model("granitemoe")
    copy, tokens = shutil.copy(model, tmp_path / "copy.gguf"), random_tokens(0, 20)
    least_bytes = Geometry(read_layout(open_gguf(model))).least_bytes
    with engine_for(model) as engine:
        expected = all_logits(engine, tokens)
    with engine_for(model, model_copies=(copy,), expert_cache_bytes=least_bytes) as engine:
        assert np.array_equal(all_logits(engine, tokens), expected)
        os.truncate(copy, 0)
        with pytest.raises(ModelError, match=r"copy\.gguf"):
            for _ in range(100):
                all_logits(engine, tokens)


def test_another_model_is_refused_as_a_copy():
    with pytest.raises(ModelError, match="is not a copy of"):
        engine_for(tiny_model("granitemoe"), model_copies=(tiny_model("granitemoe", seed=7),))


def test_a_resident_model_is_loaded_at_the_start_and_says_how_far_it_has_come():
    counters, shares = Counters(), []
    settings = EngineSettings(tiny_model("granitemoe"), backend="cpu", threads=1)
    with open_engine(settings, lambda: shares.append(counters.loaded_share), counters=counters) as engine:
        assert shares == sorted(shares) and shares[0] < 0.5 and shares[-1] > 0.99
        loaded_bytes = counters.expert_read_bytes
        all_logits(engine, random_tokens(0, 20))
        assert counters.expert_read_bytes == loaded_bytes > 0
