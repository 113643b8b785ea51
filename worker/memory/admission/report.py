"""A plan as a table."""

from haloq.worker.memory.admission.plan import LIMIT_NAMES, Plan
from haloq.worker.units import format_size


def describe(plan: Plan) -> str:
    if plan.host:
        lines = ["GPU memory", *_table(plan), "", "RAM", *_table(plan.in_ram()), ""]
    else:
        lines = [*_table(plan), ""]
    if plan.resident:
        lines.append(f"All weights stay in {'GPU ' if plan.host else ''}memory.")
    elif plan.host and plan.host.holds_the_rest:
        lines.append("RAM holds every expert that the GPU does not, so none is read from the disk.")
    else:
        lines.append("Experts are streamed from the disk.")
    if plan.most_expert_cache_bytes > plan.expert_cache_bytes:
        most = format_size(plan.most_expert_cache_bytes)
        lines.append(f"Their cache borrows what the state does not use, up to {most} in all.")
    if plan.remedy:
        lines.append(f"To keep more of them in memory, {plan.remedy}.")
    return "\n".join(lines)


def _table(plan: Plan) -> list[str]:
    notes = {
        "host_expert_cache": f"{plan.expert_slots:,} of {plan.experts:,} experts, pinned",
        "vision": "the image encoder, its scratch, and room to decode the largest image",
        "scratch": f"sweeps of {plan.sweep_tokens:,} tokens, steps of {plan.max_sequences} sequences",
        "state": f"{plan.state_pages:,} pages, for contexts of up to {plan.context:,} tokens",
        "expert_cache": f"{plan.expert_slots:,} of {plan.experts:,} experts",
        "saved_prefixes": "optional, and given back first",
        "available": f"limited by {LIMIT_NAMES[plan.limited_by]}",
    }
    rows = {name: nbytes for name, nbytes in plan.items.items() if nbytes}
    rows |= {"total": plan.total_bytes, "headroom": plan.headroom_bytes, "available": plan.available_bytes}
    return [
        f"{name.replace('_', ' '):<18}{nbytes / 2**20:>10,.1f} MiB  {notes.get(name, '')}".rstrip()
        for name, nbytes in rows.items()
    ]
