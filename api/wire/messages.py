"""The messages and tools of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from haloq.api.wire.fields import Fields


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(Fields):
    ignored = frozenset({"cache_control", "prompt_cache_breakpoint", "uuid"})
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_usual_form(cls, part: Any) -> Any:
        match part:
            case {"type": "refusal", "refusal": text, **rest}:
                return {**rest, "type": "text", "text": text}
            case {"image_url": str(url)}:
                return part | {"image_url": {"url": url}}
        return part

    @model_validator(mode="after")
    def _holds_its_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} holds the field {self.type} and no other")
        return self


# DeepSeek V4.1's 1017 checkpoint knows a tool in a namespace as `namespace::name`.
NAMESPACE_SEPARATOR = "::"
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]


class FunctionCall(Fields):
    ignored = frozenset({"parsed_arguments"})
    name: str
    arguments: str


class ToolCall(Fields):
    ignored = frozenset({"index"})
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    namespace: _Name | None = None

    @property
    def qualified_name(self) -> str:
        return NAMESPACE_SEPARATOR.join(filter(None, (self.namespace, self.function.name)))


class Message(Fields):
    # Clients add these to an answer, and send it back as it is.
    ignored = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    role: Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]
    content: list[Part] = Field(default=[])
    name: str | None = None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default=[])
    tool_call_id: str | None = None
    prefix: bool = False

    @model_validator(mode="before")
    @classmethod
    def _in_usual_form(cls, message: Any) -> Any:
        """A past refusal is what the assistant said, and `reasoning` is vLLM's name."""
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        message = dict(message)
        if isinstance(message.get("reasoning"), str):
            reasoning = message.pop("reasoning")
            message["reasoning_content"] = message.get("reasoning_content") or reasoning
        if isinstance(message.get("refusal"), str) and (refusal := message.pop("refusal")):
            said = cls._as_parts(message.get("content") or [])
            message["content"] = [*said, {"type": "text", "text": refusal}]
        return message

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("should be a string or a list of parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if "content" not in self.model_fields_set and not (
            self.tool_calls or self.prefix or self.reasoning_content
        ):
            raise ValueError("has no content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool message needs a tool_call_id, and no other message takes one")
        if self.role == "assistant":
            if any(part.image_url for part in self.content):
                raise ValueError("an assistant message cannot hold an image")
        elif self.reasoning_content or self.tool_calls or self.prefix:
            raise ValueError("only an assistant message takes reasoning_content, tool_calls or prefix")
        return self


class FunctionName(Fields):
    name: Annotated[str, Field(pattern=r"^([A-Za-z0-9_-]{1,128}::)?[A-Za-z0-9_-]{1,128}$")]


class Function(Fields):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError('should be a schema of type "object"')
        return schema


class Namespace(Fields):
    name: _Name
    description: str = ""


class Tool(Fields):
    type: Literal["function"]
    function: Function
    namespace: Namespace | None = None

    @field_validator("namespace", mode="before")
    @classmethod
    def _as_object(cls, namespace: Any) -> Any:
        return {"name": namespace} if isinstance(namespace, str) else namespace

    @property
    def shown(self) -> Function:
        """As the model sees it."""
        function, namespace = self.function, self.namespace
        if not namespace:
            return function
        lead = f"{namespace.description}\n" if namespace.description else ""
        name = namespace.name + NAMESPACE_SEPARATOR + function.name
        return function.model_copy(update={"name": name, "description": lead + function.description})


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _holds_its_type(self) -> Self:
        for name in ("function", "allowed_tools"):
            if (self.type == name) != (name in self.model_fields_set):
                raise ValueError(f"the type {name} needs the field {name}, and no other takes it")
        return self

    @property
    def names(self) -> set[str] | None:
        """Those that may be called. `None` for all."""
        if self.allowed_tools:
            return {tool.function.name for tool in self.allowed_tools.tools}
        return {self.function.name} if self.function else set() if self.type == "none" else None

    @property
    def requires_call(self) -> bool:
        return (self.allowed_tools.mode if self.allowed_tools else self.type) in ("required", "function")
