"""`haloq worker` on a shared Redis."""

import ssl
import subprocess
import time

import psutil
import pytest

from haloq.api import Client, HaloqError
from haloq.api.store.broker import WAKE_TASK, celery_app
from haloq.worker.service.in_flight import STRIKES_TO_FAIL
from support.flaky_link import FlakyLink
from support.models import tiny_model
from support.service import RedisServer, chat_line, chat_lines, has_ended, wait_until
from support.shared import tool

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def record_when(client, condition):
    return wait_until(lambda: next(filter(condition, client.workers()), None), every=0.02)


def finished(client, lines):
    return list(client.results(client.wait(client.submit(lines).id, timeout_seconds=200).id))


def test_requests_wait_for_a_worker_with_their_model_and_room(haloq, redis_server, client, model):
    haloq.worker(redis_server.url, model, "--context", 128, "--name", "gpt-4o")
    lines = [
        chat_line("alias", model="gpt-4o"),
        chat_line("other", model="other"),
        chat_line("long", "word " * 200),
        chat_line("beyond any worker", max_tokens=10**6),
    ]
    batch = client.submit(lines)
    wait_until(lambda: (now := client.status(batch.id)).counts.done == 2 and not now.running)
    shown = haloq("status", batch.id, "--redis", redis_server.url).stdout
    assert "no worker is running for the model 'other'" in shown and "the largest is 128" in shown

    haloq.worker(redis_server.url, model, "--name", "other")
    client.wait(batch.id, timeout_seconds=200)
    codes = [result.failure and result.failure.code for result in client.results(batch.id)]
    assert codes == [None, None, None, "context_length_exceeded"]


def test_questions_that_arrive_together_compute_their_document_once(haloq, redis_server, client, model):
    haloq.worker(redis_server.url, model, "--max-sequences", 2)
    results = finished(client, [chat_line(n, "A long report. " * 150 + f"Question {n}?") for n in range(10)])
    usages = [result.body["usage"] for result in results]
    computed = sum(
        usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages
    )
    assert computed < 2 * usages[0]["prompt_tokens"]


def test_a_cancel_frees_the_engine(haloq, redis_server, client, model):
    haloq.worker(redis_server.url, model, "--max-sequences", 1)
    batch = client.submit(chat_lines(2, **ENDLESS))
    record_when(client, lambda worker: worker.counters["decode_tokens"])
    client.cancel(batch.id)
    record_when(client, lambda worker: worker.state == "idle" and not worker.counters["running_sequences"])
    assert finished(client, chat_lines(1))[0].text is not None
    assert client.workers()[0].counters["decode_tokens"] < 2 * ENDLESS["max_tokens"]


def test_a_worker_takes_every_wakeup_also_after_a_restart_of_redis(haloq, redis_server, model):
    haloq.worker(redis_server.url, model)

    def wake_thrice():
        with celery_app(redis_server.url) as app:
            for _ in range(3):
                app.send_task(WAKE_TASK, args=["batch"])
        # It takes a message only when its task has returned for the one before.
        wait_until(lambda: not redis_server.admin.llen("haloq:celery:wake"))

    wake_thrice()
    redis_server.kill()
    redis_server.start()
    wake_thrice()


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_long_answer_goes_on_from_its_checkpoint_with_the_same_bits(
    haloq, redis_server, client, model, ending
):
    line = chat_line("long", max_tokens=2500, ignore_eos=True, logprobs=True)
    options = ["--lease", 2, "--checkpoint-every", "0.05s" if ending == "kill" else "1h"]
    first = haloq.worker(redis_server.url, model, *options)
    batch = client.submit([line])
    record_when(client, lambda worker: worker.counters["decode_tokens"] > 100)
    engine, began = first.engine(), time.monotonic()
    getattr(first.process, ending)()
    first.process.wait()
    if ending == "terminate":
        assert time.monotonic() - began < 10 and first.process.returncode == 0
        assert client.status(batch.id).running == 0 and client.workers() == []
    wait_until(lambda: has_ended(engine), seconds=10)

    second = haloq.worker(redis_server.url, model, *options)
    client.wait(batch.id, timeout_seconds=200)
    record = record_when(client, lambda w: f"-{second.process.pid}-" in w.id and w.state == "idle")
    assert 0 < record.counters["decode_tokens"] < 2500
    assert next(client.results(batch.id)).body["choices"] == finished(client, [line])[0].body["choices"]


