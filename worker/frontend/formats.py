"""What a chat format gives: the prompt for a conversation, and how to read and guide the reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from haloq.api.wire.bodies import Body, ChatBody
from haloq.api.wire.messages import ImageUrl, Message, Part
from haloq.worker.frontend.grammar import json_grammar
from haloq.worker.frontend.parser import Parser, Phase
from haloq.worker.frontend.tokenizer import Marker, Tokenizer

Segment = str | Marker | ImageUrl


@dataclass(frozen=True)
class Reply:
    new_parser: Callable[[], Parser]
    # The first of these whose phase is reached holds to the end of the answer.
    grammars: Mapping[Phase, str] = field(default_factory=dict)
    end_of_reasoning: int | None = None  # set when the reply starts by reasoning


class ChatFormat(Protocol):
    default_top_p: float

    def render(self, body: ChatBody, submitted_at: float) -> list[Segment]: ...

    def reply(self, body: ChatBody) -> Reply: ...


def plain_reply(tokenizer: Tokenizer, body: Body) -> Reply:
    """A reply that is all content."""
    schema = body.answer_schema
    grammars = {} if schema is None else {Phase.CONTENT: json_grammar(schema)}
    return Reply(lambda: Parser(tokenizer, body.stop), grammars)


def with_closing_text(messages: list[Message], text: str) -> list[Message]:
    """The conversation with one more part at the end of the last user message."""
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    content = [*messages[last].content, Part(type="text", text=text)]
    return [*messages[:last], messages[last].model_copy(update={"content": content}), *messages[last + 1 :]]


def content_segments(message: Message, separator: str) -> list[Segment]:
    segments: list[Segment] = []
    for part in message.content:
        segments += [separator, part.image_url or part.text or ""]
    return segments[1:]
