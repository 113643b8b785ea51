"""The model picks a passage by copying it. The grammar allows only the source's own passages, or none.

Decoding ends once the words so far leave one passage, so a quote costs a few tokens however long it is.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from haloq.api.wire.answer_fields import FieldPath, Json
from haloq.worker.frontend.evidence.passages import Passage, Passages

PICK_TOKENS = 40
_LONGEST_BEGINNING = 160
_REST_OF_WORD = re.compile(r"\s*\S[^\W\d_]{0,24}|")


@dataclass(frozen=True)
class Pick:
    passage: Passage | None
    probability: float  # that the model, left to itself, would have begun so


def wording(question: str, path: FieldPath, description: str, value: str) -> tuple[str, str]:
    """What the model is asked, and how its reply begins."""
    field = " ".join(path).replace("_", " ") or "answer"
    wanted = f"the line or sentence that gives the {field}" + (f" ({description})" if description else "")
    if value:
        asked = f"The {field} is {value[:200]}. Copy {wanted}."
    else:
        asked = f"If the text does not say, write an empty quote. Otherwise copy {wanted}."
    return f"{question}\n\n{asked}", f"About {f'the {field}' if path else 'that'}, the text says:"


def _beginnings(texts: Sequence[str]) -> list[str]:
    """Of each text in its quotation marks, the words that tell it from the others."""
    closed = [f' "{text[:_LONGEST_BEGINNING]}"' for text in texts]
    ordered = sorted(set(closed))
    common = [2, *(_common_length(*pair) for pair in pairwise(ordered)), 2]
    cut = {}
    for at, text in enumerate(ordered):
        rest = _REST_OF_WORD.match(text, max(common[at : at + 2]))
        assert rest
        cut[text] = text[: rest.end()]
    return [cut[text] for text in closed]


def _common_length(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


class Picker:
    def __init__(self, passages: Passages, candidates: Sequence[Passage], may_decline: bool = True) -> None:
        self._options: list[Passage | None] = [None, *candidates] if may_decline else [*candidates]
        self._beginnings = _beginnings([passages.text_of(each) if each else "" for each in self._options])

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
