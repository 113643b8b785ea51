"""The workers' result store."""

import pytest
from celery import states

from haloq.api import celery_app
from haloq.worker.service.celery_worker.backend import PatientBackend


@pytest.mark.parametrize("ending", sorted(states.READY_STATES))
def test_a_worker_that_slept_before_its_write_does_not_replace_a_task_s_end(
    redis_server, monkeypatch, ending
):
    outcome = "answer" if ending == states.SUCCESS else ValueError("why")
    with celery_app(redis_server.url) as app:
        sleeper, other = (PatientBackend(app=app, url=redis_server.url) for _ in range(2))
        other.mark_as_started("task")
        seen = sleeper.get_task_meta("task")
        assert seen["status"] == states.STARTED
        monkeypatch.setattr(sleeper, "_get_task_meta_for", lambda _: seen)
        other.store_result("task", outcome, ending)
        sleeper.mark_as_started("task")
        sleeper.mark_as_retry("task", ValueError("no worker"))
        sleeper.mark_as_done("task", "another answer")
        task = app.AsyncResult("task")
        assert (task.state, str(task.result)) == (ending, str(outcome))
        assert redis_server.admin.ttl(other.get_key_for_task("task")) > 0
