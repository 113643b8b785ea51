"""The real engine and scheduler over a model that computes nothing, but checks what every page holds."""

import copy
import zlib
from types import SimpleNamespace

import numpy as np

from haloq.native import CpuBackend, Type
from haloq.worker.engine.admission import Admission
from haloq.worker.engine.engine import Engine, NestedSteps
from haloq.worker.engine.scheduler import Scheduler
from haloq.worker.layers.batch import Batch
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.pages import PagePool

PAGE_TOKENS = 16
_VOCABULARY = 512
# The number of fixed pages, and the reach of pruning.
KINDS = {"rewinding": (0, 0), "windowed": (2, 0), "pruned": (2, 24)}


class CheckingModel:
    """A token page holds its tokens. A fixed page holds all of them, and how many rows were pruned."""

    def __init__(self, pruning_reach):
        self.layout, self.images = SimpleNamespace(vocabulary=_VOCABULARY), None
        self.pruning_reach = pruning_reach
        self.contents, self.computed_tokens = {}, 0
        self.backend = CpuBackend(1)
        self._logits = self.backend.allocate(4 * _VOCABULARY).view(Type.F32, 1, _VOCABULARY)

    def copy(self, targets, sources):
        self.contents.update({a: self.contents[b] for a, b in zip(targets, sources, strict=True)})

    def keep_only(self, pages):
        for page in self.contents.keys() - set(pages):
            del self.contents[page]

    def forward(self, chunks, is_sweep, on_progress):
        for chunk in chunks:
            on_progress(0)
            self._compute(chunk)
        on_progress(0)
        for tile in Batch.of(chunks).with_logits().cut(1):
            (part,) = tile.parts
            self.backend.upload(self._logits, logits_after(part.chunk.tokens[: part.stop]))
            yield tile, self._logits

    def _compute(self, chunk):
        state, start, stop = chunk.state, chunk.start, chunk.stop
        tokens = chunk.tokens[:stop].tolist()
        assert state.length == start < stop <= len(state.pages) * PAGE_TOKENS
        held = [token for page in state.pages[: -(-start // PAGE_TOKENS)] for token in self.contents[page]]
        assert held[:start] == tokens[:start], "a page holds another sequence's tokens"
        for index in range(start // PAGE_TOKENS, -(-stop // PAGE_TOKENS)):
            self.contents[state.pages[index]] = tokens[index * PAGE_TOKENS :][:PAGE_TOKENS]
        for page in state.fixed:
            before, pruned = self.contents[page] if start else ([], 0)
            assert before == tokens[:start], "the windows are of another position"
            if self.pruning_reach and (first_whole := chunk.first_needed + 1 - self.pruning_reach) > start:
                pruned = min(stop, first_whole)
            if chunk.first_logit < stop:
                assert pruned <= max(0, stop - self.pruning_reach), "a row that the logits need was pruned"
            self.contents[page] = tokens, pruned
        self.computed_tokens += stop - start


def logits_after(tokens):
    seed = zlib.crc32(np.asarray(tokens, np.int32).tobytes())
    return np.arange(seed % 99_991, seed % 99_991 + _VOCABULARY, dtype=np.float32)[None]


class Bookkeeping:
    """`limit` is the number of pages that admission may promise, and may be changed between steps."""

    def __init__(
        self,
        kind,
        limit=10_000,
        max_sequences=64,
        sweep_tokens=128,
        sweep_cost=1.0,
        on_progress=None,
        live_tokens=0,
    ):
        fixed_pages, reach = KINDS[kind]
        self.limit, self.counters, self.model = limit, Counters(), CheckingModel(reach)
        self.pool = PagePool(StateShape(1, PAGE_TOKENS, fixed_pages), self.model)
        self.admission = Admission(self.pool, max_sequences, reach, self.counters, None, live_tokens)
        self.most_used = 0
        memory = SimpleNamespace(
            admit=lambda: self.admission.admit(self.limit), poll=self._note_use, streaming=False
        )
        info = EngineInfo("", "cpu", "", 2**20, max_sequences, sweep_tokens)
        scheduler = Scheduler(self.admission, sweep_tokens, sweep_cost)
        nested_steps = NestedSteps(copy.copy(self.model), 32, 2) if live_tokens else None
        self.engine = Engine(
            self.model, scheduler, memory, None, info, self.counters, on_progress, nested_steps
        )

    def assert_nothing_is_left(self):
        while self.admission.prefix_cache.evict():
            pass
        assert (self.pool.used, self.admission.running, list(self.admission.waiting)) == (0, [], [])

    def _note_use(self):
        self.most_used = max(self.most_used, self.pool.used)
