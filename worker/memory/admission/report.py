"""A plan as a table."""

from haloq.worker.memory.admission.plan import LIMIT_NAMES, Plan, format_size


def describe(plan: Plan) -> str:
    notes = {
        "vision": "the image encoder, its scratch, and room to decode the largest image",
        "scratch": f"sweeps of {plan.sweep_tokens:,} tokens, steps of {plan.max_sequences} sequences",
        "state": f"{plan.state_pages:,} pages, for contexts of up to {plan.context:,} tokens",
        "expert_cache": f"{plan.expert_slots:,} of {plan.experts:,} experts",
        "saved_prefixes": "optional, and given back first",
        "available": f"limited by {LIMIT_NAMES[plan.limited_by]}",
    }
    rows = {name: nbytes for name, nbytes in plan.items.items() if nbytes}
    rows |= {"total": plan.total_bytes, "headroom": plan.headroom_bytes, "available": plan.available_bytes}
    lines = [
        f"{name.replace('_', ' '):<16}{nbytes / 2**20:>12,.1f} MiB  {notes.get(name, '')}".rstrip()
        for name, nbytes in rows.items()
    ]
    lines.append("")
    if plan.resident:
        lines.append("All weights stay in memory.")
    else:
        lines.append("Experts are streamed from the disk.")
    if plan.most_expert_cache_bytes > plan.expert_cache_bytes:
        most = format_size(plan.most_expert_cache_bytes)
        lines.append(f"Their cache borrows what the state does not use, up to {most} in all.")
    if plan.remedy:
        lines.append(f"To keep more of them in memory, {plan.remedy}.")
    return "\n".join(lines)
