"""A download that makes no progress says why."""

import socket

import pytest

from haloq.worker.files import download


def test_a_server_that_does_not_answer_is_named_before_each_pause(monkeypatch, caplog):
    monkeypatch.setattr(download.time, "sleep", lambda seconds: None)
    with socket.socket() as closed, pytest.raises(download.TRANSFER_ERRORS):
        closed.bind(("127.0.0.1", 0))
        list(download.read_ranges(f"http://127.0.0.1:{closed.getsockname()[1]}/model.gguf", 0, 1))
    assert len(caplog.messages) == 2 and all("Connection refused" in text for text in caplog.messages)
