"""An image as the vision layers take it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Image:
    """An image in a prompt: one or more frames of equal size, which the encoder takes each by itself.

    The prompt has negative ids at their positions, drawn from `digest`. So two prompts share a prefix, a page
    or a checkpoint only if they share its images.
    """

    digest: bytes  # of all that decides the pixels
    starts: tuple[int, ...]  # the first position of each frame
    frame_tokens: int
    # Decodes it into [frames, height, width, 3], on any thread. May raise `RequestError`.
    draw: Callable[[], NDArray[np.uint8]]
