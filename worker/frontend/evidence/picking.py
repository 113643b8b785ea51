"""The model picks a passage by copying it. The grammar allows only the source's own passages, or none.

Decoding ends as soon as the words so far leave one passage, so a quote costs a few tokens however long it is.
"""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from haloq.api.wire.answer_fields import Json
from haloq.worker.frontend.evidence.passages import Passage, Passages

PICK_TOKENS = 40
NONE = "NONE"
OPENING = 'Quote: "'  # of the model's reply
INSTRUCTION = (
    "Do not answer yet. Copy the sentence or line of the text above that {wanted}, word for word. "
    f'If the text does not say, quote "{NONE}".'
)
_LONGEST_BEGINNING = 160
_REST_OF_WORD = re.compile(r"\s*\S[^\W\d_]{0,24}|")


@dataclass(frozen=True)
class Pick:
    passage: Passage | None
    probability: float  # that the model, left to itself, would have begun so


def beginnings(texts: Sequence[str]) -> list[str]:
    """Of each text, the words that tell it from the others. None is the start of a different one."""
    closed = [text[:_LONGEST_BEGINNING] + '"' for text in texts]
    ordered = sorted(set(closed))
    common = [0, *(len(os.path.commonprefix(ordered[at : at + 2])) for at in range(len(ordered) - 1)), 0]
    cut = {}
    for at, text in enumerate(ordered):
        rest = _REST_OF_WORD.match(text, max(common[at : at + 2]))
        assert rest
        cut[text] = text[: rest.end()]
    return [cut[text] for text in closed]


class Picker:
    def __init__(self, passages: Passages, candidates: Sequence[Passage], may_decline: bool = True) -> None:
        self._options: list[Passage | None] = [None] * may_decline + [*candidates]  # type: ignore[assignment,operator]
        self._beginnings = beginnings([passages.text_of(each) if each else NONE for each in self._options])

    def grammar(self) -> str:
        options = (json.dumps(each, ensure_ascii=False) for each in dict.fromkeys(self._beginnings))
        return f"start: PASSAGE\nPASSAGE: {' | '.join(options)}\n".replace("\x7f", "\\u007f")

    def pick(self, response: Json) -> Pick:
        """Of passages that read the same, the first."""
        choice = response["choices"][0]
        tokens = choice["logprobs"]["content"]
        written = bytes(byte for token in tokens for byte in token["bytes"])
        at = next(at for at, each in enumerate(self._beginnings) if each.encode().startswith(written))
        return Pick(self._options[at], math.exp(sum(token["logprob"] for token in tokens)))
