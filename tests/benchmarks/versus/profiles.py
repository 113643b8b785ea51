"""Runs work in this process, and counts and times every operation. From that follows its least time."""

import time
from collections import Counter, defaultdict
from unittest import mock

import numpy as np

from haloq.native import Backend, Candidates, CpuBackend, Type, row_bytes
from haloq.worker.engine import loading

_FLOATS = (Type.F32, Type.F16, Type.BF16)
_NO_OPERATIONS = {"name", "exact", "allocate", "allocate_arena", "fence", "reached", "wait"}
_NO_OPERATIONS |= {"graphs", "start_recording", "stop_recording"}


def profile(settings, jobs_for):
    """For "prefill" and "decode", the seconds and the work of each kind of operation."""
    phases = {"prefill": defaultdict(Counter), "decode": defaultdict(Counter)}
    with mock.patch.object(loading, "CpuBackend", _Recorder), loading.open_engine(settings) as engine:
        recorder, counters = engine.model.backend, engine.counters
        engine.model.replayable = False  # a replay hides its operations, and also saves the time of Python
        for job in jobs_for(engine):
            engine.submit(job)
        while not engine.idle:
            recorder.calls.clear()
            sweeps, read_bytes, stalled = (
                counters.sweeps,
                counters.expert_read_bytes,
                counters.read_stall_seconds,
            )
            started = time.perf_counter()
            engine.step()
            seconds, stalled = time.perf_counter() - started, counters.read_stall_seconds - stalled
            phase = phases["prefill" if counters.sweeps > sweeps else "decode"]
            for label, own_seconds, counting_seconds, work in recorder.calls:
                phase[label].update(work, seconds=own_seconds)
                seconds -= own_seconds + counting_seconds
            phase["waiting for the disk"].update(
                seconds=stalled, disk=counters.expert_read_bytes - read_bytes
            )
            phase["Python"].update(seconds=seconds - stalled)
    return phases


def least_seconds(operations, limits):
    """If all else were free: arithmetic hides an operation's reads from memory, and both hide the disk."""
    computing = sum(_least_seconds(work, limits) for work in operations.values())
    return max(computing, sum(work.get("disk", 0) for work in operations.values()) / limits.disk)


def describe(operations, limits):
    total = sum(work["seconds"] for work in operations.values())
    for label, work in sorted(operations.items(), key=lambda item: -item[1]["seconds"]):
        if (seconds := work["seconds"]) >= total / 200:
            least = _least_seconds(work, limits)
            bound = "memory" if least == work.get("memory", 0) / limits.memory else "arithmetic"
            share = f"at {least / seconds:.0%} of the limit of {bound}" if least else ""
            yield f"    {label:28}{seconds:8.3f} s {seconds / total:4.0%}  {share}"


def _least_seconds(work, limits):
    arithmetic = work.get("integer", 0) / limits.integer + work.get("float", 0) / limits.float
    return max(arithmetic, work.get("memory", 0) / limits.memory)


def _product(type, rows, outputs, width, matrices=1):
    kind = "float" if type in _FLOATS else "integer"
    return Counter({kind: rows * outputs * width, "memory": matrices * outputs * row_bytes(type, width)})


class _Recorder(CpuBackend):
    """Each `_count_` method takes an operation's arguments, and returns a label and the work."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls = []

    def _values(self, tensor):
        return CpuBackend.download(self, tensor).astype(np.int64)

    def _count_matmul(self, out, _x, weight):
        return f"matmul {weight.type.name}", _product(weight.type, out.rows, weight.rows, weight.width)

    def _count_matmuls(self, outs, x, weights):
        works = (self._count_matmul(out, x, weight)[1] for out, weight in zip(outs, weights, strict=True))
        return f"matmul {weights[-1].type.name}", sum(works, Counter())

    def _count_stream_weights(self, out, _streams, weight, *_):
        return "stream_weights", _product(weight.type, out.rows, weight.rows, weight.width)

    def _count_experts(self, out, _x, _weights, _pairs, starts, _matrices, first, hidden, *rest):
        types, groups = rest[:3], np.diff(self._values(starts)[0].clip(first, first + out.rows)).nonzero()[0]
        shapes = (hidden, out.width), (hidden, out.width), (out.width, hidden)
        each = (
            _product(type, out.rows, *shape, len(groups)) for type, shape in zip(types, shapes, strict=True)
        )
        return "experts", sum(each, Counter())

    def _count_attention(self, out, _queries, visible, *_):
        return "attention", {"float": 2 * out.width * int(self._values(visible).sum())}

    def _count_sparse_attention(
        self, out, _queries, _sinks, _window, ranges, _entries, selected, visible, *_
    ):
        entries = self._values(ranges)[:, 1].sum()
        entries += (
            (self._values(selected) >= 0).sum() if selected else self._values(visible).sum() if visible else 0
        )
        return "sparse_attention", {"float": 2 * out.width * int(entries)}

    def _count_select(self, _out, queries, weights, visible, _keys, candidates, blocks, block_entries):
        most = blocks.width * block_entries if candidates == Candidates.RESTRICT else None
        return "select", {
            "integer": queries.width * weights.width * int(self._values(visible).clip(0, most).sum())
        }


def _recorded(name):
    operation, count = getattr(Backend, name), getattr(_Recorder, f"_count_{name}", lambda *_: (name, {}))

    def record(self, *arguments):
        started = time.perf_counter()
        result = operation(self, *arguments)
        ended = time.perf_counter()
        label, work = count(self, *arguments)
        self.calls.append((label, ended - started, time.perf_counter() - ended, work))
        return result

    return record


for _name in {name for name in vars(Backend) if name[0] != "_"} - _NO_OPERATIONS:
    setattr(_Recorder, _name, _recorded(_name))
