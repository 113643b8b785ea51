"""Encodes a long text in overlapping windows, since an encoder takes hundreds of bytes for each character."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from haloq.api.wire.errors import RequestError

WINDOW_CHARACTERS = 8192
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

    def window_at(start: int) -> Window:
        end = start + WINDOW_CHARACTERS
        goes_on = text[end - 1 : end].isspace() and _TO_LINE_END.match(text, end)
        return encode(text[start:end] + ("\n" if goes_on else ""))

    start, window = 0, window_at(0)
    while len(text) - start > WINDOW_CHARACTERS:
        cuts = (cut for cut in reversed(window.cuts()) if 0 < cut[1] <= WINDOW_CHARACTERS * 7 // 8)
        for index, offset in islice(cuts, _MOST_TRIES):
            following = window_at(start + offset)
            expected = window.tokens[index : index + _AGREEING_TOKENS]
            if following.tokens[: len(expected)] == expected:
                break
        else:
            raise RequestError(
                f"The text has {WINDOW_CHARACTERS} characters in a row that cannot be cut between tokens. "
                "Break them with a space or a line end."
            )
        yield array("I", window.tokens[:index])
        start, window = start + offset, following
    yield array("I", window.tokens)
