"""What the server's intake costs while it has nothing to do."""

from haloq.api.http.intake import Intake
from haloq.api.store.files import Files
from support.service import store_of


def test_a_scan_asks_only_after_new_batches(client, monkeypatch):
    batches, asked = store_of(client), []
    monkeypatch.setattr(Intake, "_run", lambda self: None)
    intake = Intake(batches, Files(batches.connection))
    for _ in range(50):
        batches.create()
    intake._resume_abandoned()
    new, status = batches.create(), batches.status
    monkeypatch.setattr(batches, "status", lambda batch_id: asked.append(batch_id) or status(batch_id))
    intake._resume_abandoned()
    intake._resume_abandoned()
    assert asked == [new]
