"""What the queue costs on top of the engine, in time on the clock and in processor time.

python tests/benchmarks/run_overhead.py [--model M] [--rounds N] [--requests N] [--threads N]

A request has 128 + 32 tokens. The yardstick loads the model and runs the same requests with no queue. It
alternates with `haloq run`, each from start to exit. A first round, with one request, compiles the modules.
Then a running `haloq worker` gets the requests as a batch and as Celery tasks.
"""

import argparse
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from celery import group

sys.path.insert(0, str(Path(__file__).parents[1]))

from haloq.api import Client, celery_app
from haloq.worker.files.hub import resolve_model
from support.models import GRANITE
from support.service import Haloq, RedisServer, wait_until, write_jsonl

ENGINE_ALONE = """
import json, sys
from pathlib import Path
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.settings import EngineSettings
from haloq.worker.engine.loading import open_engine

with open_engine(EngineSettings(Path(sys.argv[1]), threads=int(sys.argv[3]))) as engine:
    frontend = Frontend(sys.argv[1], engine.info.context)
    for line in map(json.loads, open(sys.argv[2])):
        prepared = frontend.prepare(line["custom_id"], line["url"], line["body"], seed=0, submitted_at=0)
        engine.submit(prepared.job)
    while not engine.idle:
        engine.step()
"""


def processor_seconds(process):
    return sum(process.cpu_times()[:2])


def whole_process(way, model, lines, threads):
    """Seconds on the clock, processor seconds, and those of them that the engine's process took."""
    with tempfile.TemporaryDirectory() as scratch, Haloq(Path(scratch)) as haloq:
        source, output = write_jsonl(Path(scratch) / "in.jsonl", lines), Path(scratch) / "out.jsonl"
        options = {"env": {"PYTHONDONTWRITEBYTECODE": ""}}
        began, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        if way == "run":
            arguments = [source, "--model", model, "--output", output, "--threads", threads]
            command = haloq.start("run", *arguments, **options)
        else:
            program = [sys.executable, "-P", "-c", ENGINE_ALONE]
            command = haloq.start(model, source, threads, program=program, **options)
        own, redis, redis_seconds = psutil.Process(command.process.pid), None, 0
        # It is not reaped yet, so that its own time can be read to the end.
        while not os.waitid(os.P_PID, own.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.02)
            with suppress(psutil.Error):
                if way == "run":
                    redis = redis or next(filter(is_redis, own.children()), None)
                    redis_seconds = processor_seconds(redis) if redis else 0
        seconds = time.perf_counter() - began
        beside = processor_seconds(own) + redis_seconds if way == "run" else 0
        command.finish()
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return seconds, used, used - beside


def is_redis(process):
    return process.name().startswith(("redis", "valkey"))


def through_a_worker(model, lines, threads):
    with (
        tempfile.TemporaryDirectory() as scratch,
        RedisServer(Path(scratch) / "redis") as server,
        Haloq(Path(scratch)) as haloq,
        Client(server.url) as client,
        celery_app(server.url) as app,
    ):
        worker = haloq.start("worker", "--redis", server.url, "--model", model, "--threads", threads)
        wait_until(lambda: [each for each in client.workers() if each.state == "idle"], seconds=600, every=1)
        processes = [worker.engine(), *(psutil.Process(each.process.pid) for each in (worker, server))]
        # Other prompts, so that the engine reuses none.
        others = [line | {"body": line["body"] | {"prompt": line["body"]["prompt"][::-1]}} for line in lines]
        ways = {
            "a batch": lambda: client.wait(client.submit(lines).id),
            "tasks": lambda: group(app.signature("haloq.complete", [line]) for line in others).delay().get(),
        }
        for way, send in ways.items():
            before = list(map(processor_seconds, processes))
            send()
            engine, *queue = (
                processor_seconds(each) - then for each, then in zip(processes, before, strict=True)
            )
            shares = f"worker {queue[0]:.2f} s, Redis {queue[1]:.2f} s, {sum(queue) / engine:+.1%}"
            print(f"processor time for {way}: engine {engine:.2f} s, {shares}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    model, generator = resolve_model(arguments.model), random.Random(0)
    bodies = [
        {
            "prompt": generator.choices(range(100, 500), k=128),
            "max_tokens": 32,
            "ignore_eos": True,
            "temperature": 0,
        }
        for _ in range(arguments.requests)
    ]
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    samples = {"engine": [], "run": []}
    for way in samples:
        whole_process(way, model, lines[:1], arguments.threads)
    for _ in range(arguments.rounds):
        for way, own in samples.items():
            own.append(whole_process(way, model, lines, arguments.threads))
            times = "{:.2f} s, processor {:.2f} s, the engine's {:.2f} s".format(*own[-1])
            print(f"{way}: {times}, load {os.getloadavg()[0]:.1f}", flush=True)
    for at, name in enumerate(["clock", "processor"]):
        engine, run = (statistics.median(sample[at] for sample in own) for own in samples.values())
        print(f"median {name} time: {run - engine:+.2f} s, {run / engine - 1:+.1%}")
    beside = statistics.median(used / engine - 1 for _, used, engine in samples["run"])
    print(f"processor time beside the engine's, within a run: {beside:+.1%}", flush=True)
    through_a_worker(model, lines, arguments.threads)


if __name__ == "__main__":
    main()
