"""A model's use of the expert cache, without the model."""

from functools import cache

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.experts.cache import ExpertCache
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.lazy_backend import LazyBackend, bytes_at
from support.models import tiny_model

UNEVEN = {"blk.2.ffn_*_exps": "Q4_K", "blk.0.ffn_down_exps": "F16"}
tensor_bytes = cache(read_tensor_bytes)


class Bench:
    """Drives a cache as a model does, and checks the weights when the queued work at last runs."""

    def __init__(self, slots, path=None, staged=False, usage_file=None, card=None, host_slots=0):
        self.layout = read_layout(open_gguf(path or tiny_model("granitemoe")))
        self.geometry = Geometry(self.layout)
        self.backend, self.counters = card or LazyBackend(staged), Counters()
        self.random = np.random.default_rng(slots)
        self.wrong = []
        self.all_once = pytest.approx(self.geometry.resident_bytes, abs=4096)  # the file ends inside a block
        budget, host_budget = self.budget(slots), self.budget(host_slots)
        self.cache = ExpertCache(
            self.backend, self.layout, budget, self.counters, usage_file, None, host_budget
        )

    def budget(self, slots):
        return self.geometry.resident_bytes * slots // sum(self.geometry.resident_slots)

    def stream(self, layer, experts, in_order=False, sweep=False, pairs=1):
        experts = np.array(sorted(experts))
        for group, addresses in self.cache.stream(
            layer, experts, np.full(len(experts), pairs), in_order, sweep
        ):
            assert list(group) == sorted(group)
            self.backend.queue(lambda group=group, addresses=addresses: self.check(layer, group, addresses))
            yield list(group)

    def check(self, layer, group, addresses):
        for expert, matrices in zip(group, addresses, strict=True):
            for tensor, address in zip(self.layout.experts[layer], matrices, strict=True):
                size = tensor.nbytes // self.layout.expert_count
                if bytes_at(address, size) != tensor_bytes(tensor)[expert * size : (expert + 1) * size]:
                    self.wrong.append((layer, expert))

    def layer(self, layer, experts, in_order=False, **options):
        self.backend.wait(self.backend.fence())  # as fetching the routing does
        order = [expert for group in self.stream(layer, experts, in_order, **options) for expert in group]
        assert (order if in_order else sorted(order)) == sorted(experts)
        return order

    def decode(self, experts, pairs=1):
        """Returns the misses."""
        before = self.counters.expert_misses
        for layer in self.layout.experts:
            self.layer(layer, experts, pairs=pairs)
        return self.counters.expert_misses - before

    def sweep(self):
        self.cache.read_ahead(0, 1000)
        for layer in self.layout.experts:
            self.cache.read_ahead(layer + 1, 1000)
            self.layer(layer, range(self.layout.expert_count), in_order=True, sweep=True, pairs=250)

    def random_pass(self):
        sweep, in_order = self.random.random(2) < 0.5
        most = self.random.choice([4, self.layout.expert_count])
        for layer in range(self.random.integers(2, 5) if sweep else 4):
            for ahead in (layer, layer + 1):
                if sweep and self.random.random() < 0.7:
                    self.cache.read_ahead(ahead, 100)
            count = self.random.integers(max(most - 5, 1), most + 1)
            experts = self.random.choice(self.layout.expert_count, count, replace=False)
            self.layer(layer, experts.tolist(), in_order, sweep=sweep, pairs=8)

    def assert_right(self):
        self.backend.wait(self.backend.fence())
        assert not self.wrong
