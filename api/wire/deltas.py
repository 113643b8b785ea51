"""The text of a streamed answer, piece by piece."""

from collections import defaultdict
from typing import Literal, NamedTuple

from haloq.api.wire.errors import HaloqError


class Delta(NamedTuple):
    """Text that stands at `offset` in an answer. So one that comes twice, after a retry, does no harm.

    A `head` says that a worker has accepted the request. Its text is JSON: the fields that begin a response.
    """

    choice: int
    kind: Literal["head", "reasoning", "content"]
    offset: int
    text: str


class ChangedAnswerError(HaloqError):
    def __init__(self) -> None:
        super().__init__("the call moved to a worker that answers differently, half way through: call again")


class Transcript:
    """What has been passed on of each answer."""

    def __init__(self) -> None:
        self._texts: defaultdict[tuple[int, str], str] = defaultdict(str)

    def text(self, choice: int, kind: str) -> str:
        return self._texts[choice, kind]

    def add(self, delta: Delta) -> Delta | None:
        """The part that is new. What follows a lost delta is dropped: the result will have it all."""
        known = self._texts[delta.choice, delta.kind]
        if delta.offset > len(known):
            return None
        overlap = known[delta.offset : delta.offset + len(delta.text)]
        if not delta.text.startswith(overlap):
            raise ChangedAnswerError
        if not (new := delta.text[len(overlap) :]):
            return None
        self._texts[delta.choice, delta.kind] += new
        return delta._replace(offset=len(known), text=new)

    def complete(self, whole: Delta) -> Delta | None:
        """As `add`, for the whole of a finished text."""
        if len(whole.text) < len(self._texts[whole.choice, whole.kind]):
            raise ChangedAnswerError
        return self.add(whole)
