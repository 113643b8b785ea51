"""Photos that total ten times what Redis may hold. The test is the worker."""

import os
import tracemalloc

from haloq.api import Client
from haloq.api.sources.feeding import Window
from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.submission import create_batch, feed_batch
from haloq.api.store.leases import Leases
from support.service import RedisServer, made_up_answer, store_of

MAXMEMORY_MIB = 10


def test_a_folder_far_larger_than_redis_passes_through_in_flat_memory(tmp_path):
    """Cut-off answers are the hard case, since their requests are kept for a retry."""
    (folder := tmp_path / "photos").mkdir()
    sizes_mib = [2] * (5 * MAXMEMORY_MIB) + [5]
    for number, size in enumerate(sizes_mib):
        (folder / f"{number:03}.jpg").write_bytes(b"\xff\xd8\xff" + os.urandom(size * 2**20))
    source = Recipe([str(folder)], [Question("answer", "What?")]).open()
    with RedisServer(tmp_path / "redis", maxmemory=f"{MAXMEMORY_MIB}mb", appendonly="no") as server:
        client = Client(server.url)
        leases, peaks = Leases(store_of(client).connection, "test", [], 60), []

        def work():
            peaks.append(tracemalloc.get_traced_memory()[0])
            leases.finish([made_up_answer(each, "", "length") for each in leases.claim(9999, 9, 10**6)])

        batch = create_batch(store_of(client), source)
        tracemalloc.start()
        try:
            feed_batch(store_of(client), batch.id, source, Window(work))
        finally:
            tracemalloc.stop()
        while not client.status(batch.id).finished:
            work()
        *answered, too_large = client.results(batch.id)
    assert [result.cut_off for result in answered] == [True] * (len(sizes_mib) - 1)
    assert too_large.failure.code == "request_too_large"
    assert max(peaks) < 40 * 2**20
