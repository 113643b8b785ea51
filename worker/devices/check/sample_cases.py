"""A case for sampling, whose rows take each path of its kernels."""

import numpy as np

from haloq.native.sample_rows import RESULT, FixedSettings, pack_step
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.check.row_cases import Rows

_ALTERNATIVES = 3


def sample(o: Operands, width: int) -> Rows:
    kinds = [
        FixedSettings(0, width, sharpness=0),
        FixedSettings(1, width - 300, sharpness=1.25, repetition=1.5),
        FixedSettings(2, width, top_k=4, sharpness=0.1),
        FixedSettings(3, width, top_k=90, sharpness=0.5, top_p=0.3, widest_gap=2, repetition=0.7),
        FixedSettings(4, width - 1, top_p=0.05),
        FixedSettings(5, width),
    ]
    rows = len(kinds)
    logits = np.round(o.normal(rows, width, 16)) / 8  # with ties
    masks = o.random.integers(-(2**31), 2**31, (rows, -(-width // 32)))
    adjustments = o.normal(rows, width, 0.5).view(np.int32)
    settings = []
    for row, fixed in enumerate(kinds):
        forced, mask, adjusted = 77 if row == 5 else -1, row if row % 3 == 0 else -1, row if row % 2 else -1
        step = pack_step(row, _ALTERNATIVES, forced, mask, adjusted, 300 + row, 0x40E00001)
        settings.append(np.frombuffer(fixed.pack() + step, np.int32))
    out, table = o.output(rows, RESULT.itemsize // 4, int), o.tensor(adjustments)
    o.backend.sample(out, o.rows(logits), o.rows(settings), o.tensor(masks), table)

    results = o.read(out)[:, : RESULT.itemsize // 4].copy().view(RESULT)
    top = results["alternatives"][:, 0, :_ALTERNATIVES]
    edited = o.read(table)[range(rows), range(300, 300 + rows)][o.keep, None].copy()
    # As bytes, so that an error of one is far beyond the tolerance.
    whole = np.hstack([results["token"], results["checksum"].view(np.int32), top["token"], edited])
    return np.hstack(
        [whole.view(np.uint8) / 16, results["logprob"], results["masked_logprob"], top["logprob"]]
    )
