"""Constrained decoding by llguidance. A grammar is a text in its Lark dialect."""

import json
import re
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import unsupported
from haloq.worker.frontend.schema_faults import explain
from haloq.worker.frontend.schemas import enforceable
from haloq.worker.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Enough for indented JSON. Unbounded, a model can write whitespace until its tokens run out.
_GUIDANCE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,32}"}
_SMALL_CHARACTERS = 2**16
# Where in our grammar a fault lies, and advice on options that a request cannot set.
_NOISE = re.compile(r"^at [0-9()]+: failed to compile JSON schema: |\. Enable 'coerce.*|; either increase.*")


def json_rule(rules: dict[str, Any]) -> str:
    """`rules` must have passed `enforceable`."""
    return "%json " + json.dumps({**rules, "x-guidance": _GUIDANCE})


def with_whitespace(grammar: str, pattern: str) -> str:
    """With another rule for what may stand between the tokens of its JSON. An empty one allows nothing."""
    wanted = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    return grammar.replace(json.dumps(_GUIDANCE), json.dumps(wanted))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {json_rule(enforceable(schema, 'response_format'))}\n"


def compiled_bytes(grammar: str) -> int:
    """From measurements of llguidance on objects with many properties. Guides share it."""
    return 200 * len(grammar)


class Guide:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def mask(self) -> bytes:
        """The tokens that may come next, a bit for each."""
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = _summary(self._matcher.get_error())
            raise RequestError(f"The schema could not be followed; simplify it: {reason}", "grammar_failed")


class Grammars:
    """Makes guides for one vocabulary. llguidance and its tables are loaded when a request needs them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._small = lru_cache(maxsize=16)(self._compile)
        self._large = lru_cache(maxsize=2)(self._compile)  # such as the passages of a long document

    def check(self, grammar: str, field: str) -> None:
        matcher = self._compiled(grammar)
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise unsupported(field, f"the schema cannot be enforced: {explain(grammar, _summary(problem))}")

    def guide(self, grammar: str) -> Guide:
        return Guide(self._compiled(grammar).deep_copy())

    @cached_property
    def unending_mask(self) -> bytes:
        """Allows every token but those that end an answer."""
        allowed = np.ones(self._tokenizer.size, np.bool_)
        allowed[self._tokenizer.end_tokens] = False
        return np.packbits(allowed, bitorder="little").tobytes()

    def _compiled(self, grammar: str) -> "LLMatcher":
        return (self._small if len(grammar) <= _SMALL_CHARACTERS else self._large)(grammar)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # Room for the largest schema's optional properties. Verbose errors would quote the answer.
        limits = LLParserLimits(max_items_in_row=25_000, step_max_items=500_000, verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # finds a grammar with no first token before the prompt is paid for
        return matcher

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(
            TokenizerWrapper(_Vocabulary(self._tokenizer)), eos_token=self._tokenizer.end_tokens
        )


class _Vocabulary:
    """A tokenizer as llguidance wants it. Markers match no text, so none can appear inside a string."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted({*tokenizer.markers.values(), *tokenizer.end_tokens})
        self.bos_token_id = tokenizer.bos
        self.eos_token_id = tokenizer.end_tokens[0]
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_verbatim(text.decode())


def _summary(problem: str) -> str:
    lines = problem.strip().splitlines()
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    summary = _NOISE.sub("", " ".join(lines[:1] + causes[:1]))
    return summary.replace("NoExtensionBias", "no text can go on from here")[:300]
