"""A worker through the day: several models, pauses, working hours and long prompts."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from haloq.api.store.broker import celery_app
from support.models import tiny_model
from support.service import PATIENCE_SECONDS, chat_line, chat_lines, wait_until


def record_when(client, condition):
    return wait_until(lambda: next(filter(condition, client.workers()), None), every=0.02)


def answers(client, batch):
    client.wait(batch.id, PATIENCE_SECONDS)
    return [result.body for result in client.results(batch.id)]


def test_a_worker_swaps_for_waiting_work_and_not_back_and_forth(haloq, redis_server, client, model):
    other = tiny_model("llama")
    lines = [chat_line(n, **({"model": other.stem} if n % 2 else {})) for n in range(40)]
    batch = client.submit(lines)
    worker = haloq.worker(redis_server.url, model, "--model", other, "--max-sequences", 2)
    bodies = answers(client, batch)
    assert [body["model"] for body in bodies] == [model.stem, other.stem] * 20
    assert len({body["system_fingerprint"] for body in bodies}) == 2
    assert worker.stderr.count("swapping") == 1
    (record,) = client.workers()
    assert record.model == other.stem and {model.stem, other.stem} <= set(record.names)


def test_a_paused_worker_frees_its_memory_and_goes_on_with_a_long_prompt(haloq, redis_server, client, model):
    body = {"prompt": [5 + n * n % 400 for n in range(7000)], "max_tokens": 2}
    line, redis = {"custom_id": "long", "url": "/v1/completions", "body": body}, ["--redis", redis_server.url]
    worker = haloq.worker(redis_server.url, model, "--exact", "--sweep-tokens", 2048)
    batch = client.submit([line], label="The long one")

    def within_the_second_sweep():
        now = client.status(batch.id)
        assert not now.finished
        return now.prefill and now.prefill.tokens_done > 2048 and now.prefill.tokens_done % 2048 and now

    seen = wait_until(within_the_second_sweep, every=0.01)
    client.pause()
    assert seen.prefill.tokens == 7000 and seen.seconds_left > 0
    haloq("pause", *redis)
    assert worker.engine() is None and client.status(batch.id).running == 0
    shown = haloq("status", *redis).stdout
    assert "paused until `haloq resume`" in shown and "'The long one', from Python" in shown
    before = client.workers()[0].counters["prefill_tokens"]
    assert "together" in haloq("resume", client.workers()[0].id, *redis, status=2).stderr

    haloq("resume", *redis)
    assert answers(client, batch)[0]["usage"]["prompt_tokens"] == 7000
    record = record_when(client, lambda record: record.state == "idle" and record.counters["decode_tokens"])
    assert record.counters["prefill_tokens"] - before <= 7000 - 2048

    client.pause(record.host, seconds=3)
    record_when(client, lambda record: record.state == "paused")
    record_when(client, lambda record: record.state == "loading")


def test_outside_its_hours_a_worker_loads_nothing_and_says_when_it_will(haloq, redis_server, client, model):
    zone = "Asia/Kathmandu"
    begin = datetime.now(ZoneInfo(zone)) + timedelta(hours=2)
    hours = f"{begin:%H:%M}-{begin + timedelta(hours=1):%H:%M}"
    worker = haloq.worker(redis_server.url, model, "--hours", hours, "--timezone", zone)
    batch = client.submit(chat_lines(1))
    record_when(client, lambda record: record.state == "paused")
    (reason,) = client.status(batch.id).obstacles(client.workers())
    assert f"working hours begin, on {begin:%a %H:%M}" in reason
    with celery_app(redis_server.url) as app:
        wait_until(lambda: app.control.ping(timeout=2, limit=1))
    assert worker.engine() is None and "ready" not in worker.stderr
