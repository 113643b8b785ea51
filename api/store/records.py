"""How requests and results are stored: compressed JSON, with long strings kept once by content."""

import codecs
import hashlib
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from haloq.api.wire.long_json import json_pieces, read_json
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.source import Request

PAYLOAD_CHARACTERS = 8192
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PER_TOKEN = ("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids")
_PLAIN_RESULT_BYTES = 2**20
_OBJECT_CHARACTERS = 40  # a parsed message or part takes as much memory as a prompt of so many

_Path = list[str | int]


def pack(value: Any) -> bytes:
    """An iterator within it is stored as a list, whose items are never all in memory."""
    compressor, packed = zlib.compressobj(1), io.BytesIO()
    packed.writelines(map(compressor.compress, json_pieces(value, (",", ":"))))
    packed.write(compressor.flush())
    return packed.getvalue()


def unpack(record: bytes) -> Any:
    return json.loads(zlib.decompress(record))


@dataclass(frozen=True)
class PackedRequest:
    """A request's record, and the payloads that it refers to by digest."""

    record: bytes
    payloads: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request) -> "PackedRequest":
        """A long string, such as a document or an image's data URL, becomes a payload."""
        payloads: dict[str, bytes] = {}
        references: list[tuple[_Path, str]] = []
        body = _without_payloads(request.body, [], payloads, references)
        fields = {
            "custom_id": request.custom_id,
            "line": request.line,
            "label": request.label,
            "seed": request.seed,
            "url": request.url,
            "body": body,
            # Beside the body and not in it, so that nothing a user writes can be taken for one.
            "references": references,
        }
        return cls(pack(fields), payloads)

    def splits_document(self) -> bool:
        """Only a record that spells the field is parsed."""
        blocks = chain([b""], _inflated(self.record))
        is_named = any(b'"split_document":' in before[-32:] + block for before, block in pairwise(blocks))
        return is_named and bool(unpack(self.record)["body"].get("split_document"))

    def long_text_characters(self, most: int) -> int:
        """About how much must fit one prompt, counted without holding it. It may stop once past `most`."""
        if self.splits_document():
            return 0
        # JSON spells a token or a character in several bytes, and parsing multiplies them again.
        weights = (
            len(block) // 2 + _OBJECT_CHARACTERS * block.count(b'{"') for block in _inflated(self.record)
        )
        if (spelled := sum(weights)) > most:
            return spelled
        references = unpack(self.record)["references"] if self.payloads else []
        texts = [digest for path, digest in references if "image_url" not in path]
        counts = {digest: _characters(self.payloads[digest]) for digest in set(texts)}
        return sum(counts[digest] for digest in texts)

    def unpack(self) -> tuple[Request, int]:
        """The request, and the seed that it was given at submission."""
        fields = unpack(self.record)
        for (*parents, last), digest in fields["references"]:
            holder = fields["body"]
            for step in parents:
                holder = holder[step]
            holder[last] = zlib.decompress(self.payloads[digest]).decode(errors="surrogatepass")
        request = Request(*(fields[name] for name in ("custom_id", "url", "body", "line", "label")))
        return request, fields["seed"]


def _inflated(record: bytes) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while block := inflater.decompress(record, 2**18):
        yield block
        record = inflater.unconsumed_tail


def _characters(payload: bytes) -> int:
    return sum(map(len, codecs.iterdecode(_inflated(payload), "utf-8", "replace")))


def _without_payloads(
    value: Any, path: _Path, payloads: dict[str, bytes], references: list[tuple[_Path, str]]
) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep each photo until a full collection."""
    if isinstance(value, dict):
        return {
            key: _without_payloads(item, [*path, key], payloads, references) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_payloads(item, [*path, at], payloads, references) for at, item in enumerate(value)]
    if isinstance(value, str) and len(value) >= PAYLOAD_CHARACTERS:
        digest, payload = _pack_payload(value)
        payloads[digest] = payload
        references.append((path, digest))
        return None
    return value


@lru_cache(maxsize=1)  # the questions on a document usually follow one another
def _pack_payload(text: str) -> tuple[str, bytes]:
    content = text.encode(errors="surrogatepass")
    return hashlib.sha256(content).hexdigest(), zlib.compress(content, 1)


def with_token_limit(record: bytes, max_tokens: int) -> bytes:
    """Raises the limit of a request, and never goes below the one it was submitted with."""
    fields = unpack(record)
    body = fields["body"]
    # Kept from the first retry on, so that a later one can take back a limit that was too high.
    stated = fields.setdefault("limits", {name: body[name] for name in _LIMIT_FIELDS if body.get(name)})
    for name in stated or ["max_output_tokens" if "input" in body else "max_tokens"]:
        body[name] = max(max_tokens, stated.get(name, 0))
    return pack(fields)


@dataclass(frozen=True)
class PackedResult(Result):
    """A result on its way to the store. Only `record` is whole: `body` lacks what grows with each token."""

    record: bytes = field(default=b"", repr=False)

    @classmethod
    def around(cls, result: Result, record: bytes | None = None) -> "PackedResult":
        record = record or pack_result(result)
        return cls(**vars(result) | {"body": _brief(result.body)}, record=record)


def _brief(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: None if key in _PER_TOKEN else _brief(item) for key, item in value.items()}
    return list(map(_brief, value)) if isinstance(value, list) else value


def pack_result(result: Result) -> bytes:
    if isinstance(result, PackedResult):
        return result.record
    return pack(vars(result) | {"failure": result.failure and asdict(result.failure)})


def unpack_result(record: bytes, in_full: bool = False) -> Result:
    """Unless it is wanted in full, a large one has a `LongList` for each list that grows with the tokens."""
    inflater = zlib.decompressobj()
    text = inflater.decompress(record, 0 if in_full else _PLAIN_RESULT_BYTES)
    fields = json.loads(text) if inflater.eof else read_json(_inflated(record), _PER_TOKEN)
    return Result(**fields | {"failure": fields["failure"] and Failure(**fields["failure"])})


def without_body(record: bytes) -> Request:
    fields = _before_body(record)
    return Request(fields["custom_id"], fields["url"], {}, fields["line"], fields["label"])


def unfinished_result(record: bytes, failure: Failure) -> Result:
    return Result.of(without_body(record), failure=failure)


def _before_body(record: bytes) -> Any:
    """The body may be too large to parse. A label can have a key of its name, but is then left open."""
    start = next(_inflated(record))
    with suppress(ValueError):
        return json.loads(start[: start.index(b',"body":')] + b"}")
    return unpack(record)
