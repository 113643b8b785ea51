"""A step's sampling, in three calls: `prepare`, `launch` and `collect`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from haloq.api.wire.errors import RequestError
from haloq.native import Backend, Tensor
from haloq.worker.engine.sampling import Drawn, Picker, log_probabilities, require_finite
from haloq.worker.engine.sequence import Sequence


class PromptRow(NamedTuple):
    """The logits at a position of the prompt, which give the log-probability of the token after it."""

    sequence: Sequence
    position: int


# What a row of logits is for: a sequence's next token, a token of its prompt, or nothing.
Row = Sequence | PromptRow | None


class Sampler:
    def __init__(self, backend: Backend, vocabulary: int, sequences: int) -> None:
        self._backend = backend

    def prepare(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)

    def launch(self, logits: Tensor) -> None:
        self._logits = logits

    def collect(self) -> list[Drawn | RequestError | None]:
        results: list[Drawn | RequestError | None] = []
        for row, logits in zip(self._rows, self._backend.download(self._logits), strict=True):
            try:
                results.append(None if row is None else _draw(row, logits))
            except RequestError as error:
                results.append(error)
        return results


def _draw(row: Sequence | PromptRow, logits: np.typing.NDArray[np.float32]) -> Drawn:
    sequence = row.sequence if isinstance(row, PromptRow) else row
    job, choice = sequence.job, sequence.choice
    logits, count = logits[: choice.sampling.vocabulary], choice.sampling.top_logprobs
    require_finite(logits)
    allowed = None
    if isinstance(row, PromptRow):
        offer, count = int(job.prompt[row.position + 1]), job.prompt_top_logprobs
    elif isinstance(offer := choice.offer(), bytes):  # type: ignore[assignment]
        allowed = np.unpackbits(np.frombuffer(offer, np.uint8), count=len(logits), bitorder="little") > 0
    picker = Picker(choice.sampling, choice.sampling.choice, job.prompt[job.prompt >= 0])
    for token in choice.tokens:
        picker.advance(token)
    token = offer if isinstance(offer, int) else picker.pick(logits, allowed)
    checksum = int((logits.view(np.uint32) * np.arange(1, 2 * len(logits), 2, np.uint32)).sum()) % 2**32
    if count is None:
        return Drawn(token, checksum)
    own, top = log_probabilities(logits, token, count)
    within = own if allowed is None else log_probabilities(np.where(allowed, logits, -np.inf), token, 0)[0]
    return Drawn(token, checksum, own, within, top)
