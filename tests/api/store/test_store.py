"""The store on a real Redis. The tests play the workers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import MappingProxyType

import pytest

from haloq.api import Client, HaloqError
from haloq.api.sources.feeding import Window
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.submission import create_batch, feed_batch
from haloq.api.store.leases import Leases
from haloq.api.wire.errors import NotFoundError, StoreFullError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.status import Worker
from support.service import RedisServer, chat_line, chat_lines, made_up_answer, store_of, wait_until


class Player:
    def __init__(self, client, name="w", names=(), context=1000, lease_seconds=60, vision=False):
        self.leases = Leases(store_of(client).connection, name, names, lease_seconds, vision)
        self.record = Worker(name, list(names), "working", time.time(), context, vision)

    def claim(self, requests=1000, tokens=10**9):
        return self.leases.claim(self.record.context, requests, tokens)

    def renew(self, held=()):
        return self.leases.renew({request.lease for request in held}, self.record)

    def answer(self, held, **answer):
        return self.leases.finish([made_up_answer(request, **answer) for request in held])

    def drain(self):
        while held := self.claim():
            self.answer(held)


def ids(held):
    return [request.packed.unpack()[0].custom_id for request in held]


def test_each_line_gets_one_result_in_input_order(client):
    lines = [*chat_lines(3), {"custom_id": "odd"}, chat_line("streams", stream=True)]
    batch = client.submit(lines, metadata={"job": "nightly"})
    assert (batch.status, batch.total, batch.counts.failed) == ("in_progress", 5, 2)
    worker = Player(client)
    held = worker.claim()
    assert worker.answer(held[:0:-1]) == [True, True]
    assert [result.custom_id for result in client.results(batch.id)] == ["r1", "r2", "odd", "streams"]
    assert worker.answer(held, text="again") == [True, False, False]

    batch = client.wait(batch.id)
    assert (batch.status, batch.running, batch.metadata) == ("completed", 0, {"job": "nightly"})
    assert (batch.counts.succeeded, batch.counts.prompt_tokens, batch.counts.completion_tokens) == (3, 15, 6)
    results = list(client.results(batch.id))
    assert [result.text for result in results] == ["again", "answer", "answer", None, None]
    assert results[4].error_message.startswith("line 5: ") and results[4].failure.param == "stream"


def test_an_overdue_lease_moves_on_and_its_holder_is_fenced_out(client):
    batch = client.submit(chat_lines(2))
    slow, other = Player(client, "slow", lease_seconds=0.05), Player(client, "other")
    stale = slow.claim()
    assert other.claim() == []
    time.sleep(0.1)
    other.renew()
    fresh = other.claim()
    assert slow.renew(stale) == {stale[0].lease}
    assert slow.answer(stale, text="stale") == [False, False]
    slow.leases.release([(request, None) for request in stale])
    assert other.claim() == [] and other.answer(fresh) == [True, True]
    assert [result.text for result in client.results(batch.id)] == ["answer", "answer"]


def test_a_renewed_lease_outlives_its_first_term(client):
    client.submit(chat_lines(1))
    held = Player(client, lease_seconds=0.05).claim()
    assert Player(client).renew(held) == set()
    time.sleep(0.1)
    other = Player(client, "other")
    other.renew()
    assert other.claim() == []


def test_priority_comes_first_and_equals_take_turns(client):
    low = client.submit(chat_lines(1), priority=-1)
    huge = client.submit(chat_lines(50))
    worker = Player(client)
    order = [worker.claim(requests=2)[0].batch_id]
    small = client.submit(chat_lines(4))
    urgent = client.submit(chat_lines(3), priority=5)
    order += [worker.claim(requests=2)[0].batch_id for _ in range(5)]
    order += [worker.claim()[0].batch_id for _ in range(2)]
    assert order == [batch.id for batch in (huge, urgent, urgent, small, huge, small, huge, low)]


def test_a_request_goes_only_to_a_worker_with_its_model(client):
    batch = client.submit([chat_line("named", model="big"), chat_line("any")])
    assert len(batch.obstacles(client.workers())) == 2
    small, big = Player(client, "small", ["small"]), Player(client, "big", ["alias", "big"])
    small.renew()
    assert ids(small.claim()) == ["any"] and small.claim() == []
    (obstacle,) = client.status(batch.id).obstacles(client.workers())
    assert "no worker is running for the model 'big'" in obstacle
    big.renew()
    assert client.status(batch.id).obstacles(client.workers()) == []
    assert ids(big.claim()) == ["named"]


def test_images_go_to_a_worker_with_vision_while_their_model_has_one(client):
    photo = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]
    words = [{"type": "text", "text": "No picture", "image_url": None}]
    lines = [chat_line("any", photo), *(chat_line(name, photo, model=name) for name in ("m", "other"))]
    batch = client.submit([*lines, chat_line("words", words, model="m")])
    blind = Player(client, "blind", ["m", "other"])
    seeing = Player(client, "seeing", ["m"], context=100, lease_seconds=2, vision=True)
    blind.renew()
    seeing.renew()
    assert sorted(ids(blind.claim() + blind.claim())) == ["other", "words"] and blind.claim() == []
    held = seeing.claim() + seeing.claim()
    assert sorted(ids(held)) == ["any", "m"]

    seeing.leases.release([(request, 500) for request in held])
    obstacles = client.status(batch.id).obstacles(client.workers())
    assert len(obstacles) == 2 and all(
        "1 with images wait" in each and "is 100" in each for each in obstacles
    )
    seeing.leases.sign_off()
    assert blind.claim() == []  # it may only be restarting
    assert sorted(ids(wait_until(blind.claim) + wait_until(blind.claim))) == ["any", "m"]


def test_a_request_too_long_for_one_worker_waits_for_a_larger_one(client):
    batch = client.submit(chat_lines(1))
    small, large = Player(client, "small", context=100), Player(client, "large", context=700)
    small.renew()
    small.leases.release([(small.claim()[0], 700)])
    client.submit([chat_line("later")])
    assert ids(small.claim()) == ["later"] and not small.leases.next_batch(699)
    (obstacle,) = client.status(batch.id).obstacles(client.workers())
    assert "700 tokens" in obstacle and "largest is 100" in obstacle
    assert ids(large.claim()) == ["r0"]


def test_questions_on_one_document_are_leased_together_wherever_they_stand(client):
    documents = {name: "The same preamble. " * 20 + name * 3000 for name in "xyz"}
    questions = ["Who?", "When was it written?", "Why?" * 30]
    client.submit(
        chat_line(f"{name}{number}", document + question)
        for number, question in enumerate(questions)
        for name, document in documents.items()
    )
    worker = Player(client)
    assert sorted(ids(worker.claim(requests=1))) == ["x0", "x1", "x2"]
    assert sorted(ids(worker.claim(tokens=100))) == ["y0", "y1", "y2"]


def test_a_prefix_that_all_share_does_not_give_one_worker_everything(client):
    client.submit(chat_line(number, "Rules. " * 500 + str(number)) for number in range(200))
    assert len(Player(client).claim(requests=8)) == 64


def test_a_document_is_stored_once_and_freed_after_its_last_request(client, redis_server):
    document = os.urandom(20_000).hex()
    content = [[{"type": "text", "text": document}, {"type": "text", "text": q}] for q in ("Who?", "Why?")]
    lines = [chat_line(number, parts) for number, parts in enumerate(content)]
    payloads = f"haloq:batch:{client.submit(lines).id}:payloads"
    worker = Player(client)
    held = worker.claim()
    assert [request.packed.unpack()[0].body for request in held] == [line["body"] for line in lines]
    for request in held:
        assert redis_server.admin.hlen(payloads) == 1
        worker.answer([request])
    assert not redis_server.admin.exists(payloads)


def test_a_claim_stops_at_its_bytes_but_keeps_the_questions_on_a_photo_together(client):
    photos = [{"type": "image_url", "image_url": {"url": os.urandom(50_000).hex()}} for _ in range(3)]
    client.submit(
        chat_line(f"{number}{question}", [photo, {"type": "text", "text": question}])
        for number, photo in enumerate(photos)
        for question in "ab"
    )
    assert ids(Player(client).leases.claim(1000, 100, 10**6, size_bytes=80_000)) == ["0a", "0b", "1a", "1b"]


def test_cancel_keeps_finished_results_and_retry_runs_the_rest(client):
    batch = client.submit([*chat_lines(5), {"custom_id": "odd"}])
    worker = Player(client)
    whole, cut, broken, running = worker.claim(requests=4)
    worker.answer([whole])
    worker.answer([cut], finish_reason="length")
    worker.leases.finish([(broken, Result("r2", 3, failure=Failure("engine_crashed", "", None, 500)))])
    assert client.cancel(batch.id).status == "cancelled"
    assert worker.renew([running]) == {running.lease} and worker.answer([running]) == [False]
    assert worker.claim() == []
    codes = [result.failure and result.failure.code for result in client.results(batch.id)]
    assert codes == [None, None, "engine_crashed", "batch_cancelled", "batch_cancelled", "invalid_url"]

    assert client.retry(batch.id) == 3 and client.retry(batch.id) == 0
    held = worker.claim()
    assert ids(held) == ["r2", "r3", "r4"]
    worker.answer(held)
    counts = client.wait(batch.id).counts
    assert (counts.succeeded, counts.cut_off, counts.errors) == (5, 1, {"invalid_url": 1})
    assert client.retry(batch.id) == 0 and client.status(batch.id).status == "completed"

    assert client.retry(batch.id, max_tokens=10**6) == 1 and client.status(batch.id).seconds_left is None
    client.retry(batch.id, max_tokens=99)
    (again,) = worker.claim()
    request, seed = again.packed.unpack()
    assert (request.custom_id, request.body["max_tokens"], seed) == ("r1", 99, cut.packed.unpack()[1])
    worker.answer([again])
    assert client.wait(batch.id).counts == replace(counts, cut_off=0)


def test_a_window_that_ends_keeps_finished_results(client):
    batch_id = store_of(client).create(window_seconds=2)
    feed_batch(store_of(client), batch_id, JsonlSource.from_requests(chat_lines(2)))
    worker = Player(client)
    worker.answer(worker.claim(requests=1))
    assert client.wait(batch_id).status == "expired"
    assert [result.failure and result.failure.code for result in client.results(batch_id)] == [
        None,
        "batch_expired",
    ]


@pytest.mark.parametrize("ending", ["complete", "cancel", "delete", "abandon"])
def test_a_batch_that_has_ended_leaves_nothing_behind(client, redis_server, ending):
    source = JsonlSource.from_requests([chat_line("a", "x" * 9000), chat_line("b", model="m"), {}])
    batch_id = create_batch(store_of(client), source, key="k", keep_seconds=1000).id
    if ending == "abandon":
        with pytest.raises(KeyboardInterrupt):
            feed_batch(
                store_of(client), batch_id, Interrupted(JsonlSource.from_requests(chat_lines(600)), after=550)
            )
    else:
        feed_batch(store_of(client), batch_id, source)
        worker = Player(client, names=["m"])
        worker.answer(worker.claim(), finish_reason="length")
        {"complete": lambda _: worker.drain(), "cancel": client.cancel, "delete": client.delete}[ending](
            batch_id
        )
    indexes = {b"haloq:format", b"haloq:fence", b"haloq:retries", b"haloq:batches", b"haloq:active"}
    for key in set(redis_server.admin.keys()) - indexes:
        assert 0 < redis_server.admin.ttl(key) <= 1000, key
        redis_server.admin.delete(key)  # as Redis will
    with pytest.raises(NotFoundError):
        client.status(batch_id)
    assert list(client.batches()) == []


def test_a_batch_does_not_expire_while_it_waits_or_after_a_retry(client, redis_server):
    batch = client.submit(chat_lines(1), keep_seconds=1000)
    client.cancel(batch.id)
    assert redis_server.admin.ttl(f"haloq:batch:{batch.id}:requests") > 0
    client.retry(batch.id)
    assert {redis_server.admin.ttl(key) for key in redis_server.admin.scan_iter()} == {-1}


class Interrupted:
    def __init__(self, source, after):
        self._source, self._after = source, after

    def __iter__(self):
        for count, item in enumerate(self._source):
            if count == self._after:
                raise KeyboardInterrupt
            yield item


def test_a_key_makes_one_batch_through_interruptions_and_races(client):
    lines = chat_lines(1300)
    source = JsonlSource.from_requests(lines)
    batch = create_batch(store_of(client), source, key="once")
    with pytest.raises(KeyboardInterrupt):
        feed_batch(store_of(client), batch.id, Interrupted(source, after=700))
    assert client.status(batch.id).total == 500 and Player(client).claim() == []
    with ThreadPoolExecutor(3) as pool:
        assert {again.id for again in pool.map(lambda _: client.submit(lines, key="once"), range(3))} == {
            batch.id
        }
    Player(client).drain()
    assert [result.custom_id for result in client.results(batch.id)] == [line["custom_id"] for line in lines]
    with pytest.raises(HaloqError, match="other requests"):
        client.submit(chat_lines(1), key="once")


def test_a_source_larger_than_redis_is_refused_whole_or_fed_through_a_window(tmp_path):
    lines = [chat_line(number, os.urandom(100_000).hex()) for number in range(120)]
    source = JsonlSource.from_requests(lines)
    with RedisServer(tmp_path, maxmemory="10mb") as server, Client(server.url) as client:
        with pytest.raises(StoreFullError, match="--wait"):
            client.submit(lines)
        assert list(client.batches()) == []
        batch = create_batch(store_of(client), source)
        feed_batch(store_of(client), batch.id, source, Window(pause=Player(client).drain))
        Player(client).drain()
        assert client.status(batch.id).counts.succeeded == 120


def test_a_full_redis_loses_nothing_and_can_be_emptied(client, redis_server):
    batch, other = client.submit(chat_lines(1)), client.submit(chat_lines(1), priority=-1)
    worker = Player(client)
    held = worker.claim()
    redis_server.admin.config_set("maxmemory", 1)
    with pytest.raises(StoreFullError):
        worker.answer(held)
    assert worker.renew(held) == set() and client.status(batch.id).running == 1
    client.delete(other.id)
    redis_server.admin.config_set("maxmemory", 0)
    assert worker.answer(held) == [True]


def test_a_killed_redis_comes_back_with_its_leases_and_results(client, redis_server):
    batch = client.submit(chat_lines(2))
    worker = Player(client)
    first, second = worker.claim()
    worker.answer([first])
    redis_server.kill()
    with pytest.raises(HaloqError, match=f"cannot use Redis at 127.0.0.1:{redis_server.port}"):
        client.status(batch.id)
    redis_server.start()
    assert worker.answer([first, second]) == [False, True]
    assert client.status(batch.id).status == "completed"


def test_settings_that_can_lose_work_are_named(client, redis_server):
    assert store_of(client).connection.warnings() == []
    redis_server.admin.config_set("maxmemory-policy", "allkeys-lru")
    redis_server.admin.config_set("appendonly", "no")
    eviction, persistence = store_of(client).connection.warnings()
    assert "noeviction" in eviction and "appendonly yes" in persistence


def test_data_of_another_format_is_left_alone(client, redis_server):
    redis_server.admin.set("haloq:format", 2)
    with pytest.raises(HaloqError, match="format"):
        client.submit(chat_lines(1))
    assert redis_server.admin.dbsize() == 1


def test_requests_may_be_any_mappings_and_one_that_is_not_json_is_named(client):
    batch = client.submit([MappingProxyType(chat_line("a"))], key="k")
    assert ids(Player(client).claim()) == ["a"]
    assert client.find("k").id == batch.id and client.find("other") is None
    with pytest.raises(HaloqError, match="request 2 cannot be written as JSON: it holds a bytes"):
        client.submit([chat_line("a"), chat_line("b", b"Hello")])


def test_an_id_cannot_name_another_key(client):
    batch = client.submit([{}])
    with pytest.raises(NotFoundError):
        client.cancel(f"{batch.id}:results")
