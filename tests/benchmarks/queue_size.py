"""How the queue bears size: acceptance of a large batch, cost at 500,000 lines, and the rate it can carry.

    python tests/benchmarks/queue_size.py [accept] [scale] [rate]

No model runs. The lines are answered with made-up results of a realistic size.
"""

import random
import statistics
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import openai
import psutil

from haloq.api import Client
from haloq.api.store.leases import Leases
from support.service import Haloq, RedisServer, chat_line, made_up_answer, store_of, wait_until, write_jsonl

_generator = random.Random(0)
_WORDS = [
    "".join(_generator.choices("etaoinshrdlucmfwyp", k=_generator.randint(2, 9))) for _ in range(20_000)
]
_TEXT = " ".join(_generator.choices(_WORDS, weights=[1 / rank for rank in range(1, 20_001)], k=400_000))


def text(characters):
    start = _generator.randrange(len(_TEXT) - characters)
    return _TEXT[start : start + characters]


def lines(count, characters):
    return (chat_line(f"request-{number}", text(characters)) for number in range(count))


def peak_mib(command):
    status = Path(f"/proc/{command.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0] if "VmHWM:" in status else 0) / 1024


def accept(folder):
    for count in (5_000, 50_000):
        source = write_jsonl(folder / "in.jsonl", lines(count, 3850))
        print(f"{count:,} lines, {source.stat().st_size / 1e6:.0f} MB")
        for way in (_by_command, _by_http):
            with RedisServer(Path(tempfile.mkdtemp(dir=folder))) as server, Haloq(folder) as haloq:
                seconds, peak = way(haloq, server, source)
                (batch,) = Client(server.url).batches()
                assert (batch.status, batch.total, batch.counts.failed) == ("in_progress", count, 0)
                redis_mib = server.admin.info()["used_memory"] / 2**20
                print(
                    f"  {way.__name__[4:]}: {seconds:.1f} s, peak {peak:.0f} MiB, Redis {redis_mib:.0f} MiB"
                )


def _by_command(haloq, server, source):
    began, peak = time.perf_counter(), 0
    command = haloq.start("submit", source, "--redis", server.url)
    while command.process.poll() is None:
        peak = max(peak, peak_mib(command))
        time.sleep(0.05)
    command.finish()
    return time.perf_counter() - began, peak


def _by_http(haloq, server, source):
    command, base_url = haloq.server(server.url)
    api, began = openai.OpenAI(base_url=base_url, api_key="unused"), time.perf_counter()
    with source.open("rb") as content:
        file = api.files.create(file=content, purpose="batch")
    batch = api.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    wait_until(lambda: api.batches.retrieve(batch.id).status != "validating", every=0.2)
    return time.perf_counter() - began, peak_mib(command)


def scale(folder):
    """The two sizes are timed in turns, so that they meet the same noise."""
    with ExitStack() as stack:
        calls = {}
        for count in (10_000, 500_000):
            source = write_jsonl(folder / "in.jsonl", lines(count, 60))
            server = stack.enter_context(RedisServer(folder / f"redis-{count}"))
            client = Client(server.url)
            client.submit(lines(1, 60), priority=-1)  # so that imports are not timed
            began = time.perf_counter()
            batch = client.submit(source)
            line_us = (time.perf_counter() - began) / count * 1e6
            wait_until(lambda: not server.admin.info()["aof_rewrite_in_progress"])  # noqa: B023
            redis_mib = server.admin.info()["used_memory"] / 2**20
            print(f"{count:,} lines: {line_us:.0f} us a line, Redis {redis_mib:.0f} MiB")
            leases = Leases(store_of(client).connection, "w", [], 600)
            calls[f"a claim of 16 at {count:,}"] = partial(leases.claim, 1000, 16, 10**6)
            calls[f"a status at {count:,}"] = partial(client.status, batch.id)
        samples = {name: [] for name in calls}
        for _ in range(500):
            for name, call in calls.items():
                samples[name].append(timeit.timeit(call, number=1))
        for name, seconds in samples.items():
            print(f"{name}: {statistics.median(seconds) * 1e6:.0f} us")


def rate(folder):
    """Each request is submitted, leased alone and finished alone: the worst case for Redis."""
    for count, characters in ((10_000, 8_000), (500, 256_000)):
        with RedisServer(folder / f"redis-{characters}") as server, Client(server.url) as client:
            batch = client.submit(lines(count, characters))
            leases, began = Leases(store_of(client).connection, "w", [], 600), time.perf_counter()
            while held := leases.claim(10**6, 1, 10**6):
                leases.finish([made_up_answer(request, text(2000)) for request in held])
            seconds = time.perf_counter() - began
            assert client.status(batch.id).counts.succeeded == count
            spent = psutil.Process(server.process.pid).cpu_times()
            redis_rate = count / (spent.user + spent.system)
            print(f"{characters:,} characters, a second: {count / seconds:,.0f} through one client, ", end="")
            print(f"{redis_rate:,.0f} through one core of Redis")


if __name__ == "__main__":
    parts = {"accept": accept, "scale": scale, "rate": rate}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
