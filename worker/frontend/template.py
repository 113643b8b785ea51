"""The chat format of a model whose file holds a Jinja template."""

import json
import re
from collections.abc import Collection
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NoReturn

from haloq.api.wire.bodies import ChatBody
from haloq.api.wire.fields import invalid, printable, unsupported
from haloq.api.wire.messages import ImageUrl, Message
from haloq.worker.frontend.formats import Reply, Segment, content_segments, plain_reply, with_closing_text
from haloq.worker.frontend.tokenizer import Marker, Tokenizer

if TYPE_CHECKING:
    from jinja2 import Environment, Template

# A body never holds a lone surrogate, so those can stand in for what a template must pass on unread.
_FIRST_STAND_IN = 0xD800
_IMAGE = "\udfff"
_BEFORE_SCHEMA = "Answer in JSON that meets this schema:\n"
# A template that knows images takes a message's content as a list of parts, and writes this for an image.
_KNOWS_IMAGES = re.compile(r"""==\s*['"]image['"]""")
_IMAGE_MARKER = "<image>"
# These tags only mark spans for training.
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_SET_BY_US = {
    *("messages", "tools", "add_generation_prompt", "enable_thinking", "reasoning_effort"),
    *("bos_token", "eos_token", "strftime_now", "raise_exception"),
}


class TemplateFormat:
    default_top_p = 1.0

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._takes_parts = _IMAGE_MARKER in tokenizer.markers and bool(_KNOWS_IMAGES.search(source))
        spellings = sorted(tokenizer.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, [*spellings, _IMAGE]))})")
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)
        initials = sorted({spelling[0] for spelling in spellings})
        self._initial = re.compile("|".join(map(re.escape, [*initials, _IMAGE])))
        self._stand_ins = {initial: chr(_FIRST_STAND_IN + index) for index, initial in enumerate(initials)}

    def render(self, body: ChatBody, submitted_at: float) -> list[Segment]:
        self._refuse_what_it_lacks(body)
        history, begun = body.messages, []
        if body.schema_position == "last" and body.answer_schema is not None:
            history = with_closing_text(history, _BEFORE_SCHEMA + _to_json(body.answer_schema))
        if history[-1].prefix:
            history, begun = history[:-1], content_segments(history[-1], "\n")
        images = [part.image_url for message in history for part in message.content if part.image_url]
        pieces = self._marker.split(self._prompt_text(body, history, submitted_at))
        image_mark = _IMAGE_MARKER if self._takes_parts else _IMAGE
        if (written := pieces[1::2].count(image_mark)) != len(images):
            raise invalid(
                "messages", f"the model's chat template wrote {written} of the {len(images)} images"
            )
        segments: list[Segment] = []
        for index, piece in enumerate(pieces):
            if index % 2 and piece == image_mark:
                segments.append(images.pop(0))
            else:
                segments.append(Marker(piece) if index % 2 else self._restore(piece))
        return segments + begun

    def reply(self, body: ChatBody) -> Reply:
        return plain_reply(self._tokenizer, body)

    def _refuse_what_it_lacks(self, body: ChatBody) -> None:
        """A template says how to write a prompt, but not how to find reasoning or calls in the reply."""
        refuse_tools(body)
        refuse_reminders(body)
        refuse_thinking(body)

    def _prompt_text(self, body: ChatBody, history: list[Message], submitted_at: float) -> str:
        return self._run_template(history, submitted_at, **self._own_variables(body))

    def _own_variables(self, body: ChatBody) -> dict[str, Any]:
        """Those that the request gives the template."""
        if body.chat_template_kwargs:
            refuse_variables(body, self._variables)
        variables: dict[str, Any] = self._disarm_all(body.chat_template_kwargs)
        return variables

    @cached_property
    def _variables(self) -> set[str]:
        from jinja2 import TemplateError, meta

        try:
            return meta.find_undeclared_variables(self._environment.parse(self._plain_source)) - _SET_BY_US
        except TemplateError as error:
            raise invalid("messages", f"the model's chat template failed: {error}") from None

    def _run_template(self, messages: list[Message], submitted_at: float, /, **variables: Any) -> str:
        if not self._source:
            raise invalid("messages", "this model has no chat template; use /v1/completions")
        tokenizer = self._tokenizer
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        try:
            return self._template.render(
                messages=[self._template_message(message) for message in messages],
                add_generation_prompt=True,
                **{"documents": None, "tools": None, "enable_thinking": False} | variables,
                strftime_now=datetime.fromtimestamp(submitted_at, UTC).strftime,
                **{name: tokenizer.spelling(token) for name, token in named.items() if token is not None},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = self._restore(str(error)[:300]).encode(errors="replace").decode()
            raise invalid("messages", f"the model's chat template failed: {reason}") from None

    @cached_property
    def _template(self) -> "Template":
        return self._environment.from_string(self._plain_source, globals={"raise_exception": _raise})

    @property
    def _plain_source(self) -> str:
        return _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self._source)

    @cached_property
    def _environment(self) -> "Environment":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        return environment

    def _template_message(self, message: Message) -> dict[str, Any]:
        fields = {
            "role": "system" if message.role == "developer" else message.role,
            "content": self._content(message),
        }
        optional = {"name": message.name, "reasoning_content": message.reasoning_content}
        return fields | {key: self._disarm(text) for key, text in optional.items() if text}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if not self._takes_parts:
            segments = content_segments(message, "\n")
            return "".join(
                _IMAGE if isinstance(each, ImageUrl) else self._disarm(str(each)) for each in segments
            )
        # Such a template puts nothing between two texts.
        parts: list[dict[str, str]] = []
        for is_text, group in groupby(message.content, lambda part: not part.image_url):
            if is_text:
                parts.append(
                    {"type": "text", "text": "\n".join(self._disarm(part.text or "") for part in group)}
                )
            else:
                parts += [{"type": "image"} for _ in group]
        return parts or [{"type": "text", "text": ""}]

    def _disarm(self, text: str) -> str:
        """Hide the first character of each marker's spelling, and of one that the next text could finish."""
        end = len(text.rstrip())

        def hide(initial: re.Match[str]) -> str:
            start = initial.start()
            unfinished = end - start < self._longest and text[start:end] in self._beginnings
            return (
                self._stand_ins[initial[0]] if unfinished or self._marker.match(text, start) else initial[0]
            )

        return self._initial.sub(hide, text)

    def _disarm_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._disarm(key): self._disarm_all(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._disarm_all(each) for each in value]
        return self._disarm(value) if isinstance(value, str) else value

    def _restore(self, text: str) -> str:
        for initial, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, initial)
        return text


