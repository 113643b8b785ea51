"""`haloq worker` as Celery's own tools see and steer it. One worker serves all these tests."""

import json
import sys
import threading
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import pytest
from celery import chain, chord, group
from celery.exceptions import TimeLimitExceeded

from haloq.api import Client, celery_app
from support.service import (
    PATIENCE_SECONDS,
    Haloq,
    RedisServer,
    chat_line,
    chat_lines,
    choices,
    free_port,
    wait_until,
)

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
CELERY = [sys.executable, "-P", "-m", "celery", "-A", "haloq.api.tasks"]


@pytest.fixture(scope="module")
def box(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("celery")
    with RedisServer(folder / "redis", requirepass="hunter2") as server, Haloq(folder) as haloq:
        url = server.url.replace("//", "//:hunter2@")
        worker = haloq.worker(url, model, "--max-sequences", 4, "--checkpoint-size", 0)
        with Client(url) as client, celery_app(url) as app:
            (record,) = wait_until(lambda: [each for each in client.workers() if each.state == "idle"])
            node = f"haloq@{record.id}"
            inspect = app.control.inspect([node], timeout=PATIENCE_SECONDS)
            wait_until(lambda: app.control.ping([node], timeout=2))
            yield SimpleNamespace(**locals())


def complete(box, line, **options):
    return box.app.signature("haloq.complete", [line], **options)


def outcome(sent):
    return sent.get(timeout=PATIENCE_SECONDS)


def of_a_batch(box, lines):
    batch = box.client.wait(box.client.submit(lines).id, PATIENCE_SECONDS)
    return [json.loads(result.output_line()) for result in box.client.results(batch.id)]


def idle_counters(box):
    def at_rest():
        (worker,) = box.client.workers()
        return worker.state == "idle" and not worker.counters["running_sequences"] and worker.counters

    return wait_until(at_rest)


def active(box):
    return box.inspect.active()[box.node]


def test_a_task_gives_the_output_line_of_a_batch_and_leaves_nothing_behind(box):
    lines = [
        chat_line("good", logprobs=True),
        chat_line("too long", max_tokens=10**6),
        {"custom_id": "bad"},
        7,
    ]
    good, refused, *bad = (outcome(box.app.send_task("haloq.complete", [line])) for line in lines)
    wait_until(lambda: not list(box.client.batches()) and not box.server.admin.keys("haloq:task*"))
    assert choices([good]) == choices(of_a_batch(box, lines[:1]))
    assert refused["response"]["body"]["error"]["code"] == "context_length_exceeded"
    assert [line["error"]["code"] for line in bad] == ["invalid_url", "invalid_json_line"]


def test_the_tasks_of_a_group_share_the_steps_of_the_engine(box):
    lines, before = chat_lines(8, max_tokens=600, ignore_eos=True), idle_counters(box)
    results = outcome(group(complete(box, line) for line in lines).delay())
    after = idle_counters(box)
    assert [line["custom_id"] for line in results] == [line["custom_id"] for line in lines]
    assert after["decode_tokens"] - before["decode_tokens"] == 8 * 600
    assert after["decode_steps"] - before["decode_steps"] < 8 * 600 * 0.9


def test_chains_and_chords_go_on_to_the_users_own_tasks(box):
    first, second, third = (complete(box, line) for line in chat_lines(3))
    assert outcome(chain(first.clone(), second.clone()).delay())["custom_id"] == "r1"
    assert outcome(chord([first.clone(), second.clone()], third).delay())["custom_id"] == "r2"
    chord([first, second], box.app.signature("mine.collect")).delay()
    with box.app.connection() as connection, connection.SimpleQueue("celery") as own_queue:
        message = own_queue.get(timeout=PATIENCE_SECONDS)
    assert message.headers["task"] == "mine.collect"
    assert [line["custom_id"] for line in message.payload[0][0]] == ["r0", "r1"]


@pytest.mark.parametrize("terminate", [True, False])
def test_a_revoke_frees_the_engine(box, terminate):
    before = idle_counters(box)["decode_tokens"]
    sent = complete(box, chat_line("endless", n=4, **ENDLESS)).delay()
    wait_until(lambda: box.client.workers()[0].counters["decode_tokens"] > before)
    assert [(task["id"], task["name"]) for task in active(box)] == [(sent.id, "haloq.complete")]
    sent.revoke(terminate=terminate)
    assert idle_counters(box)["decode_tokens"] - before < 4 * ENDLESS["max_tokens"]
    wait_until(lambda: not active(box) and not box.server.admin.keys("haloq:task*"))
    assert sent.state == "REVOKED"


def test_a_batch_is_a_task_with_events_and_revoking_it_cancels_the_batch(box):
    events = []

    def capture():
        with suppress(Exception), box.app.connection() as connection:  # until Redis goes
            box.app.events.Receiver(connection, handlers={"*": events.append}).capture()

    def types_of(batch_id):
        ids = {event["uuid"] for event in events if batch_id in event.get("args", "")}
        return {event["type"] for event in events if event.get("uuid") in ids}

    threading.Thread(target=capture, daemon=True).start()
    wait_until(lambda: events)
    short = box.client.submit(chat_lines(2))
    wait_until(lambda: types_of(short.id) == {"task-received", "task-started", "task-succeeded"})

    endless = box.client.submit(chat_lines(20, **ENDLESS))
    (task,) = wait_until(lambda: [task for task in active(box) if task["args"] == [endless.id]])
    assert task["name"] == "haloq.work"
    box.app.control.revoke(task["id"], terminate=True)
    assert box.client.wait(endless.id, PATIENCE_SECONDS).status == "cancelled"
    wait_until(lambda: "task-revoked" in types_of(endless.id))
    idle_counters(box)


def test_a_countdown_and_a_time_limit_hold(box):
    assert outcome(complete(box, chat_line("later")).apply_async(countdown=0.3))["custom_id"] == "later"
    with pytest.raises(TimeLimitExceeded):
        outcome(complete(box, chat_line("unserved", model="other")).apply_async(time_limit=0.3))


def test_a_task_for_a_model_that_nobody_serves_says_so(box):
    sent = complete(box, chat_line("unserved", model="other")).delay()
    wait_until(lambda: sent.state == "RETRY")
    assert "no worker is running for the model 'other'" in str(sent.info)
    sent.revoke()
    wait_until(lambda: sent.state == "REVOKED")


def test_a_worker_whose_queue_is_cancelled_takes_no_work_and_status_says_why(box):
    queue = f"worker.{box.record.id}"
    box.app.control.cancel_consumer(queue, destination=[box.node], reply=True, timeout=PATIENCE_SECONDS)
    batch, sent = box.client.submit(chat_lines(1)), complete(box, chat_line("waits")).delay()
    (reason,) = wait_until(lambda: box.client.status(batch.id).obstacles(box.client.workers()))
    assert "its queue is cancelled" in reason and sent.state == "PENDING"
    box.app.control.add_consumer(queue)
    assert outcome(sent)["custom_id"] == "waits"
    box.client.wait(batch.id, PATIENCE_SECONDS)


def test_two_copies_of_a_task_in_one_worker_go_on_with_their_chain_once(box):
    options = {"task_id": "twice", "queue": f"worker.{box.record.id}"}
    arguments = {"line": chat_line("twice", max_tokens=600, ignore_eos=True)}
    link = box.app.signature("mine.next", queue="twice")
    sent = box.app.send_task("haloq.complete", kwargs=arguments, task_id="twice", link=link)
    wait_until(lambda: sent.state != "PENDING", every=0.005)
    box.app.send_task("haloq.complete", kwargs=arguments, link=link, **options)
    assert outcome(sent)["custom_id"] == "twice"
    outcome(complete(box, chat_line("after both")).delay())
    wait_until(lambda: not active(box) and not box.client.find("Celery task twice"))
    assert box.server.admin.llen("haloq:celery:twice") == 1


def test_only_json_is_taken(box):
    with pytest.raises(Exception, match="JSON messages only"):
        outcome(box.app.send_task("haloq.complete", [chat_line("pickled")], serializer="pickle"))
    box.server.admin.lpush("haloq:celery:complete", "not a message")
    assert outcome(complete(box, chat_line("next")).delay())["custom_id"] == "next"


def test_celerys_command_shows_the_engine_and_no_password(box):
    arguments = ["inspect", "stats", "--json", "--destination", box.node, "--timeout", 60]
    stats = json.loads(box.haloq(*arguments, program=CELERY, env={"HALOQ_REDIS": box.url}).stdout)[box.node]
    assert stats["haloq"]["context"] == box.record.context
    assert "hunter2" not in json.dumps([stats, box.inspect.conf(), box.inspect.report(), box.worker.stderr])
    assert box.inspect.registered()[box.node] == ["haloq.complete", "haloq.wake", "haloq.work"]


def test_flower_shows_a_task_and_revokes_it(box):
    pytest.importorskip("flower")
    port, settings = free_port(), {"HALOQ_REDIS": box.url, "FLOWER_UNAUTHENTICATED_API": "1"}
    flower = box.haloq.start("flower", "--address=127.0.0.1", f"--port={port}", program=CELERY, env=settings)

    def ask(path, data=None):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/api/{path}", data) as reply:
            return json.load(reply)
        return {}

    wait_until(lambda: ask("workers?status=1").get(box.node), every=0.3)
    sent = complete(box, chat_line("unserved", model="other")).delay()
    wait_until(lambda: ask(f"task/info/{sent.id}").get("state") == "STARTED", every=0.3)
    ask(f"task/revoke/{sent.id}?terminate=true", b"")
    wait_until(lambda: sent.state == "REVOKED")
    flower.kill()


def test_a_chord_outlasts_a_redis_that_refuses_writes_and_restarts(box):
    idle_counters(box)
    lines = chat_lines(2, max_tokens=1500, ignore_eos=True)
    sent = chord([complete(box, line) for line in lines], complete(box, chat_line("last"))).delay()
    wait_until(lambda: box.client.workers()[0].requests, every=0.01)
    box.server.admin.config_set("min-replicas-to-write", 1)
    box.worker.wait_for("too few replicas")
    box.server.kill()
    box.server.start()
    wait_until(lambda: not box.server.admin.info("persistence")["loading"])
    wait_until(box.app.AsyncResult(sent.id).ready)
    assert box.app.AsyncResult(sent.id).result["custom_id"] == "last"
    with box.app.connection() as fresh:
        wait_until(lambda: box.app.control.ping([box.node], timeout=2, connection=fresh))


def test_celerys_shutdown_stops_the_worker_and_its_tasks_wait_for_the_next(box):
    sent = complete(box, chat_line("unserved", model="other")).delay()
    wait_until(lambda: sent.state == "RETRY")
    box.app.control.shutdown([box.node])
    box.worker.finish()
    assert box.client.workers() == []
    assert box.server.admin.llen("haloq:celery:complete") == 1
