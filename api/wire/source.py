"""What every source yields, whatever it reads."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from haloq.api.wire.errors import HaloqError, RequestError

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_AZURE_URL = re.compile(r"(?:/openai)?(?:/v1|/deployments/[^/]+)?/([a-z/]+)(?:\?api-version=[\w-]+)?")


def full_url(url: str) -> str:
    """Azure leaves out the version, or has a deployment's path and a query in its place."""
    own = f"/v1/{match[1]}" if (match := _AZURE_URL.fullmatch(url)) else url
    return own if own in ENDPOINTS else url


class UnreadableSourceError(HaloqError):
    def __init__(self, place: object, error: OSError) -> None:
        super().__init__(f"cannot read {place}: {error.strerror}")


@dataclass(frozen=True)
class Request:
    custom_id: str
    url: str
    body: dict[str, Any]
    line: int | None = None  # where errors point, counted from 1
    label: dict[str, Any] | None = None  # the file or row and the question. Its result carries it

    @cached_property
    def digest(self) -> str:
        """Of the content, and so the same however the file was saved. Key order counts, as in a schema."""
        name = None if self.label else self.custom_id  # a renamed file or a moved row is the same request
        return hashlib.sha256(json.dumps([name, self.url, self.body]).encode()).hexdigest()

    @property
    def seed(self) -> int:
        """For a body that has none: the same line always gets the same answer."""
        return int(self.digest[:15], 16)


@dataclass(frozen=True)
class BadLine:
    """Input that could not be made into a request. It fails alone."""

    custom_id: str | None
    error: RequestError
    line: int | None = None
    label: dict[str, Any] | None = None


@dataclass(frozen=True)
class SourceSize:
    requests: int
    size_bytes: int


class Source(Protocol):
    def __iter__(self) -> Iterator[Request | BadLine]:
        """The same items each time, in flat memory. Raises `HaloqError` if nothing can be read."""

    def measure(self) -> SourceSize:
        """Cheaper than iterating. Only progress and memory planning rely on it."""

    def identity(self) -> str:
        """Changes whenever the items would, so that an interrupted submission can be continued."""
