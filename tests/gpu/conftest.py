"""These tests need a real GPU, AMD's or NVIDIA's: `pytest -m gpu`."""

from pathlib import Path

import pytest

from haloq.worker.devices.choice import choose_backend
from haloq.worker.settings import EngineSettings
from support.service import Haloq


@pytest.fixture(scope="session", autouse=True)
def choice():
    found = choose_backend(EngineSettings(Path()))
    if not found.gpu:
        pytest.skip(f"needs a GPU: {found.reason}")
    return found


@pytest.fixture(scope="session")
def card(choice):
    if not choice.gpu.discrete:
        pytest.skip("needs a GPU with memory of its own")
    return choice


@pytest.fixture
def haloq(tmp_path):
    with Haloq(tmp_path) as commands:
        del commands.environment["HALOQ_GPU_ROOT"]  # which hides real GPUs from other tests
        yield commands
