"""The tokens that a request rules out where no grammar holds."""

from collections.abc import Sequence

import numpy as np

from haloq.api.wire.bodies import Body
from haloq.api.wire.fields import invalid
from haloq.worker.frontend.tokenizer import Tokenizer


class TokenFilter:
    def __init__(self, request: Body, tokenizer: Tokenizer) -> None:
        self._size, self._min_tokens = tokenizer.size, request.min_tokens
        self._ends = [*tokenizer.end_tokens, *request.stop_token_ids]
        self._allowed = np.array(request.allowed_token_ids or [], np.int32)
        # As in vLLM: a word may not be finished in its usual spelling, with or without a space before it.
        texts = (lead + word.lstrip() for word in request.bad_words for lead in ("", " "))
        self._bad_words = [tokens for tokens in map(tokenizer.encode, texts) if tokens]
        if self._min_tokens and len(self._allowed) and np.isin(self._allowed, self._ends).all():
            raise invalid("min_tokens", "cannot be reached, since every allowed token ends the answer")

    @classmethod
    def of(cls, request: Body, tokenizer: Tokenizer) -> "TokenFilter | None":
        is_wanted = request.min_tokens or request.allowed_token_ids or request.bad_words
        return cls(request, tokenizer) if is_wanted else None

    def mask(self, written: Sequence[int], is_reasoning: bool) -> bytes:
        is_open = is_reasoning or not len(self._allowed)
        allowed = np.full(self._size, is_open)
        allowed[self._allowed] = True
        if len(written) < self._min_tokens:
            allowed[self._ends] = False
        for *start, last in self._bad_words:
            if not start or list(written[-len(start) :]) == start:
                allowed[last] = False
        return np.packbits(allowed, bitorder="little").tobytes()
