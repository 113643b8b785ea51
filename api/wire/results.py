"""What became of one input line."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloq.api.wire.errors import RequestError
from haloq.api.wire.flags import EMPTY, REPETITION, WARNING, Flag
from haloq.api.wire.long_json import json_pieces
from haloq.api.wire.responses_output import as_completion
from haloq.api.wire.source import BadLine, Request


@dataclass(frozen=True)
class Failure:
    code: str
    message: str
    param: str | None = None
    status_code: int | None = None  # None if the line never was a request, or never ran

    @classmethod
    def refusal(cls, error: RequestError) -> "Failure":
        return cls(error.code, error.message, error.param, 400)


@dataclass(frozen=True)
class Result:
    """Has either a `body`, which is OpenAI's response, or a `failure`."""

    custom_id: str | None
    line: int | None
    body: dict[str, Any] | None = None
    failure: Failure | None = None
    label: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, request: Request | BadLine, body: dict[str, Any] | None = None, failure: Failure | None = None
    ) -> "Result":
        return cls(request.custom_id, request.line, body, failure, request.label)

    @classmethod
    def of_bad_line(cls, bad: BadLine) -> "Result":
        return cls.of(bad, failure=Failure(bad.error.code, bad.error.message, bad.error.param))

    @property
    def _choices(self) -> list[dict[str, Any]]:
        return as_completion(self.body)["choices"] if self.body else []

    @property
    def text(self) -> str | None:
        """The first answer."""
        if self.body is None:
            return None
        choice = self._choices[0]
        text: str | None = choice["message"]["content"] if "message" in choice else choice["text"]
        return text

    @property
    def cut_off(self) -> bool:
        """Whether an answer ended at the token limit, be it only that to a part of a long document."""
        if self.body is None:
            return False
        in_a_part = bool(self.body.get("split", {}).get("cut_off"))
        ended = sum(choice["finish_reason"] == "length" for choice in self._choices)
        return in_a_part or ended > sum(flag["code"] == REPETITION for flag in self.body.get("flags", ()))

    @property
    def flags(self) -> list[Flag]:
        """Why an answer should be looked at, other than that it was cut off."""
        if self.body is None:
            return []
        flags = [Flag(flag["code"], flag.get("field")) for flag in self.body.get("flags", ())]
        calls = self._choices[0].get("message", {}).get("tool_calls")
        if not (calls or self.cut_off) and (self.text or "").strip() in ("", '""'):
            flags.append(Flag(EMPTY))
        return list(dict.fromkeys(flags)) + [Flag(WARNING)] * bool(self.body.get("warnings"))

    @property
    def error_message(self) -> str | None:
        if self.failure is None:
            return None
        place = (self.label or {}).get("file") if self.line is None else f"line {self.line}"
        return f"{place}: {self.failure.message}" if place else self.failure.message

    def tally(self) -> dict[str, int]:
        """What this result adds to its batch's counts."""
        if self.body is None:
            return {"failed": 1, f"error:{self.failure and self.failure.code}": 1}
        usage, flags = as_completion(self.body)["usage"], {f"flag:{flag.code}": 1 for flag in self.flags}
        return {
            "succeeded": 1,
            "cut_off": int(self.cut_off),
            "flagged": int(bool(flags)),
            **flags,
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": usage["completion_tokens"],
            "cached_tokens": usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
            "reasoning_tokens": usage.get("completion_tokens_details", {}).get("reasoning_tokens", 0),
        }

    def output_line(self) -> bytes:
        """A line of OpenAI Batch output. It is ASCII, so no reader splits it at U+2028."""
        return b"".join(self.output_pieces())

    def output_pieces(self) -> Iterator[bytes]:
        """The same line, for one who need not hold it whole."""
        yield from json_pieces(self.output_fields())
        yield b"\n"

    def output_fields(self) -> dict[str, Any]:
        name = json.dumps([self.custom_id, self.line, self.body and self.body["id"]])
        suffix = hashlib.sha256(name.encode()).hexdigest()[:24]
        status_code, body, error = 200, self.body, None
        if failure := self.failure:
            error = {"code": failure.code, "message": self.error_message, "param": failure.param}
            if failure.status_code is not None:
                kind = "invalid_request_error" if failure.status_code < 500 else "server_error"
                status_code, body, error = failure.status_code, {"error": error | {"type": kind}}, None
        response = body and {"status_code": status_code, "request_id": f"req_{suffix}", "body": body}
        fields = {"id": f"batch_req_{suffix}", "custom_id": self.custom_id, "response": response}
        source = {"source": self.label} if self.label else {}
        return fields | {"error": error} | source
