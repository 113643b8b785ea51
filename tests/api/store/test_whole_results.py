"""Results that outgrow Redis, and results that go or change while they are read. The test is the worker."""

import os
from contextlib import closing
from dataclasses import replace

import pytest

from haloq.api import Client, HaloqError
from haloq.api.sources import feeding
from haloq.api.sources.feeding import Window
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.submission import create_batch, feed_batch
from haloq.api.store.leases import Leases
from haloq.api.store.spool import Spool
from haloq.api.wire.errors import IncompleteError, NotFoundError, StoreFullError
from haloq.api.wire.results import Failure
from support.service import RedisServer, chat_line, chat_lines, made_up_answer, store_of, wait_until

MAXMEMORY_MIB = 4


@pytest.fixture
def small(tmp_path):
    with (
        RedisServer(tmp_path / "redis", maxmemory=f"{MAXMEMORY_MIB}mb", appendonly="no") as server,
        Client(server.url) as client,
    ):
        yield store_of(client)


class Answerer:
    """As a worker does, it keeps what a full Redis refuses."""

    def __init__(self, batches, size_bytes):
        self._leases, self._size_bytes = Leases(batches.connection, "test", [], 600), size_bytes
        self._answered = []

    def work(self):
        try:
            for each in [] if self._answered else self._leases.claim(9999, 8, 10**9, 2**16):
                self._answered.append(made_up_answer(each, os.urandom(self._size_bytes).hex()))
            while self._answered:
                del self._answered[: len(self._leases.finish(self._answered, 2**18))]
        except StoreFullError:
            pass


def heavy_source(count):
    return JsonlSource.from_requests(chat_line(number, os.urandom(10_000).hex()) for number in range(count))


def finish(batches, batch_id, step):
    wait_until(lambda: step() or batches.status(batch_id).finished, every=0)


def test_results_ten_times_redis_pass_through_a_spool(small, tmp_path):
    source, worker = heavy_source(400), Answerer(small, MAXMEMORY_MIB * 2**20 // 40)
    batch, path = create_batch(small, source), tmp_path / "spool.sqlite"
    with closing(Spool(small, batch.id, path)) as spool:

        def step():
            worker.work()
            spool.relieve()

        feed_batch(small, batch.id, source, Window(step, take_results=spool.take))
        finish(small, batch.id, step)
    assert path.stat().st_size > 10 * MAXMEMORY_MIB * 2**20
    with closing(Spool(small, batch.id, path)) as again:
        assert [result.custom_id for result in again.results()] == [str(number) for number in range(400)]
    with pytest.raises(IncompleteError, match=r"outgrew Redis, and were moved to .*spool.sqlite"):
        list(small.results(batch.id))


def test_one_result_may_be_larger_than_redis(small, tmp_path):
    source, worker = JsonlSource.from_requests(chat_lines(2)), Answerer(small, MAXMEMORY_MIB * 2**20)
    feed_batch(small, (batch := create_batch(small, source)).id, source)
    with closing(Spool(small, batch.id, tmp_path / "spool.sqlite")) as spool:
        finish(small, batch.id, lambda: worker.work() or spool.relieve())
        assert [len(result.text) for result in spool.results()] == [2 * MAXMEMORY_MIB * 2**20] * 2


def test_a_spool_that_cannot_be_written_loses_nothing(small, tmp_path):
    source = JsonlSource.from_requests(chat_lines(3))
    feed_batch(small, (batch := create_batch(small, source)).id, source)
    finish(small, batch.id, Answerer(small, 10).work)
    (blocked := tmp_path / "file").write_text("")
    with closing(Spool(small, batch.id, blocked / "spool.sqlite")) as spool:
        spool.relieve()  # they fit, so it has nothing to do
        with pytest.raises(HaloqError, match=r"cannot be kept in .*spool.sqlite"):
            spool.take()
        assert len(list(spool.results())) == 3


def test_waiting_without_an_output_names_the_results_that_fill_redis(small, monkeypatch):
    monkeypatch.setattr(feeding, "_BUFFER_SECONDS", 0.5)
    source = heavy_source(400)
    batch = create_batch(small, source)
    with pytest.raises(StoreFullError, match=f"results of {batch.id}.*--output"):
        feed_batch(small, batch.id, source, Window(Answerer(small, 10_000).work))


@pytest.fixture
def ended(client):
    """A batch of several pages, in which every tenth line has failed."""
    batch, leases = client.submit(chat_lines(600)), Leases(store_of(client).connection, "test", [], 60)
    failure = Failure("engine_crashed", "it did")
    leases.finish(
        [
            (leased, result if result.line % 10 else replace(result, body=None, failure=failure))
            for leased, result in map(made_up_answer, leases.claim(9999, 600, 10**9))
        ]
    )
    return client.status(batch.id)


@pytest.mark.parametrize(
    ("disturb", "error", "cause"),
    [
        (lambda store, batch: store.delete(batch.id), NotFoundError, "deleted, or expired, while"),
        (lambda store, batch: store.retry(batch.id), IncompleteError, "retried while"),
        (lambda store, batch: store.discard_all(batch, "output"), IncompleteError, "output file was deleted"),
    ],
)
def test_results_that_go_while_they_are_read_are_reported(client, ended, disturb, error, cause):
    results = client.results(ended.id)
    next(results)
    disturb(store_of(client), ended)
    with pytest.raises(error, match=cause):
        list(results)


def test_the_errors_stay_whole_without_the_answers(client, ended):
    store_of(client).discard_all(ended, "output")
    assert len(list(store_of(client).results(ended.id, "errors"))) == 60
