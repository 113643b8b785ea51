"""DeepSeek V4.1 Flash on a Strix Halo, simulated: the real plan, scheduler and cache policy under a clock.

The rates are published or assumed, not measured by us.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from haloq.worker.devices.opening import OVERHEAD_BYTES
from haloq.worker.engine.admission import Admission
from haloq.worker.engine.job import Job
from haloq.worker.engine.loading import sweep_cost_in_steps
from haloq.worker.engine.scheduler import Scheduler
from haloq.worker.engine.sequence import Sequence
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.layouts.vision import read_vision
from haloq.worker.memory.admission.planner import plan
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.pages import PagePool
from haloq.worker.models.families import needs_of, read_layout
from haloq.worker.settings import EngineSettings
from support.cache_replay import PolicyCache
from support.models import real_header
from support.routing import Routing
from support.vision import real_vision_headers

AVAILABLE_BYTES = 121 * 2**30

DISK_BYTES_PER_SECOND = 6e9
DISK_READS_PER_SECOND = 300e3  # assumed, for Engram's rows
MEMORY_BYTES_PER_SECOND = 215e9
FLOPS = 350.56 * 18.1e9  # what ds4 reaches on a 64K prompt

EXPERT_BYTES = 9_953_280
EXPERT_FLOPS = 16.99e9 / 240  # for one token
LAYER_DENSE_BYTES = (8_737_014_208 - 703_283_200) / 40
LAYER_DENSE_FLOPS = (15.79e9 + 15.15e9 + 3.22e9 - 16.99e9) / 40  # with attention
HEAD_BYTES, HEAD_FLOPS = 703_283_200, 1.32e9
INDEX_FLOPS = 8192  # for one scored entry
ENGRAM_READS, ENGRAM_READ_BYTES = 48, 4096 * 1.06  # for one token
ENCODER_LAYERS = 20
SUBJECTS = 4


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    answer_tokens: tuple[int, int]  # the least and the most
    image_flops: float = 0.0


LOADS = {
    "64K documents": Load(65_536, (512, 512)),
    "2K prompts": Load(2048, (128, 384)),
    "images": Load(496 + 40, (64, 192), image_flops=5.6e12),  # 1024 x 768
}


@dataclass(frozen=True)
class Result:
    requests_per_hour: float
    disk_bytes_per_token: float  # of prompts and answers


@dataclass
class _Answer:
    length: int
    subject: int
    tokens: list[int] = field(default_factory=list)


class _NoStorage:
    def copy(self, targets, sources):
        pass


@cache
def real_layout():
    return read_layout(open_gguf(real_header("deepseek41"), header_only=True))


@cache
def needs_with_vision():
    model, vision = (open_gguf(path, header_only=True) for path in real_vision_headers())
    return needs_of(real_layout(), False, read_vision(vision, read_layout(model)))


class Simulation:
    def __init__(self, sweep_cost=None, **settings):
        self.layout = layout = real_layout()
        needs = needs_with_vision()
        chosen = EngineSettings(None, context=262_144, **settings)
        self.plan = plan(layout, needs, Reading(AVAILABLE_BYTES, on_gpu=True), chosen, OVERHEAD_BYTES)
        reach = (layout.layers - ENCODER_LAYERS) * layout.window
        pool = PagePool(needs.state, _NoStorage())
        self.admission = Admission(pool, self.plan.max_sequences, reach, Counters())
        self.scheduler = Scheduler(
            self.admission, self.plan.sweep_tokens, sweep_cost or sweep_cost_in_steps(self.plan)
        )
        self.cache = PolicyCache(
            layout.layers, layout.expert_count, layout.experts_used, self.plan.expert_slots
        )
        self.routing = Routing(layout.layers, layout.expert_count, layout.experts_used, SUBJECTS)
        self.seconds = self.disk_bytes = 0.0

    def run(self, load, requests):
        """The cache is warm at the start, as on any night but the first."""
        for layer in range(self.layout.layers):
            self.cache.misses(self.routing.sweep(layer, dict.fromkeys(range(SUBJECTS), 2048)))
        random, tokens = np.random.default_rng(0), 0
        for number in range(requests):
            answer = _Answer(random.integers(*load.answer_tokens, endpoint=True), random.integers(SUBJECTS))
            prompt = random.integers(self.layout.vocabulary, size=load.prompt_tokens, dtype=np.int32)
            self.admission.waiting.append(
                Sequence(Job(str(number), prompt, load.answer_tokens[1], [answer]), answer)
            )
            tokens += load.prompt_tokens + answer.length
        self.seconds += requests * load.image_flops / FLOPS
        while self.admission.waiting or self.admission.running:
            self._step()
        return Result(3600 * requests / self.seconds, self.disk_bytes / tokens)

    def _step(self):
        self.admission.admit(self.plan.state_pages)
        step = self.scheduler.next_step()
        lent_slots = (self.plan.state_pages - self.admission.pool.used) * self.plan.page_bytes // EXPERT_BYTES
        self.cache.resize(self.plan.expert_slots + lent_slots // 32 * 32)
        self._compute(step)
        for chunk in step.chunks:
            samples = chunk.stop == len(chunk.sequence.tokens)
            self.scheduler.advance(chunk)
            if samples:
                chunk.sequence.choice.tokens.append(0)
                chunk.sequence.append(0)
        answers = {chunk.sequence: chunk.sequence.choice for chunk in step.chunks}
        if ended := [sequence for sequence, answer in answers.items() if len(answer.tokens) == answer.length]:
            self.admission.release(ended)

    def _compute(self, step):
        """A layer's reads overlap its experts' work. In a sweep they begin during its attention."""
        spans = [(chunk.sequence.position, chunk.stop) for chunk in step.chunks]
        tokens = sum(stop - start for start, stop in spans)
        scored = sum(
            (stop - start) * _scored_entries((start + stop) // 2, step.is_sweep) for start, stop in spans
        )
        self.seconds += scored * INDEX_FLOPS / FLOPS + _seconds(HEAD_BYTES, HEAD_FLOPS * len(spans))
        self.disk_bytes += tokens * ENGRAM_READS * ENGRAM_READ_BYTES
        engram_seconds = tokens * ENGRAM_READS / DISK_READS_PER_SECOND / 2  # for each of its two layers
        for visit in self._sweep(step) if step.is_sweep else self._decode(step):
            pairs, read_bytes = int(visit.pair_counts.sum()), self.cache.misses(visit) * EXPERT_BYTES
            dense = _seconds(LAYER_DENSE_BYTES, LAYER_DENSE_FLOPS * pairs / self.layout.experts_used)
            experts = _seconds(len(visit.experts) * EXPERT_BYTES, pairs * EXPERT_FLOPS)
            reads = read_bytes / DISK_BYTES_PER_SECOND + engram_seconds * (
                visit.layer in self.layout.engram.tables
            )
            self.seconds += max(dense + experts, reads) if step.is_sweep else dense + max(experts, reads)
            self.disk_bytes += read_bytes

    def _decode(self, step):
        return self.routing.step({chunk.sequence: chunk.sequence.choice.subject for chunk in step.chunks})

    def _sweep(self, step):
        """Pruning takes only the end of a prompt through the decoder."""
        for layer in range(self.layout.layers):
            tail = 1 + (self.layout.layers - 1 - layer) * (self.layout.window - 1)
            tokens = Counter()
            for chunk in step.chunks:
                start = max(chunk.sequence.position, chunk.horizon - tail if layer >= ENCODER_LAYERS else 0)
                tokens[chunk.sequence.choice.subject] += max(chunk.stop - start, 0)
            if tokens.total():
                yield self.routing.sweep(layer, tokens)


def _scored_entries(position, is_sweep):
    return 1.5 * position if is_sweep else 2.5 * position + 4 * min(position, 16_384)


def _seconds(memory_bytes, flops):
    return max(memory_bytes / MEMORY_BYTES_PER_SECOND, flops / FLOPS)
