import numpy as np

from haloq.native import row_bytes
from haloq.worker.files.values import decode
from support.operands import Operands


def check_any_blocks(backend, type, rows=96, width=512):
    """Every bit is random, so scales are also negative, subnormal and huge. No rounding is allowed for."""
    data = np.random.default_rng(0).integers(256, size=(rows, row_bytes(type, width)), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = decode(data.tobytes(), type.name).reshape(rows, width)
    on = Operands(backend)
    backend.gather(out := on.out(rows, width), on.raw(data, type, width), None)
    found, finite = on.get(out), np.isfinite(expected)
    assert finite.mean() > 0.8
    assert np.array_equal(found[finite], expected[finite])
    assert not np.isfinite(found[~finite]).any()
