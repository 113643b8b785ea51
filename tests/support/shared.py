"""What a test may need and a machine may lack: other programs, and the fixtures beside the checkout."""

import os
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
SHARED = CHECKOUT.parent / "shared"


def skip_unless_ci(reason):
    """CI must run everything, so there a missing part is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    return shutil.which(name) or skip_unless_ci(f"{name} is not on PATH: .ci/run shows how to get it")


def shared_path(name):
    """A clone without ../shared skips in CI too."""
    if not SHARED.exists():
        pytest.skip("needs the reference fixtures in ../shared")
    if not (SHARED / name).exists():
        skip_unless_ci(f"../shared/{name} is absent")
    return SHARED / name


def fixture_path(name):
    return shared_path(f"model/fixtures/{name}")
