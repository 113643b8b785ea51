"""Gives each field of an answer its quote.

The model picks a passage for each field beside the answer itself, so that all start from one prefill of the
document, or of each part. Once the value is known, the passages that hold it come first. If several are left,
the model picks again, and then reads only those.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from haloq.api.sources.questions import Json, text_part
from haloq.api.wire.answer_fields import FieldPath, field_names, field_paths, schemas_at
from haloq.api.wire.evidence import Span
from haloq.api.wire.flags import UNSUPPORTED_NUMBER
from haloq.worker.frontend.documents.question import DocumentQuestion
from haloq.worker.frontend.evidence.numbers import Figures
from haloq.worker.frontend.evidence.passages import Passage, Passages, bears_out
from haloq.worker.frontend.evidence.picking import Pick, Picker
from haloq.worker.frontend.evidence.values import Value, scalars
from haloq.worker.frontend.frontend import ContextError
from haloq.worker.frontend.responses import Prepared

FROM_IMAGE = "read from an image, so there is no quote"
PERHAPS_FROM_IMAGE = "not found in the text, so perhaps read from an image: there is no quote"
_SURE = 0.5
_MOST_FINALISTS = 12
_ENOUGH_WORDS = 3
_STEM = re.compile(r"[\u3040-\u9fff]{2}|(?<![^\W\d_])[^\W\d_]{4,5}")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SMALL_WORDS = {
    "about",
    "answe",
    "does",
    "from",
    "give",
    "have",
    "that",
    "there",
    "this",
    "what",
    "when",
    "with",
}


@dataclass(frozen=True)
class PendingJob:
    """A job that is prepared only when there is room for it."""

    part: int  # of the document
    prepare: Callable[[], Prepared]


class Quoting:
    def __init__(self, question: DocumentQuestion, parts: Sequence[list[Json]]) -> None:
        self._question, self._parts = question, parts
        body = question.parsed()
        self._schema = body.answer_schema
        self._paths = field_paths(self._schema)
        lengths = [sum(len(piece.get("text") or "") for piece in part) for part in parts]
        text = "".join(piece.get("text") or "" for piece in [*question.document, text_part(question.text)])
        if not question.document:  # a row's cells stand within the question
            lengths = [len(text)]
        given = body.evidence.spans if body.evidence else None
        spans = _whole_parts(question) if given is None else given
        self._passages = Passages(text, spans)
        self._asked = question.text
        if not question.document:
            gaps = zip(
                [0, *(span.end for span in spans)], [*(span.start for span in spans), None], strict=True
            )
            self._asked = " ".join(text[start:end] for start, end in gaps)
        ends = list(accumulate(lengths))
        self._bounds = list(zip([0, *ends], ends, strict=False))
        self._has_text = [bool(self._passages.within(*bounds)) for bounds in self._bounds]
        self._has_images = any(piece["type"] != "text" for piece in question.document)
        self._grammar = -1, ""  # of the latest part, for all its fields
        self._picks: list[list[Pick]] = [[] for _ in self._paths]

    def pending_jobs(self, part: int) -> list[PendingJob]:
        """One for each field, unless the part has no text."""
        if not self._has_text[part]:
            return []
        return [PendingJob(part, partial(self._prepare, part, path)) for path in self._paths]

    def accept(self, part: int, responses: Sequence[Json]) -> None:
        picker = self._picker(part)
        for picks, response in zip(self._picks, responses, strict=False):
            picks.append(picker.pick(response))

    def finish(self, response: Json) -> Generator[list[PendingJob], list[Json], Json]:
        """The response with its quotes, perhaps after one more round."""
        values = self._values(response)
        finalists = [self._finalists(*each) for each in zip(self._paths, values, self._picks, strict=True)]
        rounds = {at: self._run_off(self._paths[at], values[at], each) for at, each in enumerate(finalists)}
        contested = {at: each for at, each in rounds.items() if each}
        if contested:
            responses = yield [pending for pending, _ in contested.values()]
            for (at, (_, picker)), picked in zip(contested.items(), responses, strict=True):
                finalists[at] = [passage] if (passage := picker.pick(picked).passage) else []
        evidence, flags = {}, list(response.get("flags", ()))
        for name, value, passages in zip(field_names(self._paths), values, finalists, strict=True):
            entry = self._entry(value, passages[0] if passages else None)
            evidence[name] = {"quote": "", "page": None} | response["evidence"][name] | entry
            if self._schema is not None and not _is_whole(response):
                evidence[name]["confidence"] = None
            if "note" not in entry and not bears_out(Figures.of(entry.get("quote", "")), value.figures()):
                flags.append({"code": UNSUPPORTED_NUMBER, "field": name if self._paths[0] else None})
        return response | {"evidence": evidence} | ({"flags": flags} if flags else {})

    def _picker(self, part: int) -> Picker:
        return Picker(self._passages, self._passages.within(*self._bounds[part]))

    def _prepare(self, part: int, path: FieldPath) -> Prepared:
        if self._grammar[0] != part:
            self._grammar = part, self._picker(part).grammar()
        return self._question.prepare_pick(self._parts[part], path, self._grammar[1])

    def _values(self, response: Json) -> list[Value]:
        content = response["choices"][0]["message"]["content"] or ""
        if self._schema is None:
            return [Value([content], [], [])]
        found = list(scalars(content.encode())) if _is_whole(response) else []
        return [Value.of([s for s in found if list(s.path[: len(path)]) == path]) for path in self._paths]

    def _finalists(self, path: FieldPath, value: Value, picks: list[Pick]) -> list[Passage]:
        picked = [pick.passage for pick in sorted(picks, key=lambda pick: -pick.probability) if pick.passage]
        if value.says_nothing or (not picked and all(pick.probability > _SURE for pick in picks)):
            return []
        named, question = _stems(" ".join(path)), _stems(f"{self._question.description(path)} {self._asked}")

        def shared(passage: Passage, stems: set[str]) -> int:
            text = self._passages.text_of(passage)
            lowered = text.lower()  # which rules most passages out quickly
            return len(stems & _stems(text)) if any(stem in lowered for stem in stems) else 0

        def fit(passage: Passage) -> tuple[int, int, bool]:
            return shared(passage, named), shared(passage, question), passage in picked

        if bearing := self._passages.bearing(value.claims()):
            return _best(bearing, fit, [pick.passage for pick in picks if pick.probability > _SURE])
        if not picked or (self._has_images and not value.is_verdict):
            return []
        # Held to the source's passages, a model picks one even if none is to the point.
        if sure := [pick.passage for pick in picks if pick.passage and pick.probability > _SURE]:
            return sure
        said = set() if value.is_verdict or value.figures() else _stems(str(value)) - question
        for stems in (said, named or question):
            least = min(len(stems) // 2 + 1, _ENOUGH_WORDS)
            if alike := [passage for passage in self._passages if shared(passage, stems) >= least]:
                return _best(alike, lambda passage: (shared(passage, stems), *fit(passage)))  # noqa: B023
        is_label = any("enum" in each for each in schemas_at(self._schema, path))  # of the text as a whole
        return [passage for passage in picked if is_label or shared(passage, named or question)]

    def _run_off(
        self, path: FieldPath, value: Value, passages: list[Passage]
    ) -> tuple[PendingJob, Picker] | None:
        """Among as many as fit the context."""
        by_text = {self._passages.text_of(passage): passage for passage in reversed(passages)}
        texts = list(dict.fromkeys(map(self._passages.text_of, passages)))[:_MOST_FINALISTS]
        while len(texts) > 1:
            picker = Picker(self._passages, [by_text[text] for text in texts], may_decline=False)
            document = [text_part("\n".join(sorted(texts, key=lambda text: by_text[text].start)))]
            try:
                prepared = self._question.prepare_pick(document, path, picker.grammar(), str(value))
            except ContextError:
                texts = texts[: len(texts) // 2]
            else:
                return PendingJob(0, lambda: prepared), picker  # noqa: B023
        return None

    def _entry(self, value: Value, passage: Passage | None) -> Json:
        if passage:
            place = passage.span.model_dump(exclude_none=True) | {"start": passage.start, "end": passage.end}
            return {"quote": self._passages.text_of(passage)} | place | self._passages.around(passage)
        if self._has_images and not value.says_nothing:
            return {"note": PERHAPS_FROM_IMAGE if any(self._has_text) else FROM_IMAGE}
        return {}


def _is_whole(response: Json) -> bool:
    return bool(response["choices"][0]["finish_reason"] == "stop")


def _best(
    passages: list[Passage], fit: Callable[[Passage], tuple[int, ...]], sure: Sequence[Passage | None] = ()
) -> list[Passage]:
    """Those that the model was sure of, or else those whose words fit best."""
    if agreed := [one for one in passages if any(two and one.start <= two.start < one.end for two in sure)]:
        return agreed
    fits = list(map(fit, passages))
    best = max(fits)
    return [passage for passage, each in zip(passages, fits, strict=True) if each == best]


def _whole_parts(question: DocumentQuestion) -> list[Span]:
    ends = list(
        accumulate(len(part.get("text") or "") for part in question.document or [text_part(question.text)])
    )
    return [Span(start=start, end=end) for start, end in zip([0, *ends], ends, strict=False)]


def _stems(text: str) -> set[str]:
    return set(_STEM.findall(_HUMP.sub(" ", text).lower())) - _SMALL_WORDS
