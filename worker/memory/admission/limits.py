"""From a reading of the machine to the room that an engine has, and what to do when that is too little."""

from dataclasses import dataclass

from haloq.worker.memory.admission.plan import Limit
from haloq.worker.memory.admission.reading import Reading

_HEADROOM_SHARE = 15
_LEAST_HEADROOM_BYTES = 32 * 2**20
_MOST_HEADROOM_BYTES = 8 * 2**30
# Nothing swaps on a card, so its headroom is only for the driver's rounding and for a desktop.
_CARD_HEADROOM_SHARE = 32
_CARD_HEADROOM_BYTES = 256 * 2**20, 2 * 2**30
_GPU_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Ceiling:
    name: Limit
    available_bytes: int
    headroom_bytes: int
    room_bytes: int  # for the weights, scratch, state and cache
    is_card: bool = False  # the memory of a discrete GPU


def headroom_for(available_bytes: int) -> int:
    return min(max(available_bytes // _HEADROOM_SHARE, _LEAST_HEADROOM_BYTES), _MOST_HEADROOM_BYTES)


def _card_headroom_for(available_bytes: int) -> int:
    least, most = _CARD_HEADROOM_BYTES
    return min(max(available_bytes // _CARD_HEADROOM_SHARE, least), most)


def available_for(ceiling: Ceiling, lacking_bytes: int) -> int:
    """What would have to be available for so much more room. The headroom grows with it."""
    used_bytes = ceiling.available_bytes - ceiling.headroom_bytes + lacking_bytes
    if ceiling.is_card:
        return used_bytes + _card_headroom_for(
            used_bytes * _CARD_HEADROOM_SHARE // (_CARD_HEADROOM_SHARE - 1) + 1
        )
    return used_bytes + headroom_for(used_bytes * _HEADROOM_SHARE // (_HEADROOM_SHARE - 1) + 1)


def ceilings(reading: Reading, host_only_bytes: int) -> list[Ceiling]:
    """On RAM, lowest first. An integrated GPU's limit is one, but our processes do not count against it."""

    def ceiling(name: Limit, available: int, taken: int) -> Ceiling:
        return Ceiling(name, available, headroom_for(available), available - headroom_for(available) - taken)

    found = [ceiling("host", reading.host_bytes + reading.own_bytes, host_only_bytes)]
    if reading.cgroup_bytes is not None:
        found.append(ceiling("cgroup", reading.cgroup_bytes + reading.own_bytes, host_only_bytes))
    if reading.gpu_bytes is not None and not reading.discrete:
        found.append(ceiling("gpu", reading.gpu_bytes, 0))
    return sorted(found, key=lambda ceiling: ceiling.room_bytes)


def card_ceiling(available_bytes: int) -> Ceiling:
    headroom_bytes = _card_headroom_for(available_bytes)
    return Ceiling("gpu", available_bytes, headroom_bytes, available_bytes - headroom_bytes, is_card=True)


def remedy_for(found: list[Ceiling]) -> str:
    """How to raise the lowest ceiling."""
    if found[0].is_card:
        return "give haloq more GPU memory (stop other programs on the GPU; see --gpu-memory)"
    if found[0].name == "gpu":
        ram_bytes = next(ceiling.available_bytes for ceiling in found if ceiling.name == "host")
        pages = -(-ram_bytes // 2**30) * 2**30 // _GPU_PAGE_BYTES
        return f"raise the GPU's memory limit with the boot setting ttm.pages_limit={pages}"
    if found[0].name == "cgroup":
        return "raise the memory limit of the container or service"
    return "free some memory (close programs; keep the BIOS's share for graphics small)"
