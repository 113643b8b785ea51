"""What the queue knows of a request without a tokenizer: its model, its rough size and its relatives."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from haloq.api.sources.source import Request

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
LEAST_SHARED_CHARACTERS = 256
REMEMBERED_PREFIXES = 2**15


class Router:
    """Gives the requests of one batch their place in line. Those with a common prefix get the same place."""

    def __init__(self, any_worker: bool = False) -> None:
        self._any_worker = any_worker
        self._places: dict[bytes, int] = {}

    def route(self, request: Request, position: int) -> dict[str, Any]:
        model = "" if self._any_worker else request.body.get("model") or ""
        text = "".join(_pieces(request.body.get("messages") or request.body.get("prompt")))
        route = {"model": model, "order": position, "tokens": len(text) // CHARACTERS_PER_TOKEN + 1}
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


def _pieces(value: Any) -> Iterator[str]:
    """Stand-in text for a prompt, in its order and of about its weight. The body may yet be invalid."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):
        yield f"{value % 10**CHARACTERS_PER_TOKEN:0{CHARACTERS_PER_TOKEN}}"
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, dict) and "image_url" in value:
        digest = hashlib.sha256(json.dumps(value["image_url"]).encode()).hexdigest()
        yield digest.ljust(TOKENS_PER_IMAGE * CHARACTERS_PER_TOKEN)
    elif isinstance(value, dict):
        yield from _pieces(value.get("content") or value.get("text"))
