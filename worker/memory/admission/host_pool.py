"""The second pool's share of a plan: beside a discrete GPU, RAM holds the experts that the GPU does not."""

from dataclasses import replace

from haloq.worker.errors import AdmissionError
from haloq.worker.memory.admission.limits import available_for, ceilings, remedy_for
from haloq.worker.memory.admission.plan import LIMIT_NAMES, HostPool, Plan
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.experts.policy import passing_slots
from haloq.worker.units import format_size


def with_host_pool(
    plan: Plan, geometry: Geometry, reading: Reading, items: dict[str, int], asked_bytes: int | None
) -> Plan:
    """`plan` is the GPU's, and `items` is what RAM must hold besides experts."""
    found = ceilings(reading, sum(items.values()))
    lowest, limit = found[0], LIMIT_NAMES[found[0].name]
    least_bytes = 0 if plan.resident else geometry.least_bytes
    if lowest.room_bytes < least_bytes:
        needed = format_size(available_for(lowest, least_bytes - lowest.room_bytes), round_up=True)
        raise AdmissionError(
            f"Beside the GPU's memory, this model needs {needed} of RAM, but {limit} has "
            f"{format_size(max(lowest.available_bytes, 0))} available. To run it, {remedy_for(found)}."
        )
    slots, covered = [0] * len(geometry.slot_bytes), True
    if not plan.resident:
        if asked_bytes is not None and not least_bytes <= asked_bytes <= lowest.room_bytes:
            raise AdmissionError(
                f"--host-expert-cache must be from {format_size(least_bytes, round_up=True)} to "
                f"{format_size(lowest.room_bytes)} for this model and {limit}."
            )
        pairs = list(
            zip(geometry.resident_slots, geometry.slots_within(plan.expert_cache_bytes), strict=True)
        )
        # With room to spare, a third of the GPU's slots follow the routing, and their experts are in RAM too.
        passing = [passing_slots(on_gpu, geometry.experts) for _, on_gpu in pairs]
        needed_slots = [total - on_gpu + each for (total, on_gpu), each in zip(pairs, passing, strict=True)]
        spare_slots = [max(on_gpu // 3 - each, 0) for (_, on_gpu), each in zip(pairs, passing, strict=True)]
        wanted_bytes = geometry.bytes_of(needed_slots) + geometry.bytes_of(spare_slots)
        wanted_bytes += sum(geometry.slot_bytes)  # each class's share is rounded down
        slots = geometry.slots_within(
            min(wanted_bytes, lowest.room_bytes) if asked_bytes is None else asked_bytes
        )
        covered = all(have >= need for have, need in zip(slots, needed_slots, strict=True))
    host = HostPool(
        available_bytes=lowest.available_bytes,
        headroom_bytes=lowest.headroom_bytes,
        limited_by=lowest.name,
        items=items | {"host_expert_cache": geometry.bytes_of(slots)},
        least_expert_cache_bytes=least_bytes,
        holds_the_rest=covered,
    )
    remedy = None if covered or asked_bytes is not None else remedy_for(found)
    return replace(plan, host=host, host_expert_slots=sum(slots), remedy=remedy)
