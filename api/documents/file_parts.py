"""A request's `file` parts, as OpenAI's clients write them. They are read where the request is submitted."""

import base64
from typing import Any

from haloq.api.documents.content import Document, Image, unreadable
from haloq.api.documents.reader import DocumentReader
from haloq.api.wire.errors import RequestError

Json = dict[str, Any]


class FileParts:
    def __init__(self) -> None:
        self._reader = DocumentReader()
        self._latest: tuple[tuple[str, str], Document] | None = (
            None  # questions about a file follow one another
        )

    def read(self, body: Json) -> tuple[Json, Json]:
        """The body with text and images in place of its files, and what its result should say of them."""
        if not has_files(body):
            return body, {}
        key, messages = _key(body), []
        remarks: dict[str, list[str]] = {"notes": [], "images": []}
        for message in body[key]:
            if _has_file(message):
                content = [new for part in message["content"] for new in self._parts(part, remarks)]
                message = message | {"content": content}
            messages.append(message)
        return body | {key: messages}, {name: value for name, value in remarks.items() if value}

    def close(self) -> None:
        self._reader.close()

    def _parts(self, part: Any, remarks: dict[str, list[str]]) -> list[Any]:
        if not _is_file(part):
            return [part]
        is_chat = part["type"] == "file"
        fields = part.get("file") if is_chat else part
        if not isinstance(fields, dict) or not isinstance(fields.get("file_data"), str):
            raise RequestError(
                "a file must be inline: give its base64 as file_data, in place of a file_id or a URL",
                "unsupported_parameter",
                "messages",
            )
        name = str(fields.get("filename") or "the file")[:200]
        try:
            document = self._document(fields["file_data"], name)
        except RequestError as error:
            raise RequestError(f"{name}: {error.message}", error.code, "messages") from None
        remarks["notes"] += [f"{name}: {note}" for note in document.notes]
        remarks["images"] += [f"{name}, {place}".rstrip(", ") for place in document.dispensable_images]
        return [_part(each, is_chat) for each in document.parts]

    def _document(self, encoded: str, name: str) -> Document:
        if not self._latest or self._latest[0] != (encoded, name):
            try:
                data = base64.b64decode("".join(encoded.rpartition(",")[2].split()), validate=True)
            except ValueError:
                raise unreadable("file_data is not valid base64") from None
            self._latest = (encoded, name), self._reader.read(data, name)
        return self._latest[1]


def has_files(body: Json) -> bool:
    return isinstance(messages := body.get(_key(body)), list) and any(map(_has_file, messages))


def _key(body: Json) -> str:
    return "input" if "input" in body else "messages"


def _is_file(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("file", "input_file")


def _has_file(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) else None
    return isinstance(content, list) and any(map(_is_file, content))


def _part(piece: str | Image, is_chat: bool) -> Json:
    if isinstance(piece, str):
        return {"type": "text" if is_chat else "input_text", "text": piece}
    if is_chat:
        return {"type": "image_url", "image_url": {"url": piece.url}}
    return {"type": "input_image", "image_url": piece.url}
