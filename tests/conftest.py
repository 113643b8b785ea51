"""Fixtures for every test that needs a Redis or the command."""

import pytest

from haloq.api import Client
from support.models import tiny_model
from support.service import Haloq, RedisServer


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def client(redis_server):
    with Client(redis_server.url) as client:
        yield client


@pytest.fixture
def haloq(tmp_path):
    with Haloq(tmp_path) as commands:
        yield commands


@pytest.fixture(scope="session")
def model():
    return tiny_model("granitemoe")
