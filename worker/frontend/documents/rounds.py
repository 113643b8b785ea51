"""One question about a document that is too long: its parts are answered, and the answers combined."""

import json
from dataclasses import dataclass

from haloq.api.sources.questions import Json, text_part
from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.documents.question import TooLong
from haloq.worker.frontend.documents.splitting import JOINT_TOKENS
from haloq.worker.frontend.responses import Prepared

_ABOUT_A_PART = "That is one part of a longer document. Answer from this part alone, and say so if it cannot."
_ABOUT_ANSWERS = "Those answers are from the parts of one document, in order. Combine them into one answer."
_WANTED_FIELDS = "Give the facts that will fill this schema: "
# All questions up to this length get the same parts, and so share their prefill.
_QUESTION_TOKENS = 2048
_LEAST_PART_TOKENS = 32
# Only the last round answers in the form that was asked for. A schema would force a part to invent facts.
_PLAIN = dict.fromkeys(
    [
        "response_format",
        "structured_outputs",
        "n",
        "logprobs",
        "top_logprobs",
        "tools",
        "tool_choice",
        "evidence",
    ]
)


@dataclass(frozen=True)
class PartAnswer:
    text: str
    cut_off: bool

    @classmethod
    def of(cls, response: Json) -> "PartAnswer":
        choice = response["choices"][0]
        return cls(choice["message"]["content"] or "", choice["finish_reason"] == "length")


class Rounds:
    """Raises `RequestError`. The same answers always lead to the same next round."""

    def __init__(self, too_long: TooLong) -> None:
        self.question = question = too_long.question
        schema = question.parsed().answer_schema
        fields = f"\n\n{_WANTED_FIELDS}{json.dumps(schema, ensure_ascii=False)}" if schema else ""
        self._for_part = f"{_ABOUT_A_PART}\n\n{question.text}{fields}"
        self._for_answers = f"{_ABOUT_ANSWERS}\n\n{question.text}{fields}"
        self._for_last = f"{_ABOUT_ANSWERS}\n\n{question.text}"
        context, self._answer_tokens = question.frontend.context, question.answer_tokens()
        overhead = JOINT_TOKENS + max(
            len(question.prompt_without_document(self._for_part, **_PLAIN)),
            len(question.prompt_without_document(self._for_answers, **_PLAIN)),
            len(question.prompt_without_document(self._for_last)),
            question.pick_tokens() - self._answer_tokens,
        )
        step = max(1, min(_QUESTION_TOKENS, context // 4))
        self.budget_tokens = context - self._answer_tokens - -(-overhead // step) * step
        if self.budget_tokens < _LEAST_PART_TOKENS:
            raise too_long.error
        self.round = 0
        self._inputs: list[list[Json]] = []
        self._answers: dict[int, PartAnswer] = {}
        self._parts = 0
        self._cut_off = 0

    def __len__(self) -> int:
        """The jobs of this round."""
        return len(self._inputs)

    def begin(self, parts: list[list[Json]]) -> None:
        self._inputs, self._parts = parts, len(parts)

    @property
    def is_last(self) -> bool:
        return self.round > 0 and len(self._inputs) == 1

    def prepare(self, index: int) -> Prepared:
        if self.is_last:
            return self.question.prepare(self._inputs[index], self._for_last)
        # Several answers must fit the next round, or the rounds would never end.
        limit = min(self._answer_tokens, self.budget_tokens // 4)
        text = self._for_answers if self.round else self._for_part
        changes = _PLAIN | {"max_tokens": limit, "max_completion_tokens": None}
        return self.question.prepare(self._inputs[index], text, **changes)

    def accept(self, index: int, answer: PartAnswer) -> bool:
        """Says whether that began the next round."""
        self._answers[index] = answer
        self._cut_off += answer.cut_off
        if len(self._answers) < len(self._inputs):
            return False
        self._inputs = self._grouped([answer.text for _, answer in sorted(self._answers.items())])
        self._answers = {}
        self.round += 1
        return True

    def whole_response(self, last: Json) -> Json:
        split = {"parts": self._parts, "rounds": self.round, "cut_off": self._cut_off}
        return last | {"split": split}

    def _grouped(self, answers: list[str]) -> list[list[Json]]:
        groups: list[list[Json]] = []
        room = 0
        for number, answer in enumerate(answers, start=1):
            text = f"Answer {number}: {answer.strip()}"
            tokens = len(self.question.frontend.tokenizer.encode(text)) + JOINT_TOKENS
            if tokens > room:
                groups.append([])
                room = self.budget_tokens
            groups[-1].append(text_part(text))
            room -= tokens
        if len(groups) == len(answers) > 1:
            raise RequestError(
                "The document is too long for the context, and no two answers to its parts fit it together. "
                "Raise --context or lower max_tokens.",
                "context_length_exceeded",
            )
        return groups
