"""A mail as Outlook saves it: a compound file with a stream for each MAPI property ([MS-OXMSG])."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import cached_property

import compressed_rtf
import olefile

from haloq.api.documents.content import MAX_DEPTH, Note, Piece, Reading, too_large
from haloq.api.documents.encodings import find_encoding
from haloq.api.documents.mail import HEADERS, Attachment, read_attachments
from haloq.api.documents.notation import PICTURES

_CLASS, _SUBJECT, _SENT, _RECEIVED = 0x001A, 0x0037, 0x0039, 0x0E06
_SENDER = (0x0C1A, 0x5D01, 0x0C1F)  # the name, the SMTP address, any address
_RECIPIENT = (0x3001, 0x39FE, 0x3003)
_RECIPIENT_TYPE, _CODE_PAGE, _HTML_CODE_PAGE = 0x0C15, 0x3FFD, 0x3FDE
_PLAIN, _RTF, _HTML = 0x1000, 0x1009, 0x1013
_DATA, _FILE_NAMES, _CONTENT_ID = 0x3701, (0x3707, 0x3704, 0x3001), 0x3712
_INNER_MAIL = "__substg1.0_3701000D"


@dataclass(frozen=True)
class _Storage:
    """A mail, a recipient or an attachment."""

    file: olefile.OleFileIO
    entry: olefile.olefile.OleDirectoryEntry
    header_bytes: int
    code_page: str | None = None

    def stream(self, name: str) -> bytes:
        entry = self.entry.kids_dict.get(name.lower())
        return bytes(self.file._open(entry.isectStart, entry.size).read()) if entry else b""

    def binary(self, tag: int) -> bytes:
        return self.stream(f"__substg1.0_{tag:04X}0102")

    def text(self, tag: int) -> str:
        wide, narrow = (self.stream(f"__substg1.0_{tag:04X}{kind}") for kind in ("001F", "001E"))
        if narrow := narrow.rstrip(b"\0"):
            return narrow.decode(find_encoding(narrow, self.code_page).name, "replace")
        return wide.decode("utf-16-le", "replace").rstrip("\0")

    @cached_property
    def numbers(self) -> dict[int, int]:
        entries = self.stream("__properties_version1.0")[self.header_bytes :]
        rows = struct.iter_unpack("<HH4xQ", entries[: len(entries) // 16 * 16])
        return {tag: value & 0xFFFFFFFF if kind == 3 else value for kind, tag, value in rows}

    def children(self, prefix: str, header_bytes: int = 8) -> list["_Storage"]:
        entries = (entry for entry in self.entry.kids if entry.name.startswith(prefix))
        return [replace(self, entry=entry, header_bytes=header_bytes) for entry in entries]


def read_msg(data: bytes, reading: Reading) -> Iterator[Piece]:
    file = olefile.OleFileIO(io.BytesIO(data), raise_defects=olefile.DEFECT_INCORRECT)
    return _read(_Storage(file, file.root, 32), reading)


def _read(mail: _Storage, reading: Reading) -> Iterator[Piece]:
    if reading.depth > MAX_DEPTH:
        raise too_large(f"files lie within files more than {MAX_DEPTH} deep")
    mail = replace(mail, code_page=_encoding(mail.numbers.get(_CODE_PAGE)) or reading.encoding)
    yield _headers(mail)
    if not mail.text(_CLASS).upper().startswith(("IPM.NOTE", "REPORT.")) and mail.text(_CLASS):
        yield Note(f"this is an Outlook item of class {mail.text(_CLASS)[:60]}: only its text is read")
    html = mail.binary(_HTML) or mail.text(_HTML).encode()
    rtf = compressed_rtf.decompress(packed) if not html and (packed := mail.binary(_RTF)) else b""
    plain = mail.text(_PLAIN)
    if html:
        legacy = _encoding(mail.numbers.get(_HTML_CODE_PAGE))
        yield from replace(reading, encoding=legacy or reading.encoding).inner(html, "body.html")
    elif rtf and not (
        plain and b"\\from" in rtf[:200]
    ):  # RTF that only wraps HTML or text has less than they
        yield from reading.inner(rtf, "body.rtf")
    else:
        yield plain
    attachments = []
    for number, item in enumerate(mail.children("__attach_version1.0_"), start=1):
        name = next(filter(None, map(item.text, _FILE_NAMES)), f"attachment {number}")
        if item.text(_CONTENT_ID) and f"cid:{item.text(_CONTENT_ID)}".encode() in html + rtf:
            yield PICTURES
        else:
            attachments.append(Attachment(name, _attached(item, name, reading)))
    yield from read_attachments(attachments)


def _attached(item: _Storage, name: str, reading: Reading) -> Iterator[Piece]:
    inner = item.children(_INNER_MAIL, 24)
    if inner and inner[0].numbers:
        yield from _read(inner[0], replace(reading, depth=reading.depth + 1))
    elif data := item.binary(_DATA):
        yield from reading.inner(data, name)
    else:
        yield Note("left out: it is empty, a link or an embedded object")


def _headers(mail: _Storage) -> str:
    values = {"From": _address(mail, *_SENDER), "Subject": mail.text(_SUBJECT)}
    recipients = mail.children("__recip_version1.0_")
    for kind, name in enumerate(("To", "Cc", "Bcc"), start=1):
        own = (each for each in recipients if each.numbers.get(_RECIPIENT_TYPE, 1) & 3 == kind)
        values[name] = ", ".join(_address(each, *_RECIPIENT) for each in own)
    if ticks := mail.numbers.get(_SENT) or mail.numbers.get(_RECEIVED):
        values["Date"] = format_datetime(
            datetime(1601, 1, 1, tzinfo=UTC) + timedelta(microseconds=ticks // 10)
        )
    return "\n".join(f"{name}: {values[name]}" for name in HEADERS if values.get(name))


def _address(item: _Storage, name_tag: int, *address_tags: int) -> str:
    name = item.text(name_tag)
    address = next((text for text in map(item.text, address_tags) if "@" in text), "")
    return f"{name} <{address}>" if name and address and name != address else name or address


def _encoding(code_page: int | None) -> str | None:
    """Python knows Windows's own code pages by number. Any other is left to detection."""
    return f"cp{code_page}" if code_page in (874, 932, 936, 949, 950, *range(1250, 1259)) else None
