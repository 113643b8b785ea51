"""One answer as it grows: the engine's `Choice`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from haloq.api.wire.fields import invalid
from haloq.api.wire.flags import MAX_LENGTH, REPETITION
from haloq.worker.engine.logprobs import Logprobs
from haloq.worker.engine.sampling import Drawn, Sampling
from haloq.worker.frontend.evidence.odds import ALTERNATIVES, Odds, limits_length
from haloq.worker.frontend.evidence.repetition import is_repeating
from haloq.worker.frontend.formats import Reply
from haloq.worker.frontend.grammar import Grammars, Guide
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.token_filter import TokenFilter
from haloq.worker.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class AnswerRules:
    """What the answers to one request share."""

    tokenizer: Tokenizer
    grammars: Grammars
    reply: Reply
    max_tokens: int
    reasoning_budget: int | None
    top_logprobs: int | None  # None keeps no log-probabilities
    ignore_eos: bool
    stop_tokens: frozenset[int] = frozenset()  # the request's own
    min_tokens: int = 0
    token_filter: TokenFilter | None = None
    schema: dict[str, Any] | None = None
    with_confidence: bool = False
    stop_repeats: bool = False

    @cached_property
    def keeps_odds(self) -> bool:
        return self.with_confidence or limits_length(self.schema)


class Answer:
    def __init__(self, rules: AnswerRules, sampling: Sampling) -> None:
        top_logprobs = max(rules.top_logprobs or 0, ALTERNATIVES) if rules.keeps_odds else rules.top_logprobs
        self.sampling = replace(sampling, vocabulary=rules.tokenizer.size, top_logprobs=top_logprobs)
        self.tokens: list[int] = []
        self.logprobs = Logprobs()
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.ends_unseen = False  # its last token is no part of its text
        self.parser = rules.reply.new_parser()
        self._rules = rules
        self._guide: Guide | None = None
        self._odds = Logprobs()
        self._repeats = False

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def grammars(self) -> Iterable[str]:
        return self._rules.reply.grammars.values()

    def offer(self) -> bytes | int | None:
        rules = self._rules
        closing = rules.reply.end_of_reasoning
        if closing is not None and self._reasons and self.reasoning_tokens == rules.reasoning_budget:
            return closing
        if guide := self._current_guide():
            return guide.mask()
        if self._reasons and Phase.CONTENT in rules.reply.grammars:
            # To end now would leave an empty answer, which meets no schema.
            return rules.grammars.unending_mask
        return rules.token_filter.mask(self.tokens, self._reasons) if rules.token_filter else None

    def accept(self, drawn: Drawn) -> None:
        if self._rules.top_logprobs is not None:
            self.logprobs.append(drawn.logprob, drawn.top[: self._rules.top_logprobs])
        if self._rules.keeps_odds:
            self._odds.append(drawn.masked_logprob, drawn.top[:ALTERNATIVES])
        self._append(drawn.token)

    def record(self) -> Any:
        return {"tokens": list(self.tokens), "logprobs": self.logprobs.record(), "odds": self._odds.record()}

    def replay(self, record: Any) -> None:
        for token in record["tokens"]:
            self._append(token)
        self.logprobs.replay(record["logprobs"])
        self._odds.replay(record.get("odds", ()))

    def flags(self) -> list[dict[str, Any]]:
        """Of a finished answer."""
        is_json = self.parser.phase is Phase.CONTENT
        cut = dict.fromkeys(
            self._read_odds().cut_fields() if is_json and limits_length(self._rules.schema) else ()
        )
        flags: list[dict[str, Any]] = [{"code": MAX_LENGTH, "field": field} for field in cut]
        return flags + [{"code": REPETITION, "field": None}] * self._repeats

    @property
    def is_json_string(self) -> bool:
        return self._rules.schema is not None and self.parser.result().content.lstrip().startswith('"')

    def confidences(self) -> dict[str, float | None]:
        """By field, if they were asked for."""
        return self._read_odds().confidences() if self._rules.with_confidence else {}

    def _read_odds(self) -> Odds:
        return Odds(self._rules.tokenizer, self.tokens, self._odds, self.reasoning_tokens, self._rules.schema)

    @property
    def _reasons(self) -> bool:
        return self.parser.phase is Phase.REASONING

    def _current_guide(self) -> Guide | None:
        """Made at first use and dropped at the end, as hundreds of answers may be waiting."""
        if self._guide is None and (grammar := self._rules.reply.grammars.get(self.parser.phase)):
            self._guide = self._rules.grammars.guide(grammar)
        return self._guide

    def _append(self, token: int) -> None:
        rules = self._rules
        self.tokens.append(token)
        self.reasoning_tokens += self._reasons
        self.parser.heeds_stop = len(self.tokens) > rules.min_tokens
        is_end = token in rules.tokenizer.end_tokens
        if (is_end and not rules.ignore_eos) or (token in rules.stop_tokens and not self.parser.keeps_stop):
            ended = self.ends_unseen = True
        elif is_end:
            self.parser.seek_marker_stop(token)
            ended = self.parser.stopped or token in rules.stop_tokens
        else:
            ended = self._read(token) or token in rules.stop_tokens
        self._repeats = (
            rules.stop_repeats and not ended and self.parser.heeds_stop and is_repeating(self.tokens)
        )
        is_cut = self._repeats or len(self.tokens) >= rules.max_tokens
        if (ended or is_cut) and self._guide is None:
            self.parser.close()
        if ended or self.parser.stopped:
            self.finish_reason = "tool_calls" if self.parser.result().calls else "stop"
        elif is_cut:
            self.finish_reason = "length"
        if self.finished:
            self._guide = None

    def _read(self, token: int) -> bool:
        """Returns whether the token ends the answer."""
        if guide := self._current_guide():
            guide.advance(token)
        self.parser.feed(token)
        self.parser.seek_marker_stop(token)
        if guide and self.parser.stopped:
            raise invalid("stop", "a stop string cut the JSON answer short; remove it")
        return guide.complete if guide else self.parser.stopped
