"""The tags of reasoning, and each way of writing a tool call."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from haloq.worker.frontend.tokenizer import Marker

ARCHITECTURES = ("qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp", "glm5-next")

THINK, END_THINK = Marker("<think>"), Marker("</think>")
CALL, END_CALL = Marker("<tool_call>"), Marker("</tool_call>")
_KEY, _END_KEY = Marker("<arg_key>"), Marker("</arg_key>")
_VALUE, _END_VALUE = Marker("<arg_value>"), Marker("</arg_value>")
MARKERS = [THINK, END_THINK, CALL, END_CALL, _KEY, _END_KEY, _VALUE, _END_VALUE]
MARKERS += [Marker("<tool_response>"), Marker("</tool_response>")]

Markup = tuple[str | Marker, ...]


class Arguments(NamedTuple):
    """Each is a key and a value. A string is written as it is, and any other value as JSON."""

    before_key: Markup
    after_key: Markup
    after_value: Markup


@dataclass(frozen=True)
class CallSyntax:
    """What follows `CALL`."""

    sign: str  # by which a template is known to write calls in this way
    before_name: Markup
    after_name: Markup
    arguments: Arguments | None  # None for one JSON object
    ending: Markup
    between_calls: Markup

    @property
    def markers(self) -> list[Marker]:
        listed = chain(self.ending, *self.arguments or ())
        return [CALL, *(part for part in listed if isinstance(part, Marker))]


# The first whose sign is in the template.
CALL_SYNTAXES = (
    # Qwen3.5 and later, and Qwen3-Coder
    CallSyntax(
        sign="<function=",
        before_name=("\n<function=",),
        after_name=(">\n",),
        arguments=Arguments(("<parameter=",), (">\n",), ("\n</parameter>\n",)),
        ending=("</function>\n", END_CALL),
        between_calls=("\n", CALL),
    ),
    # GLM from 4.7 on
    CallSyntax(
        sign="</arg_key><arg_value>",
        before_name=(),
        after_name=(),
        arguments=Arguments((_KEY,), (_END_KEY, _VALUE), (_END_VALUE,)),
        ending=(END_CALL,),
        between_calls=(CALL,),
    ),
    # Earlier GLM
    CallSyntax(
        sign="<arg_key>",
        before_name=(),
        after_name=("\n",),
        arguments=Arguments((_KEY,), (_END_KEY, "\n", _VALUE), (_END_VALUE, "\n")),
        ending=(END_CALL,),
        between_calls=("\n", CALL),
    ),
    # Qwen3
    CallSyntax(
        sign='"arguments"',
        before_name=('\n{"name": "',),
        after_name=('", "arguments": ',),
        arguments=None,
        ending=("}\n", END_CALL),
        between_calls=("\n", CALL),
    ),
)
