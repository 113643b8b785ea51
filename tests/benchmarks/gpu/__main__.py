"""Prints the tables of docs/internals/gpu-speed.md. Nothing is timed, so load changes no figure."""

from benchmarks.gpu import projection
from benchmarks.gpu.costs import Costs
from fake_gpu import bench, counting
from fake_gpu.counting import EXPERT_BYTES, HIDDEN_WIDTH, MATRICES, WIDTH

from haloq.native import row_bytes


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings):
    print()
    row(*headings)
    row(*["---"] * len(headings))


def span(values, digits=0):
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in sorted(values)))


def print_counts(backend):
    def decoding(launches, weight_bytes):
        loaded = counting.total(launches, "weight_bytes") / weight_bytes
        lines = counting.total(launches, "weight_lines") / counting.total(launches, "weight_loads")
        return f"{counting.share_of_memory_time(launches, weight_bytes):.0%}", f"{loaded:.2f}", f"{lines:.1f}"

    table(
        "Product", "Prefill: useful WMMA", "Decode: cycles / memory time", "Loads of a byte", "Lines a load"
    )
    for name, shape in MATRICES.items():
        type, outputs, width = shape[:3]
        prefill, decode = (counting.count_product(backend, rows, *shape) for rows in (512, 16))
        share = counting.useful_share(prefill, 512 * outputs * width)
        row(f"`{name}`, {type.name}", f"{share:.0%}", *decoding(decode, outputs * row_bytes(type, width)))
    for tokens, experts, pairs in ((32768, 3, 1), (8192, 8, 16)):
        sizes = counting.expert_sizes(tokens, experts)
        share = counting.useful_share(
            counting.count_experts(backend, sizes), 3 * sum(sizes) * WIDTH * HIDDEN_WIDTH
        )
        label = f"experts: sweep of {tokens:,}; decode with {pairs} of 16 rows"
        row(label, f"{share:.0%}", *decoding(counting.count_experts(backend, [pairs] * 6), 6 * EXPERT_BYTES))


def print_projection(costs):
    table("Prefill of 65,536 tokens", "Seconds")
    parts = projection.prefill(costs)
    for name, seconds in parts.items():
        row(name, span(seconds, 1))
    seconds = sum(parts.values())
    row("all", span(seconds, 1))
    row("**tokens a second**", f"**{span(projection.CONTEXT / seconds)}**")

    table("Sequences at 64K", "GPU, ms a step", "Tokens/s: uniform routing", "skewed routing", "no reads")
    for sequences, skewed_hits in projection.SKEWED_HITS.items():
        step = projection.decode(costs, sequences)
        reads = [projection.decode_reads(sequences, hits) for hits in (projection.CACHED_SHARE, skewed_hits)]
        row(sequences, span(1000 * step), *(span(sequences / (step + each), 1) for each in (*reads, 0)))


counted = bench.backend("machine")
print_counts(counted)
print_projection(Costs(counted))
