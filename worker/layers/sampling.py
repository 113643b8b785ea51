"""The memory that sampling takes, for the plan and for the sampler alike."""

from haloq.native.sample_rows import RESULT, SETTINGS_BYTES
from haloq.worker.layers.model import LOGIT_ROWS


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def sampling_shapes(vocabulary: int, sequences: int) -> list[tuple[int, int]]:
    """The rows and widths, in words, of the results, settings, masks and adjustments."""
    rows = max(sequences, LOGIT_ROWS)
    return [
        (rows, RESULT.itemsize // 4),
        (rows, SETTINGS_BYTES // 4),
        (sequences, mask_words(vocabulary)),
        (sequences, vocabulary),
    ]


def sampling_bytes(vocabulary: int, sequences: int) -> int:
    return sum(4 * rows * width for rows, width in sampling_shapes(vocabulary, sequences))
