"""Cuts a document into parts of a bounded number of tokens, at its most natural boundaries."""

import re
from collections.abc import Callable, Iterable, Iterator

from haloq.api.sources.questions import Json, text_part
from haloq.api.wire.errors import RequestError
from haloq.api.wire.messages import ImageUrl
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.tokenizer import Tokenizer

JOINT_TOKENS = 4  # for what a chat format puts between two parts of a message
# The best first: a heading, a paragraph, a line, a sentence, a word.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (r"\n(?=#{1,6} )", r"\n[ \t]*\n|\f", r"\n", r"[.!?][\"')\]]*\s|[。\uff01\uff1f]", r"\s")
]


def split_document(
    document: Iterable[Json], budget_tokens: int, frontend: Frontend, on_progress: Callable[[], None]
) -> Iterator[list[Json]]:
    """Nothing is dropped or repeated."""
    part: list[Json] = []
    room = budget_tokens
    for piece in document:
        for fragment, tokens in _fragments(piece, budget_tokens - JOINT_TOKENS, frontend):
            on_progress()
            if part and tokens + JOINT_TOKENS > room:
                yield part
                part, room = [], budget_tokens
            part.append(fragment)
            room -= tokens + JOINT_TOKENS
    yield part


def _fragments(piece: Json, budget_tokens: int, frontend: Frontend) -> Iterator[tuple[Json, int]]:
    if piece["type"] == "text":
        for text, tokens in split_text(piece["text"], budget_tokens, frontend.tokenizer):
            yield text_part(text), tokens
        return
    tokens = frontend.image_tokens(ImageUrl.model_validate(piece["image_url"]))
    if tokens > budget_tokens:
        raise RequestError(
            f"An image takes {tokens} tokens, and the context leaves {budget_tokens} beside the question and "
            "its answer. Raise --context, or use --detail low.",
            "context_length_exceeded",
        )
    yield piece, tokens


def split_text(text: str, budget_tokens: int, tokenizer: Tokenizer) -> Iterator[tuple[str, int]]:
    """With the tokens of each fragment. The budget must hold any one character."""
    start = 0
    while start < len(text):
        end = start + _fitting_length(text, start, budget_tokens, tokenizer)
        while True:
            if end < len(text):
                end = _boundary(text, (start + end) // 2, end)
            tokens = len(tokenizer.encode(text[start:end]))
            if tokens <= budget_tokens or end == start + 1:
                break
            end = start + max(1, (end - start) * 9 // 10)  # a cut word can take more tokens than the whole
        yield text[start:end], tokens
        start = end


def _fitting_length(text: str, start: int, budget_tokens: int, tokenizer: Tokenizer) -> int:
    characters = 5 * budget_tokens
    while len(tokens := tokenizer.encode(text[start : start + characters])) <= budget_tokens:
        if start + characters >= len(text):
            return len(text) - start
        characters *= 2
    return max(1, len(tokenizer.decode(tokens[:budget_tokens]).removesuffix("\ufffd")))


def _boundary(text: str, earliest: int, latest: int) -> int:
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return ends[-1]
    return latest
