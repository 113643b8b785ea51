"""The log-probabilities of a run of tokens, in 8 bytes for each alternative and 4 for the token itself."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

Alternatives = list[tuple[int, float]]  # tokens with their log-probabilities, best first


class Logprobs:
    """Every token has the same number of alternatives."""

    def __init__(self) -> None:
        self._own, self._tokens, self._values = array("f"), array("i"), array("f")

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, index: int) -> tuple[float, Alternatives]:
        index, count = range(len(self))[index], len(self._tokens) // len(self)
        top = slice(index * count, (index + 1) * count)
        return self._own[index], list(zip(self._tokens[top], self._values[top], strict=True))

    def __iter__(self) -> Iterator[tuple[float, Alternatives]]:
        return map(self.__getitem__, range(len(self)))

    def append(self, own: float, top: Iterable[tuple[int, float]]) -> None:
        self._own.append(own)
        for token, value in top:
            self._tokens.append(token)
            self._values.append(value)

    def record(self) -> Any:
        return [column.tobytes().hex() for column in (self._own, self._tokens, self._values)]

    def replay(self, record: Any) -> None:
        columns: list[array[Any]] = [self._own, self._tokens, self._values]
        for column, text in zip(columns, record, strict=False):
            column.frombytes(bytes.fromhex(text))
