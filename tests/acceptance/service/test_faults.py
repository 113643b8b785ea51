"""Three real workers, and everything that can go wrong around them."""

import itertools
import json
import random
import re
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import openai
import psutil
import pytest

from haloq.api.store.broker import COMPLETE_TASK, WAKE_TASK, WORK_TASK, celery_app
from haloq.api.store.deliveries import own_queue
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
            seed=number,
            ignore_eos=True,
            logprobs=True,
            top_logprobs=2,
        )
        for number in range(40)
    ]


class Faults:
    """Each public method is one kind of fault, done to the worker with the given index."""

    def __init__(self, haloq, redis_server, link, model, client, tasks):
        options = ["--lease", LEASE_SECONDS, "--checkpoint-every", "0.05s", "--max-sequences", 3]
        self._start = lambda: haloq.worker(
            link.url, model, "--context", 1024, "--sweep-tokens", 128, *options
        )
        self._redis, self._link, self._client, self._tasks = redis_server, link, client, tasks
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

    def lose_messages(self, _):
        self._link.wakeups_to_lose = 3

    def double_messages(self, _):
        send = self._tasks.app.send_task
        for _ in range(3):
            send(WAKE_TASK, ["batch_of_long_ago"], ignore_result=True)
            for worker in self._client.workers():
                for batch_id in worker.batches:
                    send(WORK_TASK, [batch_id], queue=own_queue(worker.id), ignore_result=True)
        for task_id in list(self._tasks.sent)[-6:]:
            self._tasks.send(self._tasks.sent[task_id], task_id)

    def fill_checkpoint_disk(self, index):
        # A limit on file size fails each write as a full disk does, and needs no privilege.
        with suppress(psutil.NoSuchProcess):
            wait_until(self.workers[index].engine).rlimit(psutil.RLIMIT_FSIZE, (512, 512))


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


class Tasks:
    """Lines sent as `haloq.complete`, each followed by a task of the user's."""

    def __init__(self, app):
        self.app, self.sent = app, {}

    def send(self, line, task_id=None):
        sent = self.app.send_task(COMPLETE_TASK, [line], task_id=task_id, link=self.app.signature("next"))
        self.sent[sent.id] = line

    def choices(self, task_id):
        wait_until(self.app.AsyncResult(task_id).ready, seconds=200)
        return self.app.AsyncResult(task_id).result["response"]["body"]["choices"]


class LiveCaller(threading.Thread):
    """Streams one call after another. A call may be refused while Redis or every worker is away."""

    def __init__(self, base_url, lines, model):
        super().__init__(daemon=True)
        self.answered, self.refused, self.stop = [], [], threading.Event()
        self._client = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0, timeout=200)
        self._lines, self._model = lines, model

    def run(self):
        for line in itertools.cycle(self._lines):
            if self.stop.wait(0.2) and self.answered:
                return
            texts = [""] * line["body"]["n"]
            try:
                for chunk in self._client.chat.completions.create(
                    model=self._model, messages=[], stream=True, extra_body=line["body"]
                ):
                    for choice in chunk.choices:
                        texts[choice.index] += choice.delta.content or ""
                self.answered.append((line["custom_id"], texts))
            except Exception as error:
                self.refused.append(str(error))


def answers(client, batch_id):
    return [
        (result.custom_id, result.failure or result.body["choices"]) for result in client.results(batch_id)
    ]


@pytest.mark.parametrize(
    "count", [len(KINDS), pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_each_line_gets_one_result_with_the_undisturbed_bits(haloq, redis_server, client, model, count):
    generator = random.Random(count)
    lines = workload(generator)
    schedule = generator.sample(KINDS * (count // len(KINDS)), count)
    with FlakyLink(redis_server.port) as link, celery_app(redis_server.url) as app:
        tasks = Tasks(app)
        faults = Faults(haloq, redis_server, link, model, client, tasks)
        caller = LiveCaller(haloq.server(redis_server.url)[1], lines, model.stem)
        undisturbed = client.wait(client.submit(lines).id, timeout_seconds=200)
        assert undisturbed.counts.succeeded == len(lines)

        batches = []
        caller.start()
        for kind in schedule:
            while sum(batch.unfinished for batch in store_of(client).active()) < 2 * len(lines):
                batches.append(client.submit(lines).id)
            for line in generator.sample(lines, 3):
                tasks.send(line)
            # The fault must meet work in progress.
            getattr(faults, kind)(generator.choice(wait_until(lambda: working(client, faults.workers))))
            time.sleep(generator.uniform(0, 0.2))

        caller.stop.set()
        caller.join()
        expected = answers(client, undisturbed.id)
        by_id = dict(expected)
        for custom_id, texts in caller.answered:
            assert texts == [choice["message"]["content"] or "" for choice in by_id[custom_id]]
        assert [reason for reason in caller.refused if not re.search("Redis|no worker", reason)] == []
        for task_id, line in tasks.sent.items():
            assert tasks.choices(task_id) == by_id[line["custom_id"]]
        queued = redis_server.admin.lrange("haloq:celery:celery", 0, -1)
        followers = Counter(json.loads(message)["headers"]["parent_id"] for message in queued)
        assert followers.keys() == tasks.sent.keys()
        for batch_id in batches:
            counts = client.wait(batch_id, timeout_seconds=200).counts
            assert answers(client, batch_id) == expected
            assert (counts.done, counts.completion_tokens) == (
                len(lines),
                undisturbed.counts.completion_tokens,
            )
        assert all(worker.process.poll() is None for worker in faults.workers)
        wait_until(
            lambda: not redis_server.admin.keys("haloq:task*") + redis_server.admin.keys("haloq:lease*")
        )
    print(f"{len(batches) * len(lines)} lines through {dict(Counter(schedule))}")
    print(f"{len(tasks.sent)} tasks with {followers.total()} followers")
    print(f"{len(caller.answered)} live calls answered, and refused: {dict(Counter(caller.refused))}")


def working(client, workers):
    busy = [record.id for record in client.workers() if record.state == "working"]
    return [
        index for index, worker in enumerate(workers) if any(f"-{worker.process.pid}-" in id for id in busy)
    ]
