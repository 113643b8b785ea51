"""What is asked about each file or row, and the request that asks it."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from haloq.api.documents.content import Image
from haloq.api.documents.encodings import find_encoding, tidy
from haloq.api.sources.lines import without_slack
from haloq.api.wire.errors import HaloqError, RequestError

MAX_FILE_BYTES = 16 * 2**20
_NAME = re.compile(r"[^#]{1,100}")

Json = dict[str, Any]


@dataclass(frozen=True)
class Question:
    name: str
    prompt: str
    schema: Json | None = None


@dataclass(frozen=True)
class Asking:
    """What all the questions of a source have in common."""

    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    reasoning_effort: str | None = None
    detail: str | None = None
    model: str | None = None
    evidence: bool = False
    stop_repeats: bool = False

    def stated(self) -> Json:
        """Switches that are off are left out, so that a new one makes no schedule run its files again."""
        return {name: value for name, value in asdict(self).items() if value is not False}

    def document_parts(self, parts: Sequence[str | Image]) -> list[Json]:
        return [self._image_part(part) if isinstance(part, Image) else text_part(part) for part in parts]

    def body(
        self, document: list[Json], prompt: str, schema: Json | None, spans: list[Json] | None = None
    ) -> Json:
        """The document comes first, so that all questions share its prefill. `spans` may be quoted."""
        effort = self.reasoning_effort or "none"
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": [*document, text_part(prompt)]})
        body: Json = {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_tokens,
            # Greedy reasoning tends to go round in circles.
            "temperature": float(effort != "none") if self.temperature is None else self.temperature,
            "reasoning_effort": effort,
            "split_document": bool(document) or None,
            "evidence": (True if spans is None else {"spans": spans}) if self.evidence else None,
            "stop_repeats": self.stop_repeats or None,
        }
        if schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
            body["schema_position"] = "last"
        return {name: value for name, value in body.items() if value is not None}

    def check(self, questions: Sequence[Question]) -> None:
        """Finds once what would otherwise fail for every file."""
        from haloq.api.wire.bodies import CHAT_URL, parse_body

        for name, count in Counter(question.name for question in questions).items():
            if count > 1:
                raise HaloqError(f"{count} questions are named {name!r}: give each its own name")
        for question in questions:
            if not _NAME.fullmatch(question.name) or not question.name.isprintable():
                raise HaloqError(f"the name {question.name[:120]!r} must be 1 to 100 characters, without #")
            if not question.prompt.strip():
                raise HaloqError(f"the question {question.name!r} is empty")
            try:
                parse_body(CHAT_URL, self.body([], question.prompt, question.schema))
            except RequestError as error:
                raise HaloqError(f"the question {question.name!r} cannot be asked: {error}") from None

    def _image_part(self, image: Image) -> Json:
        return {"type": "image_url", "image_url": {"url": image.url, "detail": self.detail or "auto"}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def questions_of_prompts(prompts: Sequence[str], schema: str | None) -> list[Question]:
    """`schema` is a file, or JSON itself."""
    rules = None if schema is None else _schema(schema, Path(), "--schema")
    if len(prompts) == 1:
        return [Question("answer", tidy(prompts[0]), rules)]
    return [Question(f"answer{number}", tidy(text), rules) for number, text in enumerate(prompts, start=1)]


def read_questions(path: Path) -> list[Question]:
    """JSON, JSONL or TOML: a list of questions, or a table of them by name."""
    given = _load(path)
    if isinstance(given, dict) and list(given) == ["questions"]:
        given = given["questions"]
    if isinstance(given, dict) and isinstance(given.get("name"), str):
        given = [given]
    if isinstance(given, dict):
        given = [
            {"name": name} | (entry if isinstance(entry, dict) else {"prompt": entry})
            for name, entry in given.items()
        ]
    if not isinstance(given, list) or not given:
        raise HaloqError(f"{path} must hold a list of questions, each with a name and a prompt")
    return [_question(entry, path, number) for number, entry in enumerate(given, start=1)]


def _question(entry: Any, path: Path, number: int) -> Question:
    place = f"{path}, question {number}"
    fields = dict(entry) if isinstance(entry, dict) else {}
    name, schema = fields.pop("name", None), fields.pop("schema", None)
    prompt = fields.pop("prompt", None) or fields.pop("question", None)
    if not isinstance(name, str) or not isinstance(prompt, str):
        raise HaloqError(f"{place}: it needs a name and a prompt, both as text")
    if fields:
        raise HaloqError(f"{place}: `{next(iter(fields))}` is unknown. Give name, prompt and schema")
    return Question(tidy(name), tidy(prompt), None if schema is None else _schema(schema, path.parent, place))


def _schema(given: Any, folder: Path, place: str) -> Json:
    if isinstance(given, str):
        given = _parse(given, place) if given.lstrip().startswith("{") else _load(folder / given)
    if not isinstance(given, dict):
        raise HaloqError(f"{place}: a schema must be a JSON object")
    for wrapper in ("json_schema", "schema"):  # as copied from an OpenAI request
        if isinstance(given.get(wrapper), dict):
            given = given[wrapper]
    return dict(given)


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise HaloqError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES)
        text = tidy(data.decode(find_encoding(data).name))
    except OSError as error:
        raise HaloqError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise HaloqError(f"{path} is not text: save it as UTF-8") from None
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(without_slack(text).split("\n"), start=1)
        return [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    return _parse(text, str(path), is_toml=path.suffix.lower() == ".toml")


def _parse(text: str, place: str, is_toml: bool = False) -> Any:
    try:
        if is_toml:
            return json.loads(json.dumps(tomllib.loads(text), default=str))  # JSON has no dates
        return json.loads(without_slack(text), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise HaloqError(f"{place} is not {'TOML' if is_toml else 'JSON'}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:80]!r} occurs {count} times")
    return dict(pairs)
