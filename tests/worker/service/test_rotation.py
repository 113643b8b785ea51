from haloq.worker.service.rotation import Rotation, Swap

LIVE = 200


def loaded(load_seconds=1):
    rotation = Rotation(least_turn_seconds=60)
    rotation.note_load(0, load_seconds)
    return rotation


def test_a_model_without_work_makes_way_for_the_most_urgent():
    assert loaded().next_swap(2, None, {}) is None
    assert loaded().next_swap(2, None, {"b": 0, "c": 5, "d": 5}) == Swap("c", at_once=True)


def test_a_model_with_work_has_its_turn_which_is_longer_if_it_loads_slowly():
    assert loaded().next_swap(59, 0, {"b": LIVE}) is None
    assert loaded().next_swap(60, 0, {"b": LIVE}) == Swap("b", at_once=True)
    assert loaded(load_seconds=30).next_swap(299, 0, {"b": LIVE}) is None


def test_equals_take_long_turns_and_lower_priorities_wait():
    assert loaded().next_swap(599, 0, {"b": 0}) is None
    assert loaded().next_swap(600, 0, {"b": 0}) == Swap("b", at_once=False)
    assert loaded().next_swap(10**6, 0, {"b": -1}) is None


def test_a_chat_beside_a_batch_swaps_once_each_way():
    rotation, model, swaps, asked = loaded(), "batch", [], False
    for second in range(1000):
        asked |= second in range(10, 500, 20)
        waiting = {"batch": 0} | ({"chat": LIVE} if asked else {})
        if (own := waiting.pop(model, None)) is not None:
            rotation.note_work(second, own)
            asked &= model != "chat"
        if swap := rotation.next_swap(second, own, waiting):
            model = swap.model
            swaps.append((second, model))
            rotation.note_load(second, 1)
    assert swaps == [(60, "chat"), (550, "batch")]
