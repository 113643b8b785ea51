"""The shares in docs/internals/performance.md rest on these counts."""

import math

from benchmarks.versus.batches import Batch

from haloq.worker.files.gguf import open_gguf
from haloq.worker.models.families import read_layout
from support.models import tiny_model


def test_a_profile_counts_each_multiplication_of_decode():
    model, sequences, prompt_tokens, steps = tiny_model("granitemoe"), 2, 32, 3
    layout = read_layout(open_gguf(model))
    decode = Batch(sequences, prompt_tokens, steps + 1).profile(model, threads=1)["decode"]

    def multiplications(prefix):
        return sum(
            work["integer"] + work["float"] for name, work in decode.items() if name.startswith(prefix)
        )

    def values(infos):
        return sum(math.prod(info.shape) for info in infos)

    matrices = [info for name, info in layout.dense.items() if name.startswith("blk.") and info.shape[1:]]
    assert multiplications("matmul") == sequences * steps * values([*matrices, layout.tensors["output"]])
    one_expert = values(info for infos in layout.experts.values() for info in infos) // layout.expert_count
    assert multiplications("experts") == sequences * steps * layout.experts_used * one_expert
    seen = sum(range(prompt_tokens + 1, prompt_tokens + steps + 1))
    assert (
        multiplications("attention") == sequences * seen * layout.layers * 2 * layout.heads * layout.head_size
    )
