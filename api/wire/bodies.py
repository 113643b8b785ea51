"""Request bodies. A field is honoured or refused by name; only what cannot change the answer is ignored."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from haloq.api.wire.dialects import in_own_words
from haloq.api.wire.endpoints import CHAT_URL as CHAT_URL
from haloq.api.wire.endpoints import COMPLETIONS_URL as COMPLETIONS_URL
from haloq.api.wire.endpoints import endpoint_at
from haloq.api.wire.evidence import Evidence
from haloq.api.wire.fields import Fields, check_json, first_problem, invalid, printable, unsupported
from haloq.api.wire.messages import Function, Message, Tool, ToolChoice


def _whole_number(value: Any) -> Any:
    """Data frames write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI
MOST_ANSWER_LOGPROBS = 2**19
_MOST_PROMPT_IDS = 2**20
_Whole = BeforeValidator(_whole_number)
_TokenLimit = Annotated[int, Field(ge=1), _Whole]
_Alternatives = Annotated[int, Field(ge=0, le=20), _Whole]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenIds = list[Annotated[int, Field(ge=0)]]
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


class Pattern(Fields):
    """The whole answer is one of some texts, or matches a regular expression or a grammar."""

    regex: Annotated[str, Field(min_length=1, max_length=10_000)] | None = None
    choice: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(min_length=1, max_length=1024)
    ] = Field(default=[])
    grammar: Annotated[str, Field(min_length=1, max_length=50_000)] | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("takes one of json, json_object, regex, choice and grammar")
        return self


class Body(Fields):
    """What chats and completions both take."""

    ignored = frozenset(
        {
            "guided_decoding_backend",
            "length_penalty",  # of beam search
            "metadata",
            "prediction",
            "priority",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "request_id",
            "safety_identifier",
            "service_tier",
            "spaces_between_special_tokens",
            "store",
            "stream_options",
            "user",
            "user_security_context",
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
    stop_repeats: bool = False
    # These are vLLM's.
    structured_outputs: Pattern | None = None
    min_tokens: Annotated[int, Field(ge=0), _Whole] = 0
    stop_token_ids: Annotated[_TokenIds, Field(max_length=1024)] = Field(default=[])
    allowed_token_ids: Annotated[_TokenIds, Field(min_length=1, max_length=2**18)] | None = None
    bad_words: Annotated[
        list[Annotated[str, Field(pattern=r"\S", max_length=256)]], Field(max_length=256)
    ] = Field(default=[])
    prompt_logprobs: _Alternatives | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: _TokenLimit | None = None
    truncation_side: Literal["left", "right"] = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    guided_whitespace_pattern: Annotated[str, Field(max_length=256)] | None = None
    echo: bool = False
    best_of: _TokenLimit | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.stream:
            raise unsupported("stream", "a batch cannot stream; remove the field")
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "is not supported; ask for n answers with logprobs and choose")
        if self.max_tokens and self.max_tokens != self.token_limit:
            raise invalid("max_tokens", "differs from max_completion_tokens; give only one")
        if self.min_tokens > (self.token_limit or self.min_tokens):
            raise invalid("min_tokens", "is above the token limit")
        if self.structured_outputs and self.answer_schema is not None:
            raise invalid("structured_outputs", "cannot go with a JSON response_format; give only one")
        if self.structured_outputs or self.answer_schema is not None:
            self._refuse_overruling("a JSON response_format or a pattern, which decides what is written")
        return self

    def _refuse_overruling(self, grammar: str) -> None:
        for name in ("ignore_eos", "min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words"):
            if getattr(self, name):
                raise invalid(name, f"cannot go with {grammar}")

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
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})  # those that no other field stands for
    verbosity: Literal["low", "medium", "high"] = "medium"
    schema_position: Literal["first", "last"] = "first"
    split_document: bool = False
    evidence: Evidence | None = None

    @field_validator("evidence", mode="before")
    @classmethod
    def _as_fields(cls, evidence: Any) -> Any:
        return {} if evidence is True else None if evidence is False else evidence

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
        if self.evidence and (self.n > 1 or self.active_tools):
            raise invalid("evidence", "is for one answer, so it cannot go with n or tools")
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
        for name, count in Counter(tool.shown.name for tool in self.tools).items():
            if count > 1:
                raise invalid("tools", f"the name {name} is used {count} times")
        named = (self.tool_choice and self.tool_choice.names) or ()
        if len(self.active_tools) < max(len(named), self.must_call):
            raise invalid("tool_choice", "asks for a tool that is not in tools")
        if self.active_tools:
            self._refuse_overruling("tools, since a call ends the answer")
            if self.structured_outputs:
                raise invalid("structured_outputs", "cannot go with tools")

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
        return self.tool_choice is not None and self.tool_choice.requires_call

    @property
    def active_tools(self) -> list[Function]:
        """The tools that the model is shown and may call."""
        names = self.tool_choice.names if self.tool_choice else None
        return [tool.shown for tool in self.tools if names is None or tool.shown.name in names]


class CompletionBody(Body):
    prompt: str | list[int]
    logprobs: _Alternatives | None = None
    parse_special: bool = False  # as in llama.cpp
    add_special_tokens: bool = True
    max_tokens: Annotated[int, Field(ge=0), _Whole] | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, list) and len(prompt) > _MOST_PROMPT_IDS:
            raise ValueError(f"has {len(prompt)} token ids, and the limit is {_MOST_PROMPT_IDS}")
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt)):
            return prompt
        raise ValueError("should be one string or one list of token ids; give each prompt its own line")

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if (
            self.echo
            and None not in (self.logprobs, self.prompt_logprobs)
            and self.logprobs != self.prompt_logprobs
        ):
            raise invalid("prompt_logprobs", "differs from logprobs, which the echo has too; give only one")
        if self.max_tokens == 0 and (not self.echo or self.max_completion_tokens or self.min_tokens):
            raise invalid("max_tokens", "should be at least 1, unless the request is only for an echo")
        return self


def parse_body(url: str, body: Any) -> ChatBody | CompletionBody:
    """Check all that can be checked without a model. Raises `RequestError`."""
    endpoint = endpoint_at(url)
    if not isinstance(body, dict):
        raise invalid("body", "should be an object")
    for field, value in body.items():
        check_json(value, printable(field))
    with endpoint.naming_fields():
        fields = in_own_words(endpoint.reword_request(body), endpoint.is_chat)
        try:
            return (ChatBody if endpoint.is_chat else CompletionBody).model_validate(fields)
        except ValidationError as error:
            raise first_problem(error) from None
