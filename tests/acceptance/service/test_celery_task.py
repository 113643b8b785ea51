"""`run_batch` in a user's own Celery application, which has its own broker."""

import json
import signal
import sys
import time

from haloq.api.store.leases import Leases
from support.service import RedisServer, chat_lines, made_up_answer, store_of, wait_until

APPLICATION = """
import json, sys
from pathlib import Path
from celery import Celery, chord
from haloq.api.tasks import run_batch

app = Celery("mine", broker={broker!r}, backend={broker!r})
app.conf.haloq_redis = {haloq_redis!r}
# So soon that the test need not wait an hour for the broker to deliver a dead worker's messages again.
app.conf.broker_transport_options = dict(
    visibility_timeout=2, unacked_restore_interval=1, unacked_restore_throttle=1
)

@app.task(name="save")
def save(result, path):
    Path(path + ".new").write_text(json.dumps(result))
    Path(path + ".new").rename(path)

if sys.argv[1] == "send":
    def batch(count):
        return run_batch.s({lines!r}[:count], poll_seconds=0.2)
    (batch(1) | save.s("chain.json")).delay()
    chord([batch(2), batch(3)], save.s("chord.json")).delay()
else:
    app.worker_main(["worker", "--pool=threads", "--concurrency=1", "--without-mingle", "--without-gossip"])
"""


def test_a_chain_and_a_chord_survive_a_killed_celery_worker(haloq, tmp_path, redis_server, client):
    with RedisServer(tmp_path / "broker") as broker:
        script = tmp_path / "application.py"
        script.write_text(
            APPLICATION.format(broker=broker.url, haloq_redis=redis_server.url, lines=chat_lines(3))
        )
        application = {"program": [sys.executable, script], "cwd": tmp_path}
        haloq("send", **application)
        first = haloq.start("work", **application)
        # One thread has submitted all three, so none of them holds it while it waits.
        wait_until(lambda: sum(batch.sealed for batch in client.batches()) == 3)
        # Celery itself loses a message if it dies in the instant between taking it and filing it.
        while True:
            first.process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if broker.admin.hlen("unacked") == 3 and not broker.admin.llen("celery"):
                break
            first.process.send_signal(signal.SIGCONT)
            time.sleep(0.05)
        first.kill()
        haloq.start("work", **application)

        leases = Leases(store_of(client).connection, "w", [], 60)
        while held := leases.claim(100, 10, 1000):
            leases.finish([made_up_answer(request) for request in held])
        wait_until(lambda: (tmp_path / "chain.json").exists() and (tmp_path / "chord.json").exists())
    results = [
        json.loads((tmp_path / "chain.json").read_text()),
        *json.loads((tmp_path / "chord.json").read_text()),
    ]
    assert [(result["status"], result["succeeded"]) for result in results] == [
        ("completed", n) for n in (1, 2, 3)
    ]
    assert {result["id"] for result in results} == {batch.id for batch in client.batches()}
