from dataclasses import replace

import pytest

from haloq.worker.memory.admission.plan import Plan
from haloq.worker.memory.admission.watch import CALM_SECONDS, PAUSE_SECONDS, POLL_SECONDS, MemoryWatch
from support.machine import GIB, MIB, Machine

PLAN = Plan(
    context=1024,
    max_sequences=4,
    sweep_tokens=1024,
    state_pages=10 * 1024,
    optional_state_pages=0,
    page_bytes=MIB,
    expert_cache_bytes=70 * GIB,
    least_expert_cache_bytes=GIB,
    most_expert_cache_bytes=80 * GIB,
    expert_slots=70,
    experts=100,
    resident=False,
    available_bytes=100 * GIB,
    headroom_bytes=8 * GIB,
    limited_by="host",
    items={"other_processes": 0, "dense_weights": 12 * GIB, "state": 10 * GIB, "expert_cache": 70 * GIB},
    remedy=None,
)


class Box:
    """A machine with 100 GiB, of which an engine holds all that its watch allows."""

    def __init__(self, root, plan=PLAN):
        self.machine, self.now = Machine(root), 1000.0
        self.watch = MemoryWatch(plan, root=root, clock=lambda: self.now)
        self.others_bytes = self.untouched_bytes = 0

    @property
    def free_bytes(self):
        return max(88 * GIB - self.watch.pool_bytes + self.untouched_bytes - self.others_bytes, 0)

    def run(self, seconds=POLL_SECONDS * 1.01):
        self.now += seconds
        self.machine.memory(available=self.free_bytes, own=100 * GIB - self.others_bytes - self.free_bytes)
        return self.watch.poll(self.watch.pool_bytes - self.untouched_bytes)


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


def test_a_full_plan_and_small_changes_cost_nothing(box):
    for box.others_bytes in (0, GIB, 0):
        assert not box.run()
    assert (box.watch.squeezed, box.watch.paused, box.watch.state_pages) == (False, False, PLAN.state_pages)


def test_the_cache_has_what_the_state_does_not_hold(box):
    assert [box.watch.cache_bytes(gib * GIB) for gib in (0, 4, 10)] == [80 * GIB, 76 * GIB, 70 * GIB]


def test_a_growing_neighbour_always_finds_most_of_the_headroom(box):
    for box.others_bytes in range(0, 70 * GIB, GIB):
        box.run()
        assert box.free_bytes >= 6 * GIB
    assert box.watch.squeezed
    assert box.watch.paused


def test_planned_memory_that_is_not_yet_touched_is_not_taken_for_free(box):
    box.untouched_bytes, box.others_bytes = 30 * GIB, 20 * GIB
    box.run()
    assert box.watch.pool_bytes <= 60 * GIB


def test_an_engine_that_holds_little_of_its_plan_is_not_disturbed(tmp_path):
    small = {
        "expert_cache_bytes": 2 * GIB,
        "most_expert_cache_bytes": 2 * GIB,
        "optional_state_pages": 68 * 1024,
    }
    box = Box(tmp_path, replace(PLAN, **small))
    assert box.watch.state_pages == 78 * 1024
    box.untouched_bytes, box.others_bytes = 77 * GIB, 20 * GIB
    box.run()
    assert (box.watch.squeezed, box.watch.paused, box.watch.cache_bytes(GIB)) == (False, False, 2 * GIB)
    assert 50 * 1024 < box.watch.state_pages <= 58 * 1024


def test_admission_resumes_soon_and_memory_comes_back_later(box):
    box.others_bytes = 30 * GIB
    assert box.run()
    box.others_bytes = 0
    assert not box.run(PAUSE_SECONDS)
    assert (box.watch.paused, box.watch.squeezed) == (False, True)
    assert box.run(CALM_SECONDS)
    assert box.watch.pool_bytes == PLAN.pool_bytes


def test_a_steady_neighbour_causes_no_swinging(box):
    box.others_bytes = 30 * GIB
    assert [box.run(1) for _ in range(30)].count(True) == 1


def test_no_state_is_promised_when_nothing_is_left(box):
    box.others_bytes = 85 * GIB
    box.run()
    assert (box.watch.state_pages, box.watch.cache_bytes(0)) == (0, PLAN.least_expert_cache_bytes)


@pytest.mark.parametrize("sign", [{"swapped_bytes": 10 * MIB}, {"waited_seconds": 0.3}])
def test_swapping_or_pressure_costs_a_bounded_amount_for_as_long_as_it_lasts(box, sign):
    for second in range(1, 30):
        box.machine.strain(**{name: rate * second for name, rate in sign.items()})
        box.run(1)
        assert 60 * GIB <= box.watch.pool_bytes < 80 * GIB
    assert not box.watch.paused
    for _ in range(30):
        box.run(1)
    assert not box.watch.squeezed


def test_pressure_elsewhere_costs_nothing_while_much_is_free(box):
    box.others_bytes = -20 * GIB
    for second in range(1, 10):
        box.machine.strain(waited_seconds=second)
        assert not box.run(1)


def test_the_machine_is_not_read_at_every_call(box):
    box.run()
    box.others_bytes = 30 * GIB
    assert not box.run(POLL_SECONDS / 10)
