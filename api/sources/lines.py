"""The lines of a text file, so that one that is too long or badly encoded can fail alone."""

import codecs
import re
from collections.abc import Iterator
from typing import IO

MARK_ERRORS = "haloq.mark"  # as `errors` when a file is opened
UNDECODABLE = "\udcff"  # no decoder yields a lone surrogate, so it marks the bytes that one refused
codecs.register_error(MARK_ERRORS, lambda error: (UNDECODABLE, getattr(error, "end", 0)))
FENCE = re.compile(r"\s*+```\w*+\s*+")  # a whole line, as around text that was copied from a chat
_STRING_OR_SLACK = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|,(?=\s*+[\]}])|^[ \t]*+(?://|#|```).*', re.M)


def without_slack(text: str) -> str:
    """JSON without what people add to it: lines of comment, a fence, a comma after the last item."""
    return _STRING_OR_SLACK.sub(lambda match: match[1] or "", text)


def bounded_lines(file: IO[str], most_characters: int) -> Iterator[str | None]:
    """`None` stands for one past the limit."""
    while line := file.readline(most_characters + 1):
        if len(line) > most_characters and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
            yield None
        else:
            yield line
