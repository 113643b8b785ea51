"""What the model's probabilities say of a finished answer: how sure each value was, and which were cut."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from haloq.api.wire.answer_fields import Json, field_names, field_paths, schemas_at
from haloq.worker.engine.logprobs import Logprobs
from haloq.worker.frontend.evidence.values import Scalar, scalars
from haloq.worker.frontend.tokenizer import Tokenizer

ALTERNATIVES = 4  # that an answer keeps for each token, to be read here
_STRING_TEXT = re.compile(rb'(?:[^"\\]++|\\.)*+', re.S)


def limits_length(schema: Any) -> bool:
    return schema is not None and '"maxLength"' in json.dumps(schema)


class Odds:
    """`logprobs` are each token's own among those allowed, with the model's favourites among all."""

    def __init__(
        self, tokenizer: Tokenizer, tokens: list[int], logprobs: Logprobs, first: int, schema: Json | None
    ) -> None:
        """The content begins at the token `first`."""
        self._tokenizer, self._logprobs, self._first, self._schema = tokenizer, logprobs, first, schema
        pieces = [self._bytes(token) for token in tokens[first:]]
        self._content = b"".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))][:-1]
        self._paths = field_paths(schema)
        self._names = dict(zip(map(tuple, self._paths), field_names(self._paths), strict=True))

    def confidences(self) -> dict[str, float | None]:
        """By field, the probability of the value's least likely token. None for a field that is missing."""
        if self._schema is None:
            return {name: self._least(0, len(self._content)) for name in self._names.values()}
        found: dict[str, float] = {}
        for scalar in scalars(self._content):
            inner = int(scalar.spelling.startswith(b'"') and len(scalar.spelling) > 2)
            least = self._least(scalar.start + inner, scalar.end - inner) or 0.0
            if name := self._field_of(scalar):
                found[name] = min(found.get(name, 1.0), least, self._ending(scalar, inner))
        return {name: found.get(name) for name in self._names.values()}

    def cut_fields(self) -> Iterator[str | None]:
        """Those with a string in which the model's favourite token would have gone past `maxLength`."""
        for scalar in scalars(self._content):
            if (text := scalar.text) is not None:
                limits = (each.get("maxLength") for each in schemas_at(self._schema, scalar.path))
                fitting = [each for each in limits if isinstance(each, int | float) and each >= len(text)]
                if fitting and self._wanted_more(scalar, min(fitting) - len(text)):
                    yield self._field_of(scalar) if self._paths[0] else None

    def _wanted_more(self, string: Scalar, room: float) -> bool:
        for index in reversed(range(self._token_at(string.start) + 1, self._token_at(string.end - 1) + 1)):
            favourite = self._bytes(self._logprobs[self._first + index][1][0][0])
            written = self._content[self._starts[index] : string.end - 1]
            if _characters(favourite) > room + _characters(written):
                return True
            if len(written) > 64:
                break
        return False

    def _ending(self, scalar: Scalar, inner: int) -> float:
        """How likely the value was to end where it did, whatever punctuation was to follow."""
        index = self._token_at(end := scalar.end - inner)
        if self._starts[index] != end or not (inner or scalar.is_number):
            return 1.0
        going_on = re.compile(rb'[^"]' if inner else rb"[0-9.eE]")
        own, top = self._logprobs[self._first + index]
        more = sum(math.exp(value) for token, value in top if going_on.match(self._bytes(token)))
        return max(1 - more, math.exp(own))  # the schema may have allowed nothing else

    def _least(self, start: int, end: int) -> float | None:
        if start >= end:
            return None
        tokens = range(self._token_at(start), self._token_at(end - 1) + 1)
        return min(1.0, math.exp(min(self._logprobs[self._first + index][0] for index in tokens)))

    def _field_of(self, scalar: Scalar) -> str | None:
        prefixes = (scalar.path[:length] for length in range(len(scalar.path) + 1))
        return next((self._names[prefix] for prefix in prefixes if prefix in self._names), None)  # type: ignore[index]

    def _token_at(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1

    def _bytes(self, token: int) -> bytes:
        return b"" if self._tokenizer.is_control(token) else self._tokenizer.token_bytes(token)


def _characters(data: bytes) -> int:
    """Up to the end of the string that they stand in."""
    text = _STRING_TEXT.match(data)
    assert text
    return len(re.sub(r"\\u.{4}|\\.", "x", text[0].decode(errors="replace")))
