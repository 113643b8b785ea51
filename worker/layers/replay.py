"""A decode step is recorded once for each shape. After that the host writes its inputs and replays it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Graph, Tensor, Type
from haloq.worker.layers.batch import ForeseenTile, Input, NotYetKnownError, Tile
from haloq.worker.layers.scratch import Scratch, aligned, view_like

# Each takes some megabytes in a GPU's driver.
MOST_RECORDINGS = 24
_INPUT_BYTES_FOR_A_ROW = 16 * 2**10  # besides those from the disk
_INPUT_PADDING_BYTES = 2**15

HostWork = Callable[[], None]


def input_bytes(rows: int, pages: int, disk_bytes_for_a_row: int) -> int:
    """Room for all that a step takes from the host, if no sequence has more pages than this."""
    return aligned(rows * (_INPUT_BYTES_FOR_A_ROW + disk_bytes_for_a_row + 8 * pages)) + _INPUT_PADDING_BYTES


class _LateInput(NamedTuple):
    tensor: Tensor
    function: Input


@dataclass(eq=False)
class _Recording:
    block: Tensor  # the inputs, one after the other
    used_bytes: int = 0
    late_bytes: int = 0  # at the block's end
    inputs: dict[Input, tuple[Tensor, NDArray[Any]]] = field(default_factory=dict)
    # One graph, unless the step reads the disk.
    parts: list[Graph | _LateInput | HostWork] = field(default_factory=list)
    unforeseeable: set[Input] = field(default_factory=set)  # they need tokens or pages
    logits: Tensor = field(init=False)


class Replayer:
    def __init__(self, backend: Backend, scratch: Scratch) -> None:
        self._backend, self._scratch = backend, scratch
        self._recordings: dict[Hashable, _Recording] = {}  # the one used last comes last
        self._open: _Recording | None = None
        self._staged = np.empty(0, np.uint8)  # the inputs on the host, for whichever step runs
        self._foreseen: ForeseenTile | None = None

    @property
    def recording(self) -> bool:
        return self._open is not None

    def run(
        self, shape: Hashable, tile: Tile, room: int, step: Callable[[], Tensor], on_progress: HostWork
    ) -> Tensor:
        """Queues a step, whose inputs fit in `room` bytes, and returns its logits.

        Steps of equal `shape` must launch the same operations.
        """
        if recording := self._recordings.pop(shape, None):
            self._write_inputs(recording, tile)
        else:
            recording = self._record(room, step)
        self._recordings[shape] = recording
        size = recording.used_bytes
        self._backend.upload(recording.block.view(Type.U8, 1, size), self._staged[:size])
        for part in recording.parts:
            if isinstance(part, Graph):
                self._backend.replay(part)
            elif isinstance(part, _LateInput):
                self._backend.upload(part.tensor, part.function(tile))
            else:
                on_progress()
                part()
        self._prepare_next(recording, tile)
        return recording.logits

    def input(self, tile: Tile, function: Input) -> Tensor:
        """While recording."""
        recording = self._open
        assert recording
        if function not in recording.inputs:
            values, start = function(tile), recording.used_bytes
            tensor = view_like(recording.block, values, start)
            staged = self._staged[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
            staged[:] = values
            recording.inputs[function] = tensor, staged
            recording.used_bytes += aligned(values.nbytes)
        return recording.inputs[function][0]

    def late_input(self, function: Input, rows: int, row_bytes: int) -> Tensor:
        """While recording. The host fetches these bytes while a GPU does all that comes before them."""
        recording = self._open
        assert recording
        recording.late_bytes += aligned(rows * row_bytes)
        tensor = recording.block.view(Type.U8, rows, row_bytes, recording.block.nbytes - recording.late_bytes)
        recording.parts += [self._backend.stop_recording(), _LateInput(tensor, function)]
        self._backend.start_recording()
        return tensor

    def on_host(self, work: HostWork) -> None:
        """Does work that needs the back end's results, now or at this point of every replay."""
        if self._open:
            self._open.parts += [self._backend.stop_recording(), work]
            self._backend.start_recording()
        else:
            work()

    def _record(self, nbytes: int, step: Callable[[], Tensor]) -> _Recording:
        if nbytes > len(self._staged):
            self._recordings.clear()  # their inputs are views of the smaller array
            self._staged = np.empty(2 * nbytes, np.uint8)
        if len(self._recordings) >= MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        recording = self._open = _Recording(self._scratch.take(1, nbytes, Type.U8))
        self._backend.start_recording()
        try:
            recording.logits = step()
        finally:
            self._open = None
            recording.parts.append(self._backend.stop_recording())
        assert recording.used_bytes + recording.late_bytes <= nbytes
        return recording

    def _write_inputs(self, recording: _Recording, tile: Tile) -> None:
        foreseen = self._foreseen
        ready = foreseen.inputs if foreseen and np.array_equal(foreseen.positions, tile.positions) else {}
        for function, (_, staged) in recording.inputs.items():
            values = ready.get(function)
            staged[:] = function(tile) if values is None else values

    def _prepare_next(self, recording: _Recording, tile: Tile) -> None:
        """While a GPU works."""
        foreseen = self._foreseen = ForeseenTile(tile)
        for function in recording.inputs.keys() - recording.unforeseeable:
            try:
                foreseen.inputs[function] = function(foreseen)
            except NotYetKnownError:
                recording.unforeseeable.add(function)
