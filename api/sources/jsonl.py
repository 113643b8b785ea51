"""OpenAI Batch input, as people really save it."""

import hashlib
import io
import json
import sqlite3
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

from haloq.api.documents.file_parts import FileParts
from haloq.api.documents.stamps import FileStamp
from haloq.api.sources.json_values import JsonValues, is_spread
from haloq.api.sources.lines import MARK_ERRORS, UNDECODABLE, bounded_lines, without_slack
from haloq.api.wire.errors import HaloqError, RequestError
from haloq.api.wire.source import ENDPOINTS, BadLine, Request, SourceSize, UnreadableSourceError, full_url

MAX_LINE_CHARACTERS = 32 * 2**20
MAX_NESTING = 100
MAX_NAME_CHARACTERS = 512  # of `custom_id` and `model`

_PADDING = " \t\n\ufeff\x1a\x00"  # joined files have a BOM on any line, and DOS tools end with Ctrl-Z
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


class JsonlSource:
    """One request a line, or a JSON array of them. Iterate over it once at a time."""

    def __init__(self, file: IO[bytes], name: str, endpoints: tuple[str, ...] = ENDPOINTS) -> None:
        self._file = file
        self._name = name
        self._endpoints = endpoints
        self._stamp: FileStamp | None = None  # of a file that others can write to

    @classmethod
    def from_path(cls, path: str | Path) -> "JsonlSource":
        """`-` is standard input."""
        try:
            file = sys.stdin.buffer if str(path) == "-" else Path(path).open("rb")  # noqa: SIM115
        except OSError as error:
            raise UnreadableSourceError(path, error) from None
        if not file.seekable():
            return cls(_copy_of(iter(partial(file.read, 2**20), b""), str(path)), str(path))
        source = cls(file, str(path))
        source._stamp = FileStamp(Path(path), file.fileno())
        return source

    @classmethod
    def from_requests(cls, requests: Iterable[Mapping[str, Any]]) -> "JsonlSource":
        name = "the list of requests"
        return cls(_copy_of(_as_lines(requests), name), name)

    def __del__(self) -> None:
        with suppress(OSError):  # a copy on a full disk, which has been reported
            self._file.close()

    def __iter__(self) -> Iterator[Request | BadLine]:
        # A temporary database spills to disk, so memory does not grow with the number of lines.
        with closing(sqlite3.connect("")) as seen, closing(FileParts()) as files:
            seen.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for line, text in self._lines():
                custom_id = None
                try:
                    fields = _parse(text)
                    custom_id = _custom_id(fields)
                    _refuse_repeat(seen, custom_id, line)
                    url = _url(fields, self._endpoints)
                    body, remarks = files.read(checked_body(fields.get("body")))
                    label = {"custom_id": custom_id} | remarks if remarks else None
                    yield Request(custom_id, url, body, line, label)
                except RequestError as error:
                    yield BadLine(custom_id, error, line)

    def measure(self) -> SourceSize:
        return SourceSize(sum(1 for _ in self._lines()), self._file.seek(0, io.SEEK_END))

    def identity(self) -> str:
        self._file.seek(0)
        digest = hashlib.sha256()
        while block := self._file.read(2**20):
            digest.update(block)
        if self._stamp:
            self._stamp.require_unchanged()
        return digest.hexdigest()

    def _lines(self) -> Iterator[tuple[int, str | RequestError]]:
        """The text of each request, or why there is none, with its first line."""
        return self._stamp.guard(self._read_lines()) if self._stamp else self._read_lines()

    def _read_lines(self) -> Iterator[tuple[int, str | RequestError]]:
        self._file.seek(0)
        head = self._file.read(8)
        if head.startswith(_ARCHIVES):
            raise HaloqError(f"{self._name} is compressed or an archive, not JSONL: unpack it first")
        self._file.seek(0)
        reader = io.TextIOWrapper(self._file, json.detect_encoding(head), errors=MARK_ERRORS)  # type: ignore[type-var,unused-ignore]
        try:
            start = reader.read(4096)
            reader.seek(0)
            if is_spread(start):
                yield from JsonValues(reader, MAX_LINE_CHARACTERS)
                return
            for line, text in enumerate(bounded_lines(reader, MAX_LINE_CHARACTERS), start=1):
                if text is None:
                    yield (
                        line,
                        RequestError(
                            f"the line is longer than {MAX_LINE_CHARACTERS:,} characters", "line_too_long"
                        ),
                    )
                elif (text := text.strip(_PADDING)) and not (
                    text.isspace() or text.startswith(("//", "#", "```"))
                ):
                    yield line, text.removesuffix(",")  # as when the lines were cut from an array
        finally:
            if not self._file.closed:
                reader.detach()


