"""What the engine is asked to do, in tokens. It knows nothing of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from haloq.worker.engine.logprobs import Logprobs
from haloq.worker.engine.sampling import Drawn, Sampling
from haloq.worker.layers.image import Image


class Choice(Protocol):
    """One answer to a prompt, as it grows."""

    @property
    def tokens(self) -> Sequence[int]:
        """Every token sampled so far."""

    @property
    def finished(self) -> bool:
        """Turns true no later than at the job's `max_tokens`."""

    @property
    def sampling(self) -> Sampling:
        """Read once."""

    def offer(self) -> bytes | int | None:
        """What the next token may be: those of a mask, one forced token, or with None any.

        A mask is llguidance's: token t is bit t % 8 of byte t // 8. This is called while the device works,
        maybe twice for one token, so it must change nothing. May raise `RequestError`.
        """

    def accept(self, drawn: Drawn) -> None:
        """Append `drawn.token`. May raise `RequestError`."""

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
    fork_points: tuple[int, ...] = ()
    images: tuple[Image, ...] = ()
    live: bool = False  # someone waits for it, so it goes before all that are not
    # With a number of alternatives here, the engine fills `prompt_logprobs` for every token but the first.
    # The whole prompt is then computed, whatever is cached. Not with images.
    prompt_top_logprobs: int | None = None
    prompt_logprobs: Logprobs = field(default_factory=Logprobs)


@dataclass(frozen=True)
class Outcome:
    """A job whose choices have all finished, or which failed alone."""

    job: Job
    cached_tokens: int = 0
    error: Exception | None = None
