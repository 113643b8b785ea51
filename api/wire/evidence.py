"""What a request says about the source that its quotes must come from."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator

from haloq.api.wire.fields import Fields

CONTEXT_CHARACTERS = 240  # of the source on each side of a quote


class Span(Fields):
    """Characters of the last message's text parts, counted as if those were joined with nothing between."""

    start: Annotated[int, Field(ge=0)]
    end: Annotated[int, Field(ge=0)]
    page: int | None = None  # or the slide or sheet
    attachment: str | None = None
    column: str | None = None


class Evidence(Fields):
    spans: list[Span] | None = None  # by default all parts before the last, or else the only one

    @model_validator(mode="after")
    def _spans_are_in_order(self) -> Self:
        ends = [end for span in self.spans or () for end in (span.start, span.end)]
        if any(earlier > later for earlier, later in pairwise(ends)):
            raise ValueError("its spans must be in order, and must not overlap")
        return self
