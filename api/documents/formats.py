"""Chooses a file's reader by its content. The name only tells what a damaged file should have been."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path

from haloq.api.documents.content import (
    MAX_FILE_BYTES,
    MAX_TEXT_CHARACTERS,
    Note,
    Piece,
    encrypted,
    too_large,
    unreadable,
)
from haloq.api.documents.docx import read_docx
from haloq.api.documents.encodings import find_encoding
from haloq.api.documents.html import declared_encoding, html_text
from haloq.api.documents.images import media_type, read_image
from haloq.api.wire.errors import RequestError

_BINARY_SUFFIXES = frozenset(
    {".pdf", ".docx", ".png", ".jpg", ".jpeg", ".heic", ".heif", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
)
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_START = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|html[\s>])", re.I)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!\x1a", b"BZh91AY")


def read_pieces(path: Path, encoding: str | None) -> Iterator[Piece]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        if path.is_dir():
            next(path.iterdir(), None)  # raises the reason why it could not be listed
        raise unreadable("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise too_large(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    with path.open("rb") as file:
        head = file.read(4096)
    suffix = path.suffix.lower()
    if not head:
        return iter(())
    if kind := media_type(head):
        return read_image(path, kind)
    if head.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in head[:1024]):
        from haloq.api.documents.pdf import read_pdf

        return read_pdf(path)
    if head.startswith(b"PK\x03\x04"):
        return read_docx(path)
    if head.startswith(_OLD_OFFICE) and "EncryptedPackage".encode("utf-16-le") in path.read_bytes():
        raise encrypted("document")
    if head.startswith((_OLD_OFFICE, b"{\\rtf")):
        raise RequestError("an RTF or old Office file: save it as DOCX, PDF or CSV", "unsupported_file")
    if head.startswith(_ARCHIVES):
        raise RequestError("an archive: unpack it first", "unsupported_file")
    if suffix in _BINARY_SUFFIXES:
        raise unreadable(f"the file is damaged: it does not begin as a {suffix} file does")
    return _read_text(path, head, encoding)


def _read_text(path: Path, head: bytes, legacy: str | None) -> Iterator[Piece]:
    with path.open("rb") as file:
        encoding = find_encoding(file, legacy or declared_encoding(head))
    if encoding.guessed:
        yield Note(encoding.note)
    try:
        with path.open(encoding=encoding.name, newline="") as reader:
            text = reader.read(MAX_TEXT_CHARACTERS + 1)
    except UnicodeError:
        raise unreadable(f"the text is not valid {encoding.name}: save it as UTF-8") from None
    is_html = path.suffix.lower() in _HTML_SUFFIXES or _HTML_START.match(text)
    if is_html and len(text) <= MAX_TEXT_CHARACTERS:
        text = html_text(text.replace("\r\n", "\n"))
    yield text
