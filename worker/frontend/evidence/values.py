"""The values of an answer, and what each claims to have from its source."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from haloq.worker.frontend.evidence.numbers import Stated, stated_in_number, stated_in_text

_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+(")?|[][{}:,]|[^][{}:,"\s]++', re.S)
_LONGEST_NAME = 60  # a text up to this length is one thing, whose figures stand together
_LONGEST_COPY = 1000
_MOST_CLAIMS = 200
# A document may well hold these words, and they bear nothing out.
_VERDICTS = {"yes", "no", "true", "false"}
_NOTHING = re.compile(
    r"|n/?a|none|null|nil|unknown|-+"
    r"|not (\w+ )?(stated|specified|mentioned|given|provided|found|available)\b.*"
    r"|(the |this )?(document|text) does not (say|state|specify|mention|give|provide|contain)\b.*",
    re.I | re.S,
)

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Scalar:
    path: Path
    start: int  # in bytes
    spelling: bytes  # as JSON

    @property
    def end(self) -> int:
        return self.start + len(self.spelling)

    @property
    def text(self) -> str | None:
        """Of a string."""
        return str(json.loads(self.spelling, strict=False)) if self.spelling.startswith(b'"') else None

    @property
    def is_number(self) -> bool:
        return self.spelling[:1] in b"-0123456789"


@dataclass(frozen=True)
class Claim:
    text: str  # to look for as it is written. Empty for figures alone
    figures: list[Stated]


def scalars(answer: bytes) -> Iterator[Scalar]:
    """Of JSON, which may be cut short. An empty list or object counts as one."""
    path: list[str | int] = []
    previous = b""
    for match in _JSON_TOKEN.finditer(answer):
        token = match[0]
        if token.startswith(b'"') and not match[1]:
            return
        if token in (b"{", b"["):
            path.append("" if token == b"{" else 0)
            opened_at = match.start()
        elif token in (b"}", b"]") and path:
            path.pop()
            if previous in (b"{", b"["):
                yield Scalar(tuple(path), opened_at, answer[opened_at : match.end()])
        elif token == b"," and path and isinstance(path[-1], int):
            path[-1] += 1
        elif path and isinstance(path[-1], str) and previous != b":":
            path[-1] = json.loads(token, strict=False) if token.startswith(b'"') else path[-1]
        elif token not in (b":", b","):
            yield Scalar(tuple(path), match.start(), token)
        previous = token


@dataclass(frozen=True)
class Value:
    """A field's, or a whole answer."""

    texts: list[str]
    numbers: list[str]
    booleans: list[str]

    @classmethod
    def of(cls, parts: list[Scalar]) -> "Value":
        return cls(
            [text for part in parts if (text := part.text) is not None],
            [part.spelling.decode() for part in parts if part.is_number],
            [part.spelling.decode() for part in parts if part.spelling in (b"true", b"false")],
        )

    def __str__(self) -> str:
        return "; ".join([*self.texts, *self.numbers, *self.booleans])

    @property
    def says_nothing(self) -> bool:
        return not (self.numbers or self.booleans or self._told())

    @property
    def is_verdict(self) -> bool:
        return not (self.numbers or self._told(_VERDICTS))

    def figures(self) -> list[Stated]:
        in_texts = [figure for text in self._told() for figure in stated_in_text(text)]
        return in_texts + [figure for number in self.numbers for figure in stated_in_number(number)]

    def claims(self) -> list[Claim]:
        claims = [Claim("", figures) for number in self.numbers if (figures := stated_in_number(number))]
        for text in self._told(_VERDICTS):
            figures = stated_in_text(text)
            if len(text) <= _LONGEST_NAME:
                claims.append(Claim(text, figures))
            else:
                claims += [Claim(text, [])] * (len(text) <= _LONGEST_COPY)
                claims += [Claim("", [figure]) for figure in figures]
        return claims[:_MOST_CLAIMS]

    def _told(self, but: set[str] | None = None) -> list[str]:
        texts = (text.strip().strip('"*').removesuffix(".").strip() for text in self.texts)
        return [text for text in texts if not _NOTHING.fullmatch(text) and text.lower() not in (but or ())]
