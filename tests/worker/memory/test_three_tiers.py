"""The expert cache beside a discrete GPU. The tiny model has 4 layers of 16 experts."""

import numpy as np
import pytest

from support.cache_bench import UNEVEN, Bench
from support.lazy_backend import LazyCard
from support.models import tiny_model


def card_bench(slots, host_slots, eager=False, path=None):
    return Bench(slots, path, card=LazyCard(eager), host_slots=host_slots)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("types", [{}, UNEVEN])
@pytest.mark.parametrize(("slots", "host_slots"), [(0, 1), (3, 20), (20, 3), (17, 25), (30, 44), (7, 64)])
def test_queued_work_sees_the_right_weights_within_both_budgets(slots, host_slots, types, eager):
    bench = card_bench(slots, host_slots, eager, tiny_model("granitemoe", tensor_types=types))
    for _ in range(12):
        bench.random_pass()
    bench.assert_right()
    least = bench.geometry.least_bytes
    assert bench.backend.peak_bytes <= max(bench.budget(slots), least)
    assert bench.backend.bus.peak_bytes <= max(bench.budget(host_slots), least)


@pytest.mark.parametrize("eager", [False, True])
def test_either_pool_may_be_resized_at_any_time(eager):
    bench = card_bench(30, 44, eager)
    for _ in range(40):
        slots, host_slots = bench.random.integers(2, 66, 2).tolist()
        bench.cache.resize(bench.budget(slots))
        bench.random_pass()
        bench.cache.resize_host(bench.budget(host_slots))
        bench.random_pass()
        assert bench.backend.allocated_bytes <= bench.budget(slots)
        assert bench.backend.bus.allocated_bytes <= bench.budget(host_slots)
    bench.assert_right()
    bench.cache.close()
    assert bench.backend.allocated_bytes == bench.backend.bus.allocated_bytes == 0


def test_two_pools_that_each_hold_a_part_need_no_disk_and_no_wait():
    bench = card_bench(36, 50)
    counters, waits = bench.counters, bench.backend.host_waits
    assert counters.expert_read_bytes == bench.all_once
    for _ in range(30):
        bench.random_pass()
    assert bench.backend.host_waits == waits
    bench.cache.resize(bench.budget(27))  # as when the state takes back what the cache had borrowed
    bench.sweep()
    bench.assert_right()
    assert counters.expert_read_bytes == bench.all_once and not counters.expert_misses
    assert 0 < counters.expert_host_hits < counters.expert_hits


def test_hits_are_handed_out_after_the_misses_have_set_out_and_before_they_land():
    bench = card_bench(24, 64)
    bench.backend.wait(bench.backend.fence())
    before, stream = bench.backend.bus.fence(), bench.stream(1, range(16))
    assert next(stream) == list(range(10, 16))
    bench.backend.wait(bench.backend.fence())
    assert not bench.backend.transferred(before + 1) and bench.backend.bus.fence() > before
    assert sorted(expert for group in stream for expert in group) == list(range(10))
    bench.assert_right()


def test_the_anchored_experts_follow_the_routing_without_the_disk():
    bench = card_bench(36, 40)  # 24 are anchored, so the 28 in use fit only if anchors move
    for _ in range(12):
        bench.decode(range(7), pairs=8)
    moved = bench.counters.expert_transfer_bytes
    bench.decode(range(7), pairs=8)
    assert bench.counters.expert_transfer_bytes == moved
    bench.decode(range(16))
    bench.assert_right()
    assert bench.counters.expert_read_bytes == bench.all_once


def test_the_disk_is_left_alone_again_once_ram_comes_back():
    bench = card_bench(30, 48)
    bench.cache.resize_host(bench.budget(10))
    assert bench.decode(range(16))
    bench.cache.resize_host(bench.budget(48))
    misses = [bench.decode(range(16)) for _ in range(4)]
    bench.assert_right()
    assert misses[0] and not misses[-1]


@pytest.mark.parametrize("in_order", [False, True])
def test_a_layer_that_is_abandoned_leaves_all_tiers_sound(in_order):
    bench = card_bench(8, 12)
    for layer in range(4):
        groups = bench.cache.stream(layer, np.arange(16), np.ones(16, int), in_order, False)
        next(groups)
        groups.close()
        bench.random_pass()
    bench.assert_right()
