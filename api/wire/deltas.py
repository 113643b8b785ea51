"""A streamed answer, piece by piece."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from haloq.api.wire.errors import HaloqError

Json = dict[str, Any]
Kind = Literal["head", "reasoning", "content", "arguments"]
# A completion's log-probabilities. A delta has a row of these for each token.
SCORE_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
MOST_SCORES = 256  # tokens in one delta. An echo or a resumed answer has many at once


class Delta(NamedTuple):
    """Text that stands at `offset` in an answer. So one that comes twice, after a retry, does no harm.

    Offsets run on through the reasoning, the content and each call's arguments. A `head` says that a worker
    has accepted the request. Its text is JSON: the fields that begin a response.
    """

    choice: int
    kind: Kind
    offset: int
    text: str
    call: Json | None = None  # whose arguments these are: a chat's tool call without them, with its `index`
    scored: int = 0  # how many tokens of this kind have come before `scores`
    scores: Sequence[Any] = ()  # log-probabilities, by token. Those of calls count as the content's


def in_order(choice: int, reasoning: str, content: str, calls: Sequence[Json]) -> Iterator[Delta]:
    """The whole texts of an answer. `calls` are as in a chat's message."""
    yield Delta(choice, "reasoning", 0, reasoning)
    yield Delta(choice, "content", len(reasoning), content)
    offset = len(reasoning) + len(content)
    for index, call in enumerate(calls):
        function = call["function"]
        named = {"index": index, **call, "function": {"name": function["name"]}}
        yield Delta(choice, "arguments", offset, function["arguments"], named)
        offset += len(function["arguments"])


def _parts_of(choice: Json) -> Iterator[tuple[Delta, Iterable[Any]]]:
    """Each with its log-probabilities, which may be too many to hold at once."""
    message, scores = choice.get("message"), choice.get("logprobs") or {}
    if message is None:
        message = {"content": choice["text"]}
        scores = {"content": zip(*(scores.get(name, ()) for name in SCORE_COLUMNS), strict=True)}
    texts = message.get("reasoning_content") or "", message["content"] or ""
    for part in in_order(choice["index"], *texts, message.get("tool_calls", ())):
        yield part, scores.get("reasoning_content" if part.kind == "reasoning" else part.kind, ())


class ChangedAnswerError(HaloqError):
    def __init__(self) -> None:
        super().__init__("the call moved to a worker that answers differently, half way through: call again")


class Transcript:
    """What has been passed on of each answer."""

    def __init__(self) -> None:
        self._texts: defaultdict[int, str] = defaultdict(str)
        self._calls: dict[tuple[int, int], Json] = {}
        self._scored: Counter[tuple[int, Kind]] = Counter()

    def add(self, delta: Delta) -> Delta | None:
        """The part that is new. What follows a lost delta is dropped: the result will have it all."""
        known, scored = self._texts[delta.choice], self._scored[delta.choice, delta.kind]
        if delta.offset > len(known):
            return None
        overlap = known[delta.offset : delta.offset + len(delta.text)]
        if not delta.text.startswith(overlap):
            raise ChangedAnswerError
        text, opens_call = delta.text[len(overlap) :], self._opens_call(delta)
        scores = delta.scores[scored - delta.scored :] if delta.scored <= scored else ()
        if not (text or scores or opens_call):
            return None
        self._texts[delta.choice] += text
        self._scored[delta.choice, delta.kind] += len(scores)
        return delta._replace(offset=delta.offset + len(overlap), text=text, scored=scored, scores=scores)

    def complete(self, choice: Json) -> Iterator[Delta]:
        """All that is new in a finished choice of a chat or a completion."""
        parts = list(_parts_of(choice))
        last, _ = parts[-1]
        if last.offset + len(last.text) < len(self._texts[last.choice]):
            raise ChangedAnswerError
        for part, all_scores in parts:
            scored = self._scored[part.choice, part.kind]
            rest = islice(all_scores, scored, None)
            while new := self.add(part._replace(scored=scored, scores=list(islice(rest, MOST_SCORES)))):
                scored += len(new.scores)
                yield new

    def _opens_call(self, delta: Delta) -> bool:
        if not delta.call:
            return False
        is_new = (place := (delta.choice, delta.call["index"])) not in self._calls
        if self._calls.setdefault(place, delta.call) != delta.call:
            raise ChangedAnswerError
        return is_new
