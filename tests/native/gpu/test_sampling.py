"""The sampler on an emulated GPU."""

import pytest

from haloq.worker.engine.sampling import Drawn
from support.sampling import Feeder, varied_rows


@pytest.mark.parametrize(
    ("engine", "vocabulary", "workspace_bytes"),
    [("shim", 9001, 4000), ("machine", 33, 4000), ("machine", 270_001, 2**17)],
)
def test_it_draws_what_the_cpu_does(backend, engine, vocabulary, workspace_bytes):
    rows, logits = varied_rows(vocabulary)
    on_gpu = Feeder(vocabulary, len(rows), backend(engine, workspace_bytes=workspace_bytes)).draw(
        rows, logits
    )
    for found, expected in zip(on_gpu, Feeder(vocabulary, len(rows)).draw(rows, logits), strict=True):
        if isinstance(expected, Drawn):
            assert found[:2] == expected[:2]
            assert found[2:4] == pytest.approx(expected[2:4], abs=1e-5, nan_ok=True)
            assert list(found.top) == [(token, pytest.approx(own, abs=1e-5)) for token, own in expected.top]
        else:
            assert repr(found) == repr(expected)
