"""The answer of /v1/responses, made from a chat completion, and read back as one."""

from typing import Any

Json = dict[str, Any]

# A response repeats these fields of its request.
_SETTINGS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


def settings_of(request: Json) -> Json:
    return {name: usual if request.get(name) is None else request[name] for name, usual in _SETTINGS.items()}


def begun_response(settings: Json, head: Json) -> Json:
    """`head` has a chat completion's id, time, model and fingerprint."""
    return {
        "id": "resp_" + head["id"][-24:],
        "object": "response",
        "created_at": head["created"],
        "model": head["model"],
        "system_fingerprint": head["system_fingerprint"],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "store": False,
        **settings,
    }


def as_response(settings: Json, completion: Json) -> Json:
    response, usage = begun_response(settings, completion), completion["usage"]
    (choice,) = completion["choices"]
    message, token = choice["message"], response["id"].removeprefix("resp_")
    output = []
    if message.get("reasoning_content"):
        output.append(reasoning_item(token, message["reasoning_content"]))
    if message["content"] is not None:
        output.append(message_item(token, message["content"], (choice["logprobs"] or {}).get("content", [])))
    output += [call_item(token, number, call) for number, call in enumerate(message.get("tool_calls", []))]
    if is_cut_off := choice["finish_reason"] == "length":
        output[-1]["status"] = "incomplete"
    chat_only = {"id", "object", "created", "choices", "usage"}
    return {
        **response,
        **{name: value for name, value in completion.items() if name not in chat_only},
        "status": "incomplete" if is_cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": output,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        },
    }


def reasoning_item(token: str, text: str) -> Json:
    content = [{"type": "reasoning_text", "text": text}]
    return {
        "type": "reasoning",
        "id": f"rs_{token}",
        "status": "completed",
        "summary": [],
        "content": content,
    }


def message_item(token: str, text: str, logprobs: list[Json]) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}]
    names = {"type": "message", "id": f"msg_{token}", "role": "assistant"}
    return names | {"status": "completed", "content": content}


def call_item(token: str, number: int, call: Json) -> Json:
    names = {"type": "function_call", "id": f"fc_{token}{number}", "call_id": call["id"]}
    return {**names, "name": "", "arguments": "", **call["function"], "status": "completed"}


def as_completion(body: Json) -> Json:
    """Any endpoint's answer with `choices` and a chat's `usage`, for those who read results."""
    if body.get("object") != "response":
        return body
    parts = {item["type"]: item["content"][0] for item in body["output"] if "content" in item}
    texts = {kind: part["text"] for kind, part in parts.items()}
    logprobs = {"content": parts["message"].get("logprobs", [])} if "message" in parts else None
    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {key: item[key] for key in ("name", "arguments")},
        }
        for item in body["output"]
        if item["type"] == "function_call"
    ]
    message = {
        "content": texts.get("message"),
        "reasoning_content": texts.get("reasoning"),
        "tool_calls": calls,
    }
    reason = "length" if body["status"] == "incomplete" else "tool_calls" if calls else "stop"
    usage = body["usage"]
    return body | {
        "choices": [{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": usage["input_tokens"],
            "completion_tokens": usage["output_tokens"],
            "prompt_tokens_details": usage["input_tokens_details"],
            "completion_tokens_details": usage["output_tokens_details"],
        },
    }