def _copy_of(blocks: Iterable[bytes], name: str) -> IO[bytes]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(blocks)
            file.flush()
            stack.pop_all()
    except OSError as error:
        raise HaloqError(f"cannot keep a copy of {name} in TMPDIR: {error.strerror}") from None
    return file


def _as_lines(requests: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    for number, request in enumerate(requests, start=1):
        try:
            yield json.dumps(request, default=_as_dict).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise HaloqError(f"request {number} cannot be written as JSON: {error}") from None


def _as_dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _parse(text: str | RequestError) -> dict[str, Any]:
    if isinstance(text, RequestError):
        raise text
    if UNDECODABLE in text:
        raise RequestError("the line is not UTF-8 or UTF-16: save the file as UTF-8", "invalid_json_line")
    try:
        fields = _load(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise RequestError(
            f"not JSON ({problem}): each request must be on one line", "invalid_json_line"
        ) from None
    except ValueError:
        raise RequestError("not JSON: a number has too many digits", "invalid_json_line") from None
    except RecursionError:
        _refuse_nesting()
    if not isinstance(fields, dict):
        raise RequestError("a line must be one JSON object with custom_id, url and body", "invalid_json_line")
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(fields)
    return fields


def _load(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except json.JSONDecodeError:
        return json.loads(without_slack(text), parse_constant=_refuse_constant)


def _refuse_constant(name: str) -> NoReturn:
    raise RequestError(f"not JSON: {name} is not a JSON number", "invalid_json_line")


def _refuse_nesting() -> NoReturn:
    raise RequestError(f"the line nests deeper than {MAX_NESTING} levels", "invalid_json_line") from None


def _check_nesting(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
    if level:
        _refuse_nesting()


def _custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_NAME_CHARACTERS:
        raise RequestError(
            f"custom_id must be a string of 1 to {MAX_NAME_CHARACTERS} characters", param="custom_id"
        )
    return custom_id


def _refuse_repeat(seen: sqlite3.Connection, custom_id: str, line: int) -> None:
    key = custom_id.encode(errors="surrogatepass")
    try:
        is_new = seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line)).rowcount
    except sqlite3.Error as error:
        raise HaloqError(f"cannot keep the list of ids in TMPDIR: {error}") from None
    if not is_new:
        (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
        raise RequestError(f"custom_id repeats that of line {first}", "duplicate_custom_id", "custom_id")


def _url(fields: dict[str, Any], endpoints: tuple[str, ...]) -> str:
    method = fields.get("method", "POST")
    if not isinstance(method, str) or method.strip().upper() != "POST":
        raise RequestError("method must be POST", param="method")
    url = fields.get("url")
    if not isinstance(url, str) or full_url(url) not in endpoints:
        raise RequestError(
            f"url must be {' or '.join(endpoints)}, not {json.dumps(url)[:100]}", "invalid_url", "url"
        )
    return full_url(url)


def checked_body(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object", param="body")
    model = body.get("model") or ""
    if not isinstance(model, str) or len(model) > MAX_NAME_CHARACTERS or not model.isprintable():
        raise RequestError(
            f"model must be a name of at most {MAX_NAME_CHARACTERS} printable characters", param="model"
        )
    return body
