"""Results that outgrow Redis, and results that go or change while they are read. The test is the worker."""

import json
import os
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from haloq.api import Client, HaloqError
from haloq.api.http.keeper import take_results
from haloq.api.http.result_files import ResultFile
from haloq.api.schedules.schedule import Schedule
from haloq.api.schedules.store import Schedules
from haloq.api.schedules.timetable import Timetable
from haloq.api.sources.feeding import Window
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.submission import create_batch, feed_batch
from haloq.api.store.batches import Batches
from haloq.api.store.leases import Leases
from haloq.api.store.spool import Spool
from haloq.api.wire.errors import IncompleteError, NotFoundError, StoreFullError
from haloq.api.wire.results import Failure
from support.page import PageRoutes
from support.service import (
    RedisServer,
    chat_line,
    chat_lines,
    made_up_answer,
    read_jsonl,
    store_of,
    wait_until,
    write_jsonl,
)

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


def test_a_plain_wait_ends_and_its_results_can_be_written(small, haloq, tmp_path):
    lines = [chat_line(number, os.urandom(5_000).hex()) for number in range(400)]
    redis, worker = ["--redis", small.connection.url], Answerer(small, 20_000)
    command = haloq.start("submit", write_jsonl(tmp_path / "in.jsonl", lines), "--wait", *redis)
    wait_until(lambda: worker.work() or command.process.poll() is not None, every=0.01)
    assert "the results outgrew Redis" in command.finish().stderr
    haloq("results", command.stdout.strip(), "--output", tmp_path / "out.jsonl", *redis)
    assert [line["custom_id"] for line in read_jsonl(tmp_path / "out.jsonl")] == list(map(str, range(400)))


@pytest.mark.parametrize(
    "keeper", ["scheduler", *(pytest.param(each, marks=pytest.mark.slow) for each in ("submit", "serve"))]
)
def test_a_keeper_that_returns_to_a_full_redis_empties_it(small, haloq, tmp_path, keeper):
    source, redis = write_jsonl(tmp_path / "in.jsonl", chat_lines(12)), ["--redis", small.connection.url]

    def start():
        if keeper == "submit":
            return haloq.start("submit", source, "--output", tmp_path / "out.jsonl", *redis), None
        return haloq.server(redis[1]) if keeper == "serve" else (haloq.start(keeper, *redis), None)

    command, base_url = start()
    if keeper == "scheduler":
        schedules = Schedules(small.connection)
        timetable = Timetable("0 2 1 1 *", "UTC")
        schedules.save(Schedule("n", Recipe([str(source)]), timetable, str(tmp_path), settle_seconds=0))
        schedules.run_now("n")
    elif keeper == "serve":
        api = openai.OpenAI(base_url=base_url, api_key="unused")
        file = api.files.create(file=source, purpose="batch")
        api.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    (batch,) = wait_until(lambda: [each for each in small.active() if each.sealed])
    command.process.terminate()
    command.process.wait()
    with small.connection.commands() as admin:  # so that its results fill it, and no passing buffer
        admin.config_set("maxmemory", 0)
        (worker := Answerer(small, MAXMEMORY_MIB * 2**20 // 8)).work()
        admin.config_set("maxmemory", MAXMEMORY_MIB * 2**20)
    start()
    finish(small, batch.id, lambda: worker.work() or time.sleep(0.01))
    assert small.status(batch.id).counts.succeeded == 12
    if keeper == "scheduler":
        (firing,) = wait_until(lambda: schedules.state("n").finished)
        assert len(read_jsonl(Path(firing.outcome.output))) == 12


def test_batches_of_the_server_may_outgrow_redis(small, haloq):
    _, base_url = haloq.server(small.connection.url)
    api, page = openai.OpenAI(base_url=base_url, api_key="unused"), PageRoutes(base_url)
    content = "".join(json.dumps(line) + "\n" for line in chat_lines(40)).encode()
    file = api.files.create(file=("in.jsonl", content), purpose="batch")
    sent = api.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
    table = page.upload("rows.csv", b"item,price\n" + b"rope,3\n" * 40)
    asked = page("POST", "batches", {"files": [table], "questions": [{"name": "a", "prompt": "{item}?"}]})[
        "id"
    ]
    worker = Answerer(small, MAXMEMORY_MIB * 2**20 // 40)
    wait_until(lambda: worker.work() or not list(small.active()), every=0.01)
    assert small.status(sent.id).moved_to and small.status(asked).moved_to

    output_id = api.batches.retrieve(sent.id).output_file_id
    lines = api.files.content(output_id).content.splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == [f"r{number}" for number in range(40)]
    assert len(page.table(asked)["rows"]) == 40
    assert len(page.send("GET", f"/page/batches/{asked}/results.csv").content.splitlines()) == 41

    api.files.delete(output_id)
    with pytest.raises(IncompleteError, match=r"40 of 40 .* output file was deleted"):
        list(Batches(small.connection, haloq.home / "results").results(sent.id))
    page("DELETE", f"batches/{asked}")
    assert [path.stem for path in (haloq.home / "results").iterdir()] == [sent.id]


def test_only_one_server_takes_a_batch_s_results_and_the_others_name_it(small, tmp_path):
    source, worker = JsonlSource.from_requests(chat_lines(16)), Answerer(small, 10)
    feed_batch(small, (batch := create_batch(small, source)).id, source)
    first, second = (Batches(small.connection, tmp_path / name) for name in ("first", "second"))
    for taker, count in [(first, 8), (second, 0), (first, 8)]:
        worker.work()
        assert take_results(taker, batch.id) == count
    assert len(list(first.results(batch.id))) == 16
    (file,) = ResultFile.of(second, second.status(batch.id))
    assert file.describe().size_bytes == 0
    with pytest.raises(NotFoundError, match=r"moved to .*first"):
        file.content()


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