def refuse_variables(body: ChatBody, known: Collection[str]) -> None:
    for name in sorted(body.chat_template_kwargs.keys() - set(known)):
        takes = ", ".join(sorted({*known, "enable_thinking", "reasoning_effort"}))
        reason = f"is not read by this model's chat template, which takes {takes}"
        raise unsupported(f"chat_template_kwargs.{printable(name)}", reason)


def refuse_tools(body: ChatBody) -> None:
    if body.active_tools:
        raise unsupported("tools", "are not supported with this model; ask for a response_format instead")
    for index, message in enumerate(body.messages):
        if message.tool_calls:
            raise unsupported(f"messages[{index}].tool_calls", "are not supported with this model")


def refuse_reminders(body: ChatBody) -> None:
    for index, message in enumerate(body.messages):
        if message.role == "latest_reminder":
            raise unsupported(f"messages[{index}].role", "latest_reminder is not supported with this model")


def refuse_thinking(body: ChatBody) -> None:
    if body.thinking:
        asked = {"thinking": body.thinking.type == "enabled"}
    else:
        asked = {
            "reasoning_effort": body.reasoning_effort not in (None, "none"),
            "think_level": bool(body.think_level),
        }
    for field, wanted in asked.items():
        if wanted:
            raise unsupported(field, "this model has no thinking mode; remove the field")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
