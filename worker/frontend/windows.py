"""Encodes a long text in overlapping windows, since an encoder takes hundreds of bytes for each token."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from haloq.api.wire.errors import RequestError

WINDOW_BYTES = 8192  # of UTF-8, where each byte may become a token
_MOST_TRIES = 16
_AGREEING_TOKENS = 4
# Some pre-tokenizers join whitespace up to its last line end, however far away that is.
_TO_LINE_END = re.compile(r"[^\S\r\n]*+[\r\n]")


class Window(NamedTuple):
    tokens: Sequence[int]
    # Where the text might be cut, as the index of a token and of a character. The better places come later.
    cuts: Callable[[], list[tuple[int, int]]]


def in_windows(text: str, encode: Callable[[str], Window]) -> Iterator["array[int]"]:
    """The tokens of the whole text. A window takes over where it begins as the one before it went on."""

    def window_at(start: int) -> tuple[Window, int]:
        """With its length in characters."""
        spelled = text[start : start + WINDOW_BYTES].encode(errors="replace")
        end = start + len(spelled[:WINDOW_BYTES].decode(errors="ignore"))
        goes_on = text[end - 1 : end].isspace() and _TO_LINE_END.match(text, end)
        return encode(text[start:end] + ("\n" if goes_on else "")), end - start

    start, (window, length) = 0, window_at(0)
    while start + length < len(text):
        cuts = [cut for cut in reversed(window.cuts()) if 0 < cut[1] <= length * 7 // 8]
        for index, offset in cuts[:_MOST_TRIES]:
            following, following_length = window_at(start + offset)
            expected = window.tokens[index : index + _AGREEING_TOKENS]
            if following.tokens[: len(expected)] == expected:
                break
        else:
            raise RequestError(
                f"The text has {length} characters in a row that cannot be cut between tokens. "
                "Break them with a space or a line end."
            )
        yield array("I", window.tokens[:index])
        start, window, length = start + offset, following, following_length
    yield array("I", window.tokens)
