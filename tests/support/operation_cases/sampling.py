"""Sampling, where its outcome is certain. tests/native/test_sampling.py has the random draws."""

import numpy as np

from haloq.native import Type
from haloq.native.sample_rows import RESULT, FixedSettings, pack_step
from support.operation_cases.case import Result, cases


@cases(5, width=(7, 256, 1031))
def sample(on, random, rows, pick, width):
    logits = np.round(random.normal(rows, width, deviation=4))[pick]
    allowed = random.integers(2, size=(rows, width + -width % 32)) > 0
    allowed[:, 3] = True
    fixed = FixedSettings(0, width, sharpness=0).pack()
    settings = [np.frombuffer(fixed + pack_step(0, 5, -1, row, -1, -1, 0), np.int32) for row in range(rows)]
    masks = on.put(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    out = on.out(len(logits), RESULT.itemsize // 4, Type.I32)
    on.backend.sample(out, on.put(logits), on.put(settings[pick]), masks, on.out(1, width, Type.I32))
    found = on.get(out).copy().view(RESULT)
    top = found["alternatives"][:, 0, :5]

    def expected():
        masked = np.where(allowed[pick, :width], logits, -np.inf)
        plain, within = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (logits, masked))
        token, best = masked.argmax(1)[:, None], np.argsort(-logits, kind="stable")[:, :5]
        own = [np.take_along_axis(x, ids, 1) for x, ids in ((plain, token), (within, token), (plain, best))]
        return np.hstack([token / 256, best / 256, *own])

    logprobs = found["logprob"], found["masked_logprob"], top["logprob"]
    return Result(np.hstack([found["token"] / 256, top["token"] / 256, *logprobs]), expected)
