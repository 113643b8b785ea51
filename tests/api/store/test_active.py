"""Following many batches that only wait."""

from haloq.api.store.active import ActiveBatches
from haloq.api.store.leases import Leases
from support.service import chat_lines, store_of


def test_a_look_reads_few_batches_and_sees_those_that_come_go_or_run(client, monkeypatch):
    batches, asked = store_of(client), []
    ids = [client.submit(chat_lines(1)).id for _ in range(40)]
    active = ActiveBatches(batches)
    active.look()
    client.cancel(ids.pop())
    ids.append(client.submit(chat_lines(1)).id)
    Leases(batches.connection, "test", [], 60).claim(1000, 1, 1000, batch_id=ids[30])
    status = batches.status
    monkeypatch.setattr(batches, "status", lambda batch_id: asked.append(batch_id) or status(batch_id))
    assert {batch.id: batch.running for batch in active.look()} == dict.fromkeys(ids, 0) | {ids[30]: 1}
    assert len(asked) <= 10
    for _ in range(4):
        active.look()
    assert set(asked) == set(ids)
