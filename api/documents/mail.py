"""A mail: its headers, the body that a mail program would show, and then each attachment."""

import email
import email.policy
import mimetypes
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from email.headerregistry import HeaderRegistry, UnstructuredHeader
from email.message import MIMEPart

from chardet.registry import lookup_encoding

from haloq.api.documents.content import Label, Note, Piece, Place, Reading, worded
from haloq.api.documents.encodings import find_encoding
from haloq.api.documents.notation import PICTURES, spell
from haloq.api.documents.web.page import read_html

HEADERS = ("From", "To", "Cc", "Bcc", "Date", "Subject")
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
_SEALED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_MEANT = {"ascii": None, "utf-8": None, "iso8859-1": "cp1252", "shift_jis_2004": "cp932"}
# Shown as they are written: the parser of addresses drops what it does not understand.
_headers = HeaderRegistry()
for _name in HEADERS:
    _headers.map_to_type(_name, UnstructuredHeader)  # type: ignore[arg-type]
_POLICY = email.policy.default.clone(header_factory=_headers)


@dataclass(frozen=True)
class Attachment:
    name: str
    pieces: Iterator[Piece]  # not read until it is iterated


def read_eml(data: bytes, reading: Reading) -> Iterator[Piece]:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=_POLICY)
    yield "\n".join(f"{name}: {_legible(value)}" for name in HEADERS for value in message.get_all(name, []))
    attachments: list[Attachment] = []
    yield from _body(message, attachments, reading)
    yield from read_attachments(attachments)


def read_attachments(attachments: Iterable[Attachment]) -> Iterator[Piece]:
    """One that cannot be read is named, and the rest of the mail stands."""
    for attachment in attachments:
        name = " ".join(attachment.name.split())[:200]
        yield from (Place(attachment=name), Label(f"Attachment: {name}"))
        try:
            is_empty = True
            for piece in attachment.pieces:
                is_empty = False
                if isinstance(piece, Place):
                    piece = replace(piece, attachment=" > ".join(filter(None, [name, piece.attachment])))
                yield piece
            if is_empty:
                yield Note("the file is empty")
        except Exception as error:
            yield Note(f"left out: {worded(error).message}")


def _body(part: MIMEPart, attachments: list[Attachment], reading: Reading) -> Iterator[Piece]:
    kind = part.get_content_type()
    if kind in _SEALED:
        yield Note("the body is encrypted or sealed, and is left out")
    elif kind.startswith("multipart/") and part.is_multipart():
        children = list(part.iter_parts())
        if kind == "multipart/alternative":
            children = _shown(children)
        for child in children:
            if (
                kind == "multipart/related"
                and child.get_content_maintype() == "image"
                and child["Content-ID"]
            ):
                yield PICTURES
            else:
                yield from _body(child, attachments, reading)
    elif kind in ("text/plain", "text/html") and not part.is_attachment() and not part.get_filename():
        yield from _text(part, reading)
    elif kind not in _SIGNATURES:
        suffix = mimetypes.guess_extension(kind) or ""
        name = _legible(part.get_filename() or f"attachment {len(attachments) + 1}{suffix}")
        attachments.append(Attachment(name, _attached(part, name, reading)))
    if any(re.search("Boundary|Base64", type(defect).__name__) for defect in part.defects):
        yield Note("the mail is damaged or cut short, so some of it may be missing")


def _shown(alternatives: list[MIMEPart]) -> list[MIMEPart]:
    """The last body is the richest. An invitation stands among them, and says more than they do."""
    bodies = [
        part
        for part in alternatives
        if part.is_multipart() or part.get_content_subtype() in ("plain", "html")
    ]
    # Some mailers send a page with no text beside the plain one.
    filled = [
        part for part in bodies if part.is_multipart() or re.sub(rb"<[^<>]*>", b"", _bytes(part)).strip()
    ]
    return (filled or bodies)[-1:] + [part for part in alternatives if part not in bodies]


def _text(part: MIMEPart, reading: Reading) -> Iterator[Piece]:
    data = _bytes(part)
    if not part.get_content_charset("").startswith(("utf-16", "utf-32", "unicode")):
        data = data.replace(b"\0", b"")  # a stray one would make a short text look like UTF-16
    encoding = find_encoding(data, _code_page(part) or reading.encoding)
    if encoding.guessed:
        yield Note(encoding.note)
    text = data.decode(encoding.name, "replace")
    yield from read_html(text) if part.get_content_subtype() == "html" else spell(text)


def _code_page(part: MIMEPart) -> str | None:
    """The one that the part names, as mail programs mean it."""
    name = lookup_encoding(part.get_content_charset(""))
    return _MEANT.get(name, name) if name else None


def _attached(part: MIMEPart, name: str, reading: Reading) -> Iterator[Piece]:
    if part.is_multipart():  # a forwarded mail
        for message in (
            part.iter_parts() if part.get_content_maintype() == "multipart" else part.get_payload()
        ):
            yield from reading.inner(message.as_bytes(policy=email.policy.compat32), "mail.eml")  # type: ignore[union-attr]
    else:
        yield from replace(reading, encoding=_code_page(part) or reading.encoding).inner(_bytes(part), name)


def _bytes(part: MIMEPart) -> bytes:
    if transfer := part["Content-Transfer-Encoding"]:  # with a space after it, the library does not decode
        part.replace_header("Content-Transfer-Encoding", transfer.cte)
    payload = part.get_payload(decode=True)
    return payload if isinstance(payload, bytes) else b""


def _legible(header: str) -> str:
    """The parser keeps a byte that it cannot decode as half a surrogate pair."""
    return header.encode(errors="replace").decode()
