"""A request to /v1/responses, as the chat request that it stands for."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from haloq.api.wire.fields import Fields, first_problem, invalid, printable, unsupported

Json = dict[str, Any]
F = TypeVar("F", bound=Fields)

CHAT_NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}
_NOT_STORED = "needs stored state, which haloq does not keep; send the whole conversation in input"
_REFUSED = {
    **dict.fromkeys(["previous_response_id", "conversation", "prompt", "context_management"], _NOT_STORED),
    "background": "needs a stored response, which haloq does not keep; send a batch instead",
    **dict.fromkeys(
        ["echo", "evidence", "messages", "n", "return_token_ids", "split_document"],
        "is not a field of /v1/responses",
    ),
}
_LOGPROBS = "message.output_text.logprobs"


class _Reasoning(Fields):
    # The whole reasoning is returned, in place of a summary.
    ignored = frozenset({"summary", "generate_summary"})
    effort: str | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class _Text(Fields):
    format: Json | None = None
    verbosity: str | None = None


class _Request(Fields):
    """The fields that differ from a chat's."""

    ignored = frozenset({"max_tool_calls", "storage_routing"})  # the first counts only hosted tools
    input: Annotated[list[Json], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: Any = None
    reasoning: _Reasoning = _Reasoning.model_construct()
    text: _Text = _Text.model_construct()
    tools: list[Json] = Field(default=[])
    tool_choice: Any = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default=[])
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long fails either way


class _Item(Fields):
    ignored = frozenset({"type", "id", "status", "phase", "parsed_arguments", "caller", "created_by"})


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class _Call(_Item):
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    call_id: str
    name: str | None = None
    output: Any


class _Thought(Fields):
    ignored = frozenset({"type"})
    text: str


class _PastReasoning(_Item):
    ignored = _Item.ignored | {"encrypted_content"}
    summary: list[_Thought] = Field(default=[])
    content: list[_Thought] = Field(default=[])


def as_chat_request(body: Json) -> Json:
    """Fields that mean the same in both pass through, and are checked as a chat's."""
    for name, reason in _REFUSED.items():
        if body.get(name):
            raise unsupported(name, reason)
    own_names = _Request.model_fields.keys() | _Request.ignored
    own = {name: value for name, value in body.items() if name in own_names}
    if isinstance(own.get("input"), str):
        own["input"] = [{"role": "user", "content": own["input"]}]
    request = _checked(_Request, own, "")
    opening = [{"role": "system", "content": request.instructions}] if request.instructions else []
    rewritten = {
        "messages": opening + _messages(request.input),
        "max_completion_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning.effort,
        "verbosity": request.text.verbosity,
        "response_format": request.text.format and _nested(request.text.format, "json_schema"),
        "tools": [_function(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)],
        "tool_choice": _tool_choice(request.tool_choice),
        "logprobs": (_LOGPROBS in request.include or bool(body.get("top_logprobs"))) or None,
    }
    passed = {name: value for name, value in body.items() if name not in own_names and name not in _REFUSED}
    return passed | {name: value for name, value in rewritten.items() if value is not None}


def _checked(kind: type[F], fields: Any, place: str) -> F:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise first_problem(error, place) from None


def _messages(items: list[Json]) -> list[Json]:
    """An assistant's reasoning, text and calls are items in a row, and one message of a chat."""
    messages: list[Json] = []

    def turn(without: set[str]) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or without & messages[-1].keys():
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        place = f"input[{index}]"
        match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"):
            case "message":
                message = _checked(_Message, item, place)
                content = _content(message.content, f"{place}.content")
                if message.role == "assistant":
                    turn(without={"content"})["content"] = content
                else:
                    messages.append({"role": message.role, "content": content})
            case "reasoning":
                past = _checked(_PastReasoning, item, place)
                text = "\n\n".join(thought.text for thought in past.content or past.summary)
                turn(without={"reasoning_content", "content", "tool_calls"})["reasoning_content"] = text
            case "function_call":
                call = _checked(_Call, item, place)
                function = {"name": call.name, "arguments": call.arguments}
                turn(without=set()).setdefault("tool_calls", []).append(
                    {"id": call.call_id, "function": function}
                )
            case "function_call_output":
                result = _checked(_CallOutput, item, place)
                content = _content(result.output, f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
            case "item_reference":
                raise unsupported(f"{place}.type", f"item_reference {_NOT_STORED}")
            case other:
                raise unsupported(f"{place}.type", f"{printable(other)} items are not supported")
    return [{"content": ""} | message for message in messages]


def _content(content: Any, place: str) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid(place, "should be a string or a list of parts")
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Json, place: str) -> Json:
    notes = ("type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control")
    rest = {name: value for name, value in part.items() if name not in notes and value is not None}
    for name in ("file_id", "file_url"):
        if name in rest:
            raise unsupported(f"{place}.{name}", "is not supported; put the content itself in the request")
    match part.get("type"):
        case "input_text" | "output_text" | "text":
            return {"type": "text", **rest}
        case "refusal":
            return {"type": "refusal", **rest}
        case "input_image":
            return {"type": "image_url", "image_url": {"url": rest.pop("image_url", None), **rest}}
        case "input_file":
            return {"type": "file", "file": rest}
        case other:
            raise unsupported(f"{place}.type", f"{printable(other)} parts are not supported")


def _nested(flat: Json, kind: str) -> Json:
    """A chat keeps an object's fields one level down, under the name of its type."""
    if flat.get("type") != kind:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _function(tool: Any, place: str) -> Json:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind != "function":
        raise unsupported(f"{place}.type", f"{printable(kind)} is not supported: haloq calls only functions")
    return _nested(tool, "function")


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _function(choice, "tool_choice")
    if isinstance(tools := choice.get("tools"), list):
        tools = [_function(tool, f"tool_choice.tools[{index}]") for index, tool in enumerate(tools)]
    return _nested(choice | {"tools": tools}, "allowed_tools")
