"""The backup and the restore of docs/guides/operations.md."""

import subprocess

from haloq.api import Client
from haloq.api.store.leases import Leases
from support.service import RedisServer, chat_lines, made_up_answer, store_of
from support.shared import tool


def test_a_snapshot_taken_during_a_batch_restores_it(haloq, redis_server, client, model, tmp_path):
    batch = client.submit(chat_lines(3))
    leases = Leases(store_of(client).connection, "a worker that is lost with the box", [], seconds=1)
    answered, _ = leases.claim(context=8192, requests=2, tokens=1000)
    leases.finish([made_up_answer(answered, "from before")])
    (tmp_path / "restored").mkdir()
    redis_server.admin.config_set("repl-diskless-sync-delay", 0)
    snapshot = [
        tool("redis-cli"),
        "-p",
        str(redis_server.port),
        "--rdb",
        tmp_path / "restored/appendonly.aof",
    ]
    subprocess.run(snapshot, check=True, capture_output=True)

    with RedisServer(tmp_path / "restored") as restored, Client(restored.url) as later:
        haloq.worker(restored.url, model)
        assert later.wait(batch.id, timeout_seconds=120).counts.succeeded == 3
        assert next(later.results(batch.id)).text == "from before"
