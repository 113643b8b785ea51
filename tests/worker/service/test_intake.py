"""Which messages a worker takes for lost on their way to Celery's consumer."""

from types import SimpleNamespace

from haloq.api import celery_app
from haloq.api.store.connection import Connection
from haloq.api.store.deliveries import Deliveries
from haloq.worker.service.celery_worker import intake as module


def test_a_message_is_sent_again_if_it_was_passed_or_all_stands_still(redis_server, monkeypatch):
    moments = iter(range(10**6))
    clock = SimpleNamespace(seconds=100, monotonic=lambda: clock.seconds + next(moments) / 1e6)
    monkeypatch.setattr(module, "time", clock)
    is_open = iter([True])
    intake = module.Intake(Deliveries(Connection(redis_server.url), "w", 600), lambda: next(is_open, False))
    with celery_app(redis_server.url) as app:
        for task_id in "abcd":
            app.send_task("haloq.complete", [{}], task_id=task_id, ignore_result=True)
    intake._visit()

    def held_after(seconds, arrival=None):
        clock.seconds += seconds
        if arrival:
            intake.note_arrival(arrival, deferred=False)
        intake._visit()
        return "".join(filter(intake.still_holds, "abcd"))

    assert held_after(60, "a") == "abcd"
    assert held_after(60, "c") == "acd"
    assert held_after(60) == "ac"
    assert redis_server.admin.llen("haloq:celery:complete") == 2
