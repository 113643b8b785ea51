import os
import shutil

import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.models.families import read_layout
from support.cache_bench import UNEVEN, Bench
from support.models import tiny_model


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("types", [{}, UNEVEN])
@pytest.mark.parametrize("slots", [0, 3, 7, 17, 40, 63, 64])
def test_queued_work_sees_the_right_weights_within_the_budget(slots, types, staged):
    bench = Bench(slots, tiny_model("granitemoe", tensor_types=types), staged)
    for _ in range(12):
        bench.random_pass()
    bench.assert_right()
    assert bench.backend.peak_bytes <= max(bench.budget(slots), bench.geometry.least_bytes)


@pytest.mark.parametrize("staged", [False, True])
def test_resizing_frees_memory_and_keeps_the_weights_right(staged):
    bench = Bench(64, tiny_model("granitemoe", tensor_types=UNEVEN), staged)
    for slots in (30, 9, 50, 12, 64, 64, 20):
        bench.cache.resize(bench.budget(slots))
        assert (
            bench.budget(slots - 4)
            < bench.backend.allocated_bytes
            == bench.cache.nbytes
            <= bench.budget(slots)
        )
        for _ in range(3):
            bench.random_pass()
    bench.cache.close()
    bench.assert_right()
    assert bench.backend.allocated_bytes == 0


@pytest.mark.parametrize("slots", [20, 64])
def test_a_resize_inside_a_layer_waits_for_its_end(slots):
    bench = Bench(slots)
    for _ in bench.stream(0, range(16)):
        bench.cache.resize(bench.budget(4))
        assert bench.counters.expert_slots == slots
    assert bench.counters.expert_slots == 4
    bench.assert_right()


def test_a_resident_cache_reads_everything_once_at_the_start():
    bench = Bench(64)
    assert bench.counters.expert_read_bytes == bench.all_once
    bench.sweep()
    assert (bench.counters.expert_hits, bench.counters.expert_misses) == (64, 0)
    assert bench.counters.expert_read_bytes == bench.all_once


@pytest.mark.parametrize("slots", [8, 20, 40])
def test_a_sweep_reads_an_expert_at_most_once(slots):
    bench = Bench(slots)
    bench.sweep()
    assert bench.counters.expert_read_bytes == bench.all_once
    bench.sweep()
    assert bench.counters.expert_read_bytes < 2 * bench.geometry.resident_bytes


def test_cached_experts_come_first_in_decode():
    bench = Bench(20)
    bench.layer(1, [9, 14])
    assert bench.layer(1, [0, 3, 9, 14])[:2] == [9, 14]


def test_a_sweep_leaves_what_decode_needs():
    bench, favourites = Bench(36), [1, 6, 11, 12]
    assert bench.decode(favourites) == 16
    for _ in range(5):
        bench.decode(favourites)
    bench.sweep()
    bench.sweep()
    assert bench.decode(favourites) == 0


def test_steps_that_need_every_expert_still_hit():
    bench = Bench(48)
    misses = [bench.decode(range(16), pairs=8) for _ in range(20)]
    assert max(misses[2:]) <= 26  # LRU would miss all 64


@pytest.mark.parametrize("in_order", [False, True])
def test_a_layer_that_is_abandoned_leaves_the_cache_sound(in_order):
    bench = Bench(6)
    for layer in (0, 2, 1, 0):
        bench.cache.read_ahead(layer + 1, 1000)
        groups = bench.stream(layer, range(16), in_order, sweep=True)
        next(groups)
        groups.close()
        bench.random_pass()
    bench.assert_right()


@pytest.mark.parametrize("staged", [False, True])
def test_a_failed_read_names_the_file_and_leaves_no_half_filled_slot(tmp_path, staged):
    whole = tiny_model("granitemoe")
    path = shutil.copy(whole, tmp_path / "model.gguf")
    bench = Bench(20, path, staged)
    bench.layout = read_layout(open_gguf(whole))
    down = bench.layout.experts[3].down
    os.truncate(path, down.offset + down.nbytes - 10_000)
    for _ in range(2):
        with pytest.raises(ModelError, match=r"Cannot read .*model.gguf at byte \d+: the file ends there"):
            bench.layer(3, [2, 15])
    shutil.copyfile(whole, path)
    bench.layer(3, [2, 15])
    bench.assert_right()


def test_a_restart_begins_with_the_experts_that_were_used(tmp_path):
    favourites, usage_file = [2, 5, 7, 13], tmp_path / "new" / "usage"
    for slots in (64, 20):
        bench = Bench(slots, usage_file=usage_file)
        assert bench.decode(favourites) == 0
        bench.cache.close()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-1] + b"\xff", lambda data: b""]
)
def test_a_damaged_usage_file_costs_only_the_warm_start(tmp_path, damage):
    bench = Bench(64, usage_file=tmp_path / "usage")
    bench.decode([2, 5, 7, 13])
    bench.cache.close()
    (tmp_path / "usage").write_bytes(damage((tmp_path / "usage").read_bytes()))
    assert Bench(20, usage_file=tmp_path / "usage").decode([2, 5, 7, 13]) == 16


def test_a_cache_that_has_its_memory_back_becomes_resident_again():
    bench = Bench(64)
    cache, generation = bench.cache, bench.cache.generation
    cache.resize(bench.budget(10))
    assert not cache.resident and cache.generation != generation
    cache.resize(bench.budget(64))
    generation = cache.generation
    for _ in range(40):
        bench.decode([1, 2])
    assert cache.resident and cache.generation != generation
    for layer in range(4):
        bench.check(layer, range(16), cache.addresses(layer))
    bench.assert_right()
