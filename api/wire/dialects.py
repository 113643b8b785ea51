"""Other servers' spellings of what haloq can do, rewritten as its own fields."""

import json
from typing import Any

from haloq.api.wire.fields import check_json, invalid, printable, unsupported

Json = dict[str, Any]

# Accepted with the value that changes nothing.
_NEUTRAL: Json = {
    "kv_transfer_params": {},
    "logits_processors": [],
    "mm_processor_kwargs": {},
    "use_beam_search": False,
    "vllm_xargs": {},
}
_CHAT_NEUTRAL: Json = {"add_special_tokens": False, "documents": []}


def in_own_words(body: Json, is_chat: bool) -> Json:
    neutral = _NEUTRAL | (_CHAT_NEUTRAL if is_chat else {"suffix": ""})
    body = {name: value for name, value in body.items() if value not in (None, neutral.get(name))}
    _rewrite_guides(body)
    if is_chat:
        _rewrite_template_options(body)
        _rewrite_continuation(body)
        if "thinking_token_budget" in body:
            _set(body, "reasoning_budget", body.pop("thinking_token_budget"), "thinking_token_budget")
    return body


def _set(body: Json, name: str, value: Any, source: str) -> None:
    if body.setdefault(name, value) != value:
        raise invalid(source, f"contradicts {name}; give only one")


def _members(body: Json, name: str) -> Json:
    if not isinstance(members := body.pop(name, {}), dict):
        raise invalid(name, "should be an object")
    return {key: value for key, value in members.items() if value is not None}


def _rewrite_guides(body: Json) -> None:
    guides = _members(body, "structured_outputs")
    for kind in ("json", "regex", "choice", "grammar"):
        if f"guided_{kind}" in body:
            _set(guides, kind, body.pop(f"guided_{kind}"), f"guided_{kind}")
    guides.pop("disable_fallback", None)  # there is nothing to fall back on
    if guides.get("disable_additional_properties") is False:
        del guides["disable_additional_properties"]
    if guides.pop("disable_any_whitespace", False):
        _set(guides, "whitespace_pattern", "", "structured_outputs.disable_any_whitespace")
    if (pattern := guides.pop("whitespace_pattern", None)) is not None:
        _set(body, "guided_whitespace_pattern", pattern, "structured_outputs.whitespace_pattern")
    if guides.pop("json_object", False):
        _set(body, "response_format", {"type": "json_object"}, "structured_outputs.json_object")
    if (schema := guides.pop("json", None)) is not None:
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError):
                raise invalid("structured_outputs.json", "is not JSON") from None
            check_json(schema, "structured_outputs.json")
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        _set(body, "response_format", wanted, "structured_outputs.json")
    if guides:
        body["structured_outputs"] = guides


def _rewrite_template_options(body: Json) -> None:
    given = _members(body, "chat_template_kwargs")
    if "documents" in body:
        _set(given, "documents", body.pop("documents"), "documents")
    for key, value in given.items():
        field = f"chat_template_kwargs.{printable(key)}"
        if key == "reasoning_effort":
            _set(body, key, value, field)
        elif key not in ("enable_thinking", "thinking"):
            body.setdefault("chat_template_kwargs", {})[key] = value
        elif isinstance(value, bool):
            _set(body, "thinking", {"type": "enabled" if value else "disabled"}, field)
        else:
            raise invalid(field, "should be true or false")


def _rewrite_continuation(body: Json) -> None:
    continues = body.pop("continue_final_message", False)
    if not isinstance(continues, bool):
        raise invalid("continue_final_message", "should be true or false")
    if body.pop("add_generation_prompt", not continues) is not (not continues):
        raise unsupported("add_generation_prompt", "must be false with continue_final_message, and else true")
    messages = body.get("messages")
    if continues and isinstance(messages, list) and messages and isinstance(messages[-1], dict):
        if messages[-1].get("role") != "assistant":
            raise unsupported("continue_final_message", "continues only an assistant message")
        body["messages"] = [*messages[:-1], messages[-1] | {"prefix": True}]
