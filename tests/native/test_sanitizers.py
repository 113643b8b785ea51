"""The operations' tests again, in a build that stops at any stray access or undefined behaviour."""

import shutil

import pytest

from support import sanitizers
from support.shared import CHECKOUT, skip_unless_ci

STRAY_READ = """
from haloq.native import CpuBackend
from support.operands import Operands

def test_a_row_beyond_the_table():
    on = Operands(CpuBackend(1))
    on.backend.gather(on.out(1, 16), on.out(2, 16), on.put([2]))
"""


@pytest.mark.timeout(1800)
def test_the_operations_pass_under_asan_and_ubsan(tmp_path):
    if not shutil.which("g++"):
        skip_unless_ci("the sanitizers need g++")
    sanitizers.build()
    (tmp_path / "test_stray.py").write_text(STRAY_READ)
    assert "heap-buffer-overflow" in sanitizers.run_pytest(tmp_path / "test_stray.py").stderr
    finished = sanitizers.run_pytest(CHECKOUT / "tests" / "native" / "cpu")
    assert finished.returncode == 0, finished.stdout[-5000:] + finished.stderr[:10_000]
