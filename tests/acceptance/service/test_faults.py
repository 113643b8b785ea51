"""Three real workers, and everything that can go wrong around them."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from haloq.api.store.broker import WAKE_TASK, celery_app
from support.flaky_link import FlakyLink
from support.service import chat_line, store_of, wait_until

LEASE_SECONDS = 2


def workload(generator):
    documents = [" ".join(generator.choices(["rain", "salt", "iron", "moss"], k=150)) for _ in range(4)]
    return [
        chat_line(
            number,
            generator.choice([*documents, ""]) + f" Question {number}?",
            max_tokens=generator.randint(1, 60),
            n=generator.choice([1, 1, 2]),
            ignore_eos=True,
            logprobs=True,
            top_logprobs=2,
        )
        for number in range(40)
    ]


class Faults:
    """Each public method is one kind of fault, done to the worker with the given index."""

    def __init__(self, haloq, redis_server, link, model):
        options = ["--lease", LEASE_SECONDS, "--checkpoint-every", "0.05s", "--max-sequences", 3]
        self._start = lambda: haloq.worker(
            link.url, model, "--context", 1024, "--sweep-tokens", 128, *options
        )
        self._redis, self._link = redis_server, link
        self.workers = [self._start() for _ in range(3)]

    def kill_engine(self, index):
        wait_until(self.workers[index].engine).kill()

    def kill_worker(self, index):
        self.workers[index].kill()
        self.workers[index] = self._start()

    def stop_worker(self, index):
        self.workers[index].process.terminate()
        self.workers[index].finish()
        self.workers[index] = self._start()

    def kill_redis(self, index):
        self._redis.kill()
        time.sleep(0.2 * index)
        self._redis.start()

    def pause_worker_past_its_lease(self, index):
        self.workers[index].process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 1)
        self.workers[index].process.send_signal(signal.SIGCONT)

    def drop_connections(self, _):
        self._link.cut()

    def lose_replies(self, index):
        self._link.replies_to_lose = 3 + index

    def lose_wakeups(self, _):
        self._link.wakeups_to_lose = 3

    def double_wakeups(self, _):
        with celery_app(self._redis.url) as app:
            for _ in range(6):
                app.send_task(WAKE_TASK, args=["batch_of_long_ago"], task_id="the same", ignore_result=True)

    def fill_checkpoint_disk(self, index):
        # A limit on file size fails each write as a full disk does, and needs no privilege.
        with suppress(psutil.NoSuchProcess):
            wait_until(self.workers[index].engine).rlimit(psutil.RLIMIT_FSIZE, (512, 512))


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


def answers(client, batch_id):
    return [
        (result.custom_id, result.failure or result.body["choices"]) for result in client.results(batch_id)
    ]


@pytest.mark.parametrize("count", [len(KINDS), pytest.param(200, marks=pytest.mark.slow)])
def test_each_line_gets_one_result_with_the_undisturbed_bits(haloq, redis_server, client, model, count):
    generator = random.Random(count)
    lines = workload(generator)
    schedule = generator.sample(KINDS * (count // len(KINDS)), count)
    with FlakyLink(redis_server.port) as link:
        faults = Faults(haloq, redis_server, link, model)
        undisturbed = client.wait(client.submit(lines).id, timeout_seconds=200)
        assert undisturbed.counts.succeeded == len(lines)

        batches = []
        for kind in schedule:
            while sum(batch.unfinished for batch in store_of(client).active()) < 2 * len(lines):
                batches.append(client.submit(lines).id)
            # The fault must meet work in progress.
            getattr(faults, kind)(generator.choice(wait_until(lambda: working(client, faults.workers))))
            time.sleep(generator.uniform(0, 0.2))

        expected = answers(client, undisturbed.id)
        for batch_id in batches:
            counts = client.wait(batch_id, timeout_seconds=200).counts
            assert answers(client, batch_id) == expected
            assert (counts.done, counts.completion_tokens) == (
                len(lines),
                undisturbed.counts.completion_tokens,
            )
        assert all(worker.process.poll() is None for worker in faults.workers)
    assert redis_server.admin.keys("haloq:lease*") == []
    print(f"{len(batches) * len(lines)} lines through {dict(Counter(schedule))}")


def working(client, workers):
    busy = [record.id for record in client.workers() if record.state == "working"]
    return [
        index for index, worker in enumerate(workers) if any(f"-{worker.process.pid}-" in id for id in busy)
    ]
