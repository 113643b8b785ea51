"""A document's images on a model without vision. Its label names them, if it has text that can go alone."""

from dataclasses import replace
from typing import Any

from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import Request

_MOST_NAMED = 20


def without_images(request: Request) -> tuple[Request, list[str]]:
    """With the warning that its response must carry. Raises `RequestError` if nothing would be left."""
    label = request.label or {}
    if names := label.get("images"):
        key = "input" if "input" in request.body else "messages"
        messages = request.body[key]
        # An image that the request itself holds is never dropped.
        if sum(map(_is_image, (part for message in messages for part in _parts(message)))) == len(names):
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            named = "; ".join(names[:_MOST_NAMED]) + more
            warning = f"this model has no vision, so it did not see the image of {named}"
            return replace(request, body=request.body | {key: list(map(_text_only, messages))}), [warning]
    elif pages := label.get("scanned_pages"):
        others = f", like {len(pages) - 1} more" if len(pages) > 1 else ""
        raise RequestError(
            f"page {pages[0]} is a scan or goes as an image{others}, and this model has no vision. "
            "Use a model with --vision, or run OCR on the file",
            "unsupported_parameter",
        )
    return request, []


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_image")


def _text_only(message: Any) -> Any:
    parts = _parts(message)
    return message | {"content": [part for part in parts if not _is_image(part)]} if parts else message
