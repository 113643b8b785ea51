"""Each wait makes progress, or names its true cause. The tests play the worker."""

import base64
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from haloq.api import NotFoundError, StoreError, Worker
from haloq.api.sources.feeding import Window
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.submission import create_batch, feed_batch
from haloq.api.store import oversize
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.store.leases import Leases
from haloq.api.store.live import LiveCall
from haloq.api.wire.status import Prefill
from support.service import (
    chat_line,
    chat_lines,
    free_port,
    made_up_answer,
    store_of,
    write_jsonl,
)

WORKER = Worker("w", ["a", "b"], "idle", 0.0, host="box", model="a", models={"a": ["a"], "b": ["b"]})


def leases_of(client, seconds=60):
    return Leases(store_of(client).connection, WORKER.id, ["a"], seconds)


@contextmanager
def slow_link(far_port, bytes_per_second):
    """Slow towards Redis. Yields its URL."""

    def relay(source, sink, rate):
        with suppress(OSError), sink:
            while data := source.recv(2**15):
                sink.sendall(data)
                time.sleep(len(data) / rate)

    def accept():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", far_port))
                for ends in ((near, far, bytes_per_second), (far, near, 10**12)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        threading.Thread(target=accept, daemon=True).start()
        yield f"redis://127.0.0.1:{listener.getsockname()[1]}/0"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["config", "set", "min-replicas-to-write", 1], "too few replicas"),
        (["config", "set", "maxmemory", 1], "is full"),
        (["replicaof", "127.0.0.1", free_port()], "read-only replica"),
    ],
)
def test_a_redis_that_refuses_writes_is_named_and_no_worker_is_blamed(redis_server, client, command, cause):
    batch = client.submit(chat_lines(1))
    redis_server.admin.execute_command(*command)
    (reason,) = client.status(batch.id).obstacles([])
    assert cause in reason and "Start one" not in reason
    assert any(cause in warning for warning in store_of(client).connection.warnings())
    with pytest.raises(TimeoutError, match=cause):
        client.wait(batch.id, timeout_seconds=0.01)


def test_an_upload_may_take_longer_than_the_timeout(redis_server):
    text = base64.b64encode(random.Random(0).randbytes(6 * 2**20)).decode()
    with slow_link(redis_server.port, 2 * 2**20) as url:
        batches = Batches(Connection(url, timeout_seconds=1.5, retries=0))
        source = JsonlSource.from_requests([chat_line("large", text)])
        batch = create_batch(batches, source)
        feed_batch(batches, batch.id, source)
        assert batches.status(batch.id).queues[0].waiting == 1


def test_a_lease_is_renewed_while_it_is_still_on_its_way_to_the_worker(client):
    batch = client.submit(chat_lines(1))
    (request,) = leases_of(client, seconds=0.001).claim(100, 1, 100)
    time.sleep(0.01)
    leases_of(client).renew([], WORKER, claiming=[batch.id])
    assert leases_of(client).finish([made_up_answer(request)]) == [True]


def test_a_submission_that_is_sent_again_says_why(client, monkeypatch):
    source, reasons = JsonlSource.from_requests(chat_lines(1)), []
    batches = store_of(client)
    batch = create_batch(batches, source)

    def cut_off(*_):
        monkeypatch.undo()
        raise StoreError("the link broke")

    monkeypatch.setattr(batches, "append", cut_off)
    feed_batch(batches, batch.id, source, Window(lambda: None, note=reasons.append))
    assert reasons == ["the link broke. Still waiting"] and client.status(batch.id).sealed


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("a", {"state": "paused", "note": "paused until noon"}, "worker w: paused until noon"),
        ("a", {"state": "loading", "problem": "the GPU is in use"}, "worker w: the GPU is in use"),
        ("b", {}, "it has 'a' loaded"),
        ("a", {"batches": ["another"]}, "waits for its turn"),
    ],
)
def test_a_batch_names_what_keeps_its_worker(client, model, changes, cause):
    batch, held_up = client.submit(chat_lines(1, model=model)), replace(WORKER, **changes)
    (reason,) = batch.notes([held_up])
    assert cause in reason and not batch.is_blocked([held_up])
    assert batch.notes([held_up, replace(WORKER, id="free", model=model)]) == []


def test_requests_in_hand_name_what_holds_them_up(client):
    batch = client.submit(chat_lines(1))
    leases_of(client).claim(100, 1, 100)
    holder = replace(WORKER, batches=[batch.id], note="waiting for free memory")
    assert client.status(batch.id).obstacles([holder]) == ["worker w: waiting for free memory"]
    assert "one that is gone" in client.status(batch.id).obstacles([])[0]


def test_a_line_that_is_too_long_for_every_worker_fails_once_nothing_else_is_left(client, monkeypatch):
    monkeypatch.setattr(oversize, "GRACE_SECONDS", 0.0)
    batch, leases = client.submit(chat_lines(2)), leases_of(client)
    long, short = leases.claim(100, 2, 100)
    leases.release([(long, 500)])

    def still_waits(contexts):
        leases.renew([], replace(WORKER, contexts=contexts))
        for _ in range(2):
            oversize.give_up_on_oversize(store_of(client), client.status(batch.id))
        return not client.status(batch.id).counts.failed

    assert still_waits({"a": 100})
    leases.finish([made_up_answer(short)])
    assert still_waits({}) and still_waits({"a": 500})
    leases.renew([], replace(WORKER, contexts={"a": 100}))
    assert client.wait(batch.id).counts.errors == {"context_length_exceeded": 1}
    assert client.retry(batch.id) == 1 and leases.claim(500, 2, 100)


def test_a_live_call_hears_that_no_answer_can_be_stored(redis_server, client):
    call = LiveCall(store_of(client).connection, streamed=False)
    call.open("/v1/completions", [{"prompt": "Hello"}], most_calls=1)
    redis_server.admin.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="is full"):
        call.renew()


def test_the_time_left_counts_a_prompt_that_is_being_read(client):
    batch, leases = client.submit(chat_lines(4)), leases_of(client)
    quick, long = leases.claim(100, 2, 100)
    holder = replace(WORKER, batches=[batch.id])
    leases.renew([long.lease], holder, prefills={batch.id: Prefill(2, 64000, 16000, 480.0)})
    assert client.status(batch.id).seconds_left == pytest.approx(480 + 640)  # two more like them
    leases.finish([made_up_answer(quick)])
    assert client.status(batch.id).seconds_left > 480
    leases.renew([long.lease], holder)
    assert client.status(batch.id).prefill is None


def test_a_batch_shows_its_label_and_its_source(client, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", chat_lines(1))
    batch = client.submit(path, label="March invoices")
    assert (batch.label, batch.source) == ("March invoices", str(path))


def test_only_a_known_worker_can_be_paused(client):
    leases_of(client).renew([], WORKER)
    with pytest.raises(NotFoundError, match="The workers are: w"):
        client.pause("nobody")
