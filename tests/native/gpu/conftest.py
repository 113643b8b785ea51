from functools import cache

import pytest
from fake_gpu import bench


@pytest.fixture(scope="session")
def backend():
    return cache(bench.backend)


@pytest.fixture(scope="session")
def checked_cache(tmp_path_factory):
    """Shared, so that the kernels are checked once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def gpu(tmp_path, monkeypatch, checked_cache):
    """Gives this process a GPU of its own, and returns the variables that give it to others."""
    variables = bench.environment("shim", tmp_path / "gpu") | {"HALOQ_CACHE": str(checked_cache)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def card(tmp_path, monkeypatch, checked_cache):
    """The same with a discrete GPU of NVIDIA's."""
    variables = bench.nvidia_environment(tmp_path / "card") | {"HALOQ_CACHE": str(checked_cache)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return variables
