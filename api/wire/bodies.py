"""Request bodies. A field is honoured or refused by name; only what cannot change the answer is ignored."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import Fields, check_json, first_problem, invalid, printable, unsupported
from haloq.api.wire.messages import Function, Message, Tool, ToolChoice

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"


def _whole_number(value: Any) -> Any:
    """Data frames write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Whole = BeforeValidator(_whole_number)
_TokenLimit = Annotated[int, Field(ge=1), _Whole]
_Alternatives = Annotated[int, Field(ge=0, le=20), _Whole]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenKey = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")]


class JsonSchema(Fields):
    # A schema is always enforced, so `strict` changes nothing. The model is never shown the other two.
    ignored = frozenset({"strict", "name", "description"})
    rules: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs the field json_schema, and no other type takes it")
        return self


class Thinking(Fields):
    type: Literal["enabled", "disabled"]


class Body(Fields):
    """What both endpoints take."""

    ignored = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "stream_options",
            "user",
        }
    )
    model: str | None = None
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1), _Whole] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _Whole] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=16)] = Field(
        default=[]
    )
    n: Annotated[int, Field(ge=1, le=128), _Whole] = 1
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    logit_bias: Annotated[
        dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = Field(default={})
    response_format: ResponseFormat | None = None
    ignore_eos: bool = False
    stream: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.stream:
            raise unsupported("stream", "a batch cannot stream; remove the field")
        if self.max_tokens and self.max_tokens != self.token_limit:
            raise invalid("max_tokens", "differs from max_completion_tokens; give only one")
        if self.ignore_eos and self.answer_schema is not None:
            raise invalid("ignore_eos", "cannot go with a JSON response_format, which ends the answer")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        """The schema that the answer must meet, if it is to be JSON."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        given = self.response_format.json_schema
        return given.rules if given else {"type": "object"}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = Field(default=[])
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"] | None = (
        None
    )
    thinking: Thinking | None = None
    think_level: Annotated[int, Field(ge=0, le=100), _Whole] | None = None
    reasoning_budget: Annotated[int, Field(ge=0), _Whole] | None = None
    modalities: list[Literal["text"]] = Field(default=[])
    schema_position: Literal["first", "last"] = "first"
    split_document: bool = False

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _conversation_is_whole(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs: true")
        if self.think_level is not None and self.reasoning_effort:
            raise invalid("think_level", "cannot go with reasoning_effort; give only one")
        if self.schema_position == "last" and all(message.role != "user" for message in self.messages):
            raise invalid("schema_position", "last needs a user message, at whose end the schema goes")
        self._check_tools()
        self._check_tool_results()
        for index, message in enumerate(self.messages, 1):
            if message.prefix and (index < len(self.messages) or message.tool_calls):
                raise invalid(f"messages[{index - 1}].prefix", "is for a last message without tool calls")
        if self.messages[-1].prefix and (self.active_tools or self.answer_schema is not None):
            raise invalid(
                f"messages[{len(self.messages) - 1}].prefix", "cannot go with tools or JSON formats"
            )
        return self

    def _check_tools(self) -> None:
        for name, count in Counter(tool.function.name for tool in self.tools).items():
            if count > 1:
                raise invalid("tools", f"the name {name} is used {count} times")
        if (choice := self.tool_choice) and (choice.type == "function") != (choice.function is not None):
            raise invalid("tool_choice", "the type function needs the field function, and no other takes it")
        if self.must_call and not self.active_tools:
            raise invalid("tool_choice", "asks for a tool that is not in tools")
        if self.ignore_eos and self.active_tools:
            raise invalid("ignore_eos", "cannot go with tools, since a call ends the answer")

    def _check_tool_results(self) -> None:
        unanswered: set[str] = set()
        for index, message in enumerate(self.messages):
            if message.tool_call_id is not None:
                if message.tool_call_id not in unanswered:
                    raise invalid(f"messages[{index}].tool_call_id", "answers no call that awaits a result")
                unanswered.remove(message.tool_call_id)
                continue
            if unanswered:
                break
            unanswered = {call.id for call in message.tool_calls}
            if len(unanswered) < len(message.tool_calls):
                raise invalid(f"messages[{index}].tool_calls", "two calls have the same id")
        if unanswered:
            raise invalid("messages", f"no result directly follows the tool call {min(unanswered)[:80]!r}")

    @property
    def must_call(self) -> bool:
        return self.tool_choice is not None and self.tool_choice.type in ("required", "function")

    @property
    def active_tools(self) -> list[Function]:
        """The tools that the model is shown and may call."""
        functions = [tool.function for tool in self.tools]
        if (choice := self.tool_choice) and choice.function:
            return [function for function in functions if function.name == choice.function.name]
        return [] if choice and choice.type == "none" else functions


class CompletionBody(Body):
    prompt: str | list[int]
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: _TokenLimit | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt)):
            return prompt
        raise ValueError("should be one string or one list of token ids; give each prompt its own line")

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "is not supported; ask for n answers with logprobs and choose")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "is not supported together with logprobs")
        return self


def parse_body(url: str, body: Any) -> ChatBody | CompletionBody:
    """Check all that can be checked without a model. Raises `RequestError`."""
    if url not in (CHAT_URL, COMPLETIONS_URL):
        message = f"url: {str(url)[:80]!r} is not served; use {CHAT_URL} or {COMPLETIONS_URL}"
        raise RequestError(message, "invalid_url", "url")
    if not isinstance(body, dict):
        raise invalid("body", "should be an object")
    for field, value in body.items():
        check_json(value, printable(field))
    try:
        return ChatBody.model_validate(body) if url == CHAT_URL else CompletionBody.model_validate(body)
    except ValidationError as error:
        raise first_problem(error) from None