def test_a_long_prompt_goes_on_after_a_stop_and_is_reused_by_a_later_batch(
    haloq, redis_server, client, model
):
    def line(question):
        body = {"prompt": [5 + n * n % 400 for n in range(7000)] + question, "max_tokens": 4, "logprobs": 1}
        return {"custom_id": "long", "url": "/v1/completions", "body": body}

    def computed_before_stopping(worker, condition):
        tokens = record_when(client, condition).counters["prefill_tokens"]
        worker.process.terminate()
        worker.finish()
        return tokens

    def is_done(record):
        return record.state == "idle" and record.counters["decode_tokens"]

    batch = client.submit([line([7])])
    worker = haloq.worker(redis_server.url, model, "--sweep-tokens", 64, "--exact")
    first = computed_before_stopping(worker, lambda record: record.counters["prefill_tokens"] > 256)
    second = computed_before_stopping(haloq.worker(redis_server.url, model, "--exact"), is_done)
    assert first + second <= 7001 + 64  # the sweep that the stop tore is done again

    client.submit([line([7, 8, 9])])
    assert computed_before_stopping(haloq.worker(redis_server.url, model, "--exact"), is_done) < 1000

    haloq.worker(redis_server.url, model, "--exact", "--checkpoint-size", 0)
    assert next(client.results(batch.id)).body["choices"] == finished(client, [line([7])])[0].body["choices"]


def test_a_stop_hands_work_back_even_when_the_engine_is_stuck(haloq, redis_server, client, model):
    worker = haloq.worker(redis_server.url, model)
    batch = client.submit(chat_lines(1, **ENDLESS))
    record_when(client, lambda worker: worker.state == "working")
    worker.engine().suspend()
    worker.process.terminate()
    assert worker.process.wait(10) == 0
    assert client.status(batch.id).queues[0].waiting == 1


def test_a_suspended_worker_obeys_a_stop(haloq, redis_server, client, model):
    """As after Ctrl-Z and `kill %1`. The kernel then gives the signal to any of its threads."""
    worker = haloq.worker(redis_server.url, model)
    record_when(client, lambda worker: worker.state == "idle")
    process = psutil.Process(worker.process.pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    process.terminate()
    process.resume()
    worker.finish()


def test_a_stalled_engine_is_replaced(haloq, redis_server, client, model):
    worker = haloq.worker(redis_server.url, model, "--stall-timeout", 5)
    record_when(client, lambda worker: worker.state == "idle")
    worker.engine().suspend()
    assert finished(client, chat_lines(1))[0].text is not None
    assert "no progress for 5 seconds" in worker.stderr


def test_a_request_that_keeps_crashing_the_engine_fails_alone(haloq, redis_server, client, model):
    worker = haloq.worker(redis_server.url, model, "--checkpoint-size", 0, "--max-sequences", 4)
    batch = client.submit([chat_line("culprit", **ENDLESS), *chat_lines(3, max_tokens=300, ignore_eos=True)])
    for crashes in range(STRIKES_TO_FAIL):
        record_when(client, lambda w: w.state == "working" and w.counters["engine_restarts"] == crashes)  # noqa: B023
        worker.engine().kill()
    counts = client.wait(batch.id, timeout_seconds=200).counts
    assert (counts.succeeded, counts.errors) == (3, {"engine_crashed": 1})
    assert next(client.results(batch.id)).failure.status_code == 500


def test_an_idle_worker_unloads_and_loads_again_for_work(haloq, redis_server, client, model):
    worker = haloq.worker(redis_server.url, model, "--idle-unload", "0.5s")
    record_when(client, lambda worker: worker.state == "unloaded")
    wait_until(lambda: worker.engine() is None)
    assert finished(client, chat_lines(1))[0].text is not None
    record_when(client, lambda worker: worker.state == "unloaded")


def test_a_worker_that_cannot_load_says_why(haloq, redis_server):
    message = haloq.worker(redis_server.url, tiny_model("llama"), "--context", 10**7).finish(2).stderr
    assert "context" in message and "Traceback" not in message


def test_tls_and_passwords_work_and_no_log_holds_a_secret_or_a_prompt(haloq, tmp_path, model):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [tool("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subprocess.run([*make, "-keyout", key, "-out", certificate, *subject], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    # Not every Redis is built with TLS, so the link ends it.
    with (
        RedisServer(tmp_path / "tls", requirepass="hunter2/@") as server,
        FlakyLink(server.port, tls) as link,
    ):
        url = f"rediss://:hunter2%2F%40@127.0.0.1:{link.port}/3?ssl_ca_certs={certificate}"
        worker = haloq.worker(url, model)
        with Client(url) as client:
            lines = [chat_line("a", "Confidential"), chat_line("b", "Confidential", max_tokens=10**6)]
            assert [result.failure is None for result in finished(client, lines)] == [True, False]
        with celery_app(url) as app:
            wait_until(lambda: app.control.ping(timeout=10, limit=1))
        with pytest.raises(HaloqError, match="certificate verify failed"):
            Client(url.partition("?")[0]).workers()
        wrong = haloq("status", "--redis", url.replace("%2F", "x"), status=2)
        unquoted = haloq("status", "--redis", url.replace("%2F", "/"), status=2)
        server.admin.config_set("min-replicas-to-write", 1)
        worker.wait_for("too few replicas.*goes on trying")
        server.kill()
        worker.wait_for("cannot use Redis.*goes on trying")  # the wait has a new cause
    assert "refuses the password" in wrong.stderr and "Percent-encode" in unquoted.stderr
    for log in (worker.stderr, wrong.stderr, unquoted.stderr):
        assert "hunter2" not in log and "Confidential" not in log
