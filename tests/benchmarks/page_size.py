"""How the web page's routes bear a large batch. No model runs.

python tests/benchmarks/page_size.py [ROWS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil

from haloq.api import Client
from support.page import PageRoutes, answered_table
from support.service import Haloq, RedisServer, store_of


def main(rows, folder):
    with RedisServer(folder / "redis") as redis, Client(redis.url) as client, Haloq(folder) as haloq:
        batch_id = answered_table(store_of(client), rows)
        command, base_url = haloq.server(redis.url)
        page, server = PageRoutes(base_url), psutil.Process(command.process.pid)
        processes = [server, psutil.Process(redis.process.pid)]

        def clocks():
            return time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in processes)

        def report(name, step, repeats=1):
            (_, cpu_began), seconds = clocks(), []
            for number in range(repeats):
                began, _ = clocks()
                step(number)
                seconds.append(clocks()[0] - began)
            cpu_seconds, mebibytes = (clocks()[1] - cpu_began) / repeats, server.memory_info().rss / 2**20
            print(f"{name}: {statistics.median(seconds):.3f} s, CPU {cpu_seconds:.3f} s, {mebibytes:.0f} MiB")

        page("GET", "overview")
        report("the first rows", lambda _: page("GET", f"batches/{batch_id}"))
        report("until the filters know every row", lambda _: page.table(batch_id))
        for only in ("all", "failed", "least_confident"):
            report(f"a page of {only}", lambda n, only=only: page.table(batch_id, only, n), 20)
        report("a quote", lambda n: page("GET", f"batches/{batch_id}/rows/{rows - 1 - n}"), 20)
        report("the workbook", lambda _: page.send("GET", f"/page/batches/{batch_id}/results.xlsx"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 50_000, Path(scratch))
