"""JSON whose long lists are never all in memory. Parsed, log-probabilities take eight times their text."""

import json
import secrets
import zlib
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from typing import Any

_LIST_MARK = secrets.token_hex(16)  # it never leaves this process, so no user's text can spell it
_ITEMS_AT_ONCE = 128
_DECODER = json.JSONDecoder()


class LongList:
    """It stays compressed, and can only be iterated."""

    def __init__(self, spelled_items: Iterator[str]) -> None:
        self._chunks = []
        while some := list(islice(spelled_items, _ITEMS_AT_ONCE)):
            self._chunks.append(zlib.compress(f"[{','.join(some)}]".encode(), 1))

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks:
            yield from json.loads(zlib.decompress(chunk))

    def __json__(self) -> list[Any]:
        """Celery's serialiser asks for this."""
        return list(self)


def json_pieces(value: Any, separators: tuple[str, str] = (", ", ": ")) -> Iterator[bytes]:
    """Any iterable within it is written as a list."""
    lists: list[Iterator[Any]] = []

    def set_aside(items: Iterable[Any]) -> str:
        lists.append(iter(items))
        return _LIST_MARK

    text = json.dumps(value, separators=separators, default=set_aside)
    *pieces, last = text.split(f'"{_LIST_MARK}"') if lists else [text]
    for piece, items in zip(pieces, lists, strict=True):
        yield piece.encode() + b"["
        comma = ""
        while some := list(islice(items, _ITEMS_AT_ONCE)):
            yield (comma + json.dumps(some, separators=separators)[1:-1]).encode()
            comma = separators[0]
        yield b"]"
    yield last.encode()


def json_text(value: Any) -> str:
    return b"".join(json_pieces(value)).decode()


def read_json(blocks: Iterator[bytes], long_keys: Container[str]) -> Any:
    """Of an object in ASCII with no spaces. Each list under a long key becomes a `LongList`."""
    return _Reader(blocks, long_keys).value(is_long=False)


class _Reader:
    def __init__(self, blocks: Iterator[bytes], long_keys: Container[str]) -> None:
        self._blocks, self._long_keys = blocks, long_keys
        self._text, self._at = "", 0

    def value(self, is_long: bool) -> Any:
        if self._skip("{"):
            members = {}
            for _ in self._until("}"):
                key, _ = self._whole()
                self._skip(":")
                members[key] = self.value(is_long or key in self._long_keys)
            return members
        if not self._skip("["):
            return self._whole()[0]
        if is_long:
            return LongList(self._whole()[1] for _ in self._until("]"))
        return [self.value(is_long) for _ in self._until("]")]

    def _until(self, closing: str) -> Iterator[None]:
        """Once before each item."""
        while not self._skip(closing):
            self._skip(",")
            yield

    def _skip(self, character: str) -> bool:
        if self._at == len(self._text):
            self._read_on()
        found = self._text[self._at] == character
        self._at += found
        return found

    def _whole(self) -> tuple[Any, str]:
        """The next value, and its spelling."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except ValueError:
                end = len(self._text)
            if self._text[end : end + 1] in (",", ":", "]", "}"):  # else a number may go on
                spelling, self._at = self._text[self._at : end], end
                return value, spelling
            self._read_on()

    def _read_on(self) -> None:
        """At least doubles what is unread, so that a long string is not parsed over and over."""
        pieces = [self._text[self._at :]]
        wanted = len(pieces[0])
        for block in self._blocks:
            pieces.append(block.decode("ascii"))
            if (wanted := wanted - len(block)) < 0:
                break
        if len(pieces) == 1:
            raise ValueError("the JSON is cut short, or damaged")
        self._text, self._at = "".join(pieces), 0
