"""Prints the tables of docs/internals/gpu-speed.md. Nothing is timed, so load changes no figure."""

from benchmarks.gpu import projection
from benchmarks.gpu.costs import Costs
from benchmarks.gpu.machines import H200, STRIX_HALO
from benchmarks.gpu.projection import Setting
from fake_gpu import bench, counting
from fake_gpu.counting import EXPERT_BYTES, HIDDEN_WIDTH, MATRICES, WIDTH

from haloq.native import row_bytes
from haloq.worker.layers.batch import tile_rows_for

CONTEXT, ANSWER_TOKENS = 65536, 512
# The sweeps are those of `haloq plan`, whose cache is a little larger than this.
REAL = Setting(STRIX_HALO, 384, 9675 / 15360, 32768, tile_rows_for(on_gpu=True, discrete=False))
DEEP = Setting(H200, 64, 1, 8192, tile_rows_for(on_gpu=True, discrete=True))
SKEWED_HITS = {1: 0.977, 16: 0.949, 64: 0.902}  # by sequences, from `cache_replay.py skewed`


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


def print_profile(work, unit, factor, digits):
    table(f"Kernel, in {unit}", "Products", "Other instructions", "Memory", "Launches")
    kernels = list(STRIX_HALO.profile(work).items())
    for name, parts in [*kernels[:6], ("the others", sum(parts for _, parts in kernels[6:]))]:
        row(name if " " in name else f"`{name}`", *(f"{factor * part:.{digits}f}" for part in parts))
    largest = max(work, key=lambda launch: launch.code_bytes)
    print(f"\n{sum(work.values()):,.0f} launches. Most code: {largest.kernel}, {largest.code_bytes:,} bytes")


def print_projection(costs):
    table(f"Prefill of {CONTEXT:,} tokens", "Seconds")
    parts, work = projection.prefill(costs, REAL, CONTEXT)
    for name, seconds in parts.items():
        row(name, span(seconds, 1))
    prefill = sum(parts.values())
    row("all", span(prefill, 1))
    row("**tokens a second**", f"**{span(CONTEXT / prefill)}**")
    print_profile(work, "seconds", 1, 1)

    table("Sequences at 64K", "Tokens/s: no reads", "uniform routing", "skewed routing", "Documents an hour")
    for sequences, skewed_hits in SKEWED_HITS.items():
        steps = [
            projection.decode(costs, REAL, sequences, CONTEXT, hits)[0]
            for hits in (1, REAL.cached_share, skewed_hits)
        ]
        documents = 3600 / (prefill + ANSWER_TOKENS * steps[-1] / sequences)
        row(sequences, *(span(sequences / step, 1) for step in steps), span(documents))
    print_profile(projection.decode(costs, REAL, 16, CONTEXT)[1], "ms for 16 sequences", 1000, 0)


def print_card(costs):
    """To hold against the rates that card.py measures."""
    table("Deep V4.1 on an H200", "Projected tokens/s")
    row("prefill of 32,768 tokens", span(32768 / sum(projection.prefill(costs, DEEP, 32768)[0].values())))
    for sequences, context in ((1, 32768), (32, 528)):
        step = projection.decode(costs, DEEP, sequences, context)[0]
        row(f"decode of {sequences} at {context:,} tokens", span(sequences / step))


counted = bench.backend("machine")
print_counts(counted)
print_projection(costs := Costs(counted))
print_card(costs)
