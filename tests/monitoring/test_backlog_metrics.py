import math

from haloq.api.store.leases import Leases
from haloq.api.wire.status import Worker
from haloq.monitoring.backlog import BacklogMetrics
from support.monitoring import values_of
from support.service import chat_lines, made_up_answer, store_of


def test_time_left_is_known_only_while_a_worker_can_finish_the_backlog(redis_server, client):
    metrics = BacklogMetrics(redis_server.url)

    def seconds_left():
        return values_of(metrics.read())["haloq_queue_time_left_seconds"]

    assert seconds_left() == 0
    leases = Leases(store_of(client).connection, "w", ["m"], seconds=600)
    leases.renew([], Worker("w", ["m"], "working", 0.0, context=8192))
    client.submit(chat_lines(3))
    assert math.isnan(seconds_left())
    leases.finish([made_up_answer(request) for request in leases.claim(8192, 1, 1000)])
    assert seconds_left() > 0
    client.submit(chat_lines(1, model="another"))
    assert math.isnan(seconds_left())
