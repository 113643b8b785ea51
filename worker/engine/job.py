"""What the engine is asked to do, in tokens. It knows nothing of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from haloq.worker.layers.image import Image


class Choice(Protocol):
    """One answer to a prompt, as it grows."""

    @property
    def tokens(self) -> Sequence[int]:
        """Every token sampled so far."""

    @property
    def finished(self) -> bool:
        """Turns true no later than at the job's `max_tokens`."""

    def sample(self, logits: NDArray[np.float32]) -> None:
        """Append one token. `logits` must be neither changed nor kept. May raise `RequestError`."""

    def record(self) -> Any:
        """What a checkpoint needs, as JSON values."""

    def replay(self, record: Any) -> None:
        """Bring a new choice to where `record` was taken."""


@dataclass(frozen=True, eq=False)
class Job:
    id: str
    prompt: NDArray[np.int32]
    max_tokens: int
    choices: Sequence[Choice]
    # A digest of all that decides the answers, by which a checkpoint is found. Empty for no checkpoints.
    identity: str = ""
    # Prompt lengths at which later requests are likely to fork, such as the end of a document.
    reuse_points: tuple[int, ...] = ()
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """A job whose choices have all finished, or which failed alone."""

    job: Job
    cached_tokens: int = 0
    error: Exception | None = None
