"""What the queue knows of a request without a tokenizer: its queue, its rough size and its relatives."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from haloq.api.wire.source import Request

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
LEAST_SHARED_CHARACTERS = 256
REMEMBERED_PREFIXES = 2**15
_PROMPT_FIELDS = ("messages", "prompt", "instructions", "input")
_WITH_IMAGES = "\timages"  # a model's name is printable, and so has no tab


def queue_name(model: str, with_images: bool) -> str:
    """The model is empty if any will do."""
    return model + _WITH_IMAGES * with_images


def meaning_of_queue(name: str) -> tuple[str, bool]:
    return name.removesuffix(_WITH_IMAGES), name.endswith(_WITH_IMAGES)


class Router:
    """Gives the requests of one batch their place in line. Those with a common prefix get the same place."""

    def __init__(self, any_worker: bool = False) -> None:
        self._any_worker = any_worker
        self._places: dict[bytes, int] = {}

    def route(self, request: Request, position: int) -> dict[str, Any]:
        pieces = list(_pieces([request.body.get(name) for name in _PROMPT_FIELDS]))
        text, with_images = "".join(pieces), any(isinstance(piece, _ImagePiece) for piece in pieces)
        queue = "" if self._any_worker else queue_name(request.body.get("model") or "", with_images)
        route = {"queue": queue, "order": position, "tokens": len(text) // CHARACTERS_PER_TOKEN + 1}
        # A power of two, so that questions of different lengths cut their document at the same point.
        # It is at least 3/8 of the prompt, so a short system prompt alone makes no relatives.
        shared = 1 << (len(text) * 3 // 4).bit_length() >> 1
        if shared >= LEAST_SHARED_CHARACTERS:
            route["order"] = self._place(text[:shared], position)
            route["shared"] = shared // CHARACTERS_PER_TOKEN
        return route

    def _place(self, prefix: str, position: int) -> int:
        digest = hashlib.sha256(prefix.encode(errors="surrogatepass")).digest()[:12]
        if digest not in self._places and len(self._places) == REMEMBERED_PREFIXES:
            self._places = dict(list(self._places.items())[REMEMBERED_PREFIXES // 2 :])
        return self._places.setdefault(digest, position)


class _ImagePiece(str):
    """Stands for an image."""


def _pieces(value: Any) -> Iterator[str]:
    """Stand-in text for a prompt, in its order and of about its weight. The body may yet be invalid."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):
        yield f"{value % 10**CHARACTERS_PER_TOKEN:0{CHARACTERS_PER_TOKEN}}"
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, dict) and value.get("image_url"):
        digest = hashlib.sha256(json.dumps(value["image_url"]).encode()).hexdigest()
        yield _ImagePiece(digest.ljust(TOKENS_PER_IMAGE * CHARACTERS_PER_TOKEN))
    elif isinstance(value, dict):
        yield from _pieces(value.get("content") or value.get("text") or value.get("output"))
