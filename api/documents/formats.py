"""Chooses a file's reader by its content. The name only tells what a damaged file should have been."""

import importlib
import io
import re
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from haloq.api.documents.content import (
    MAX_FILE_BYTES,
    PdfPages,
    Piece,
    Reading,
    encrypted,
    too_large,
    unreadable,
    unsupported,
)
from haloq.api.documents.images import media_type, read_image
from haloq.api.documents.text import read_text

# A reader takes the bytes and a `Reading`. Its libraries are loaded when a file needs them.
_READERS = {
    "pdf": "pdf.pages:read_pdf",
    "docx": "office.docx:read_docx",
    "doc": "office.doc:read_doc",
    "rtf": "office.rtf:read_rtf",
    "xlsx": "office.sheets:read_workbook",
    "pptx": "office.slides:read_pptx",
    "odt": "office.opendocument:read_opendocument",
    "ods": "office.opendocument:read_opendocument",
    "odp": "office.opendocument:read_opendocument",
    "epub": "web.epub:read_epub",
    "eml": "mail:read_eml",
    "msg": "outlook:read_msg",
}
_BINARY_SUFFIXES = frozenset(
    {".pdf", ".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".epub"}
    | {".png", ".jpg", ".jpeg", ".heic", ".heif", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
)
_ZIP, _COMPOUND = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ARCHIVES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!\x1a", b"BZh91AY")
# Headers, of which one is written by mail programs alone.
_MAIL = re.compile(
    rb"(?:(?:From |[\w-]+:|[ \t]).*\n)*(?i:mime-version|message-id|received|content-transfer-encoding):"
)


def read_file(file: Path | bytes, name: str, encoding: str | None, pdf: PdfPages) -> Iterator[Piece]:
    if isinstance(file, Path):
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            if file.is_dir():
                next(file.iterdir(), None)  # raises the reason why it could not be listed
            raise unreadable("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise too_large(f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
        name, file = file.name, file.read_bytes()
    return _read_any(file, name, Reading(_read_any, encoding, pdf))


def _read_any(data: bytes, name: str, reading: Reading) -> Iterator[Piece]:
    suffix = PurePath(name).suffix.lower()
    if not data:
        return
    if kind := media_type(data):
        yield from read_image(data, kind)
    elif kind := _format(data, suffix):
        module, _, function = _READERS[kind].partition(":")
        yield from getattr(importlib.import_module(f"{__package__}.{module}"), function)(data, reading)
    else:
        yield from read_text(data, suffix in (".html", ".htm", ".xhtml"), reading.encoding)


def _format(data: bytes, suffix: str) -> str | None:
    """None for text."""
    if data.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in data[:1024]):
        return "pdf"
    if data.startswith((_ZIP, _COMPOUND)):
        return _office_format(data)
    if data.startswith(_ARCHIVES):
        raise unsupported("an archive: unpack it first")
    if re.match(rb"(\xef\xbb\xbf)?\s*\{\\rtf", data):
        return "rtf"
    if suffix in (".eml", ".mht", ".mhtml") or _MAIL.match(data[:4096]):
        return "eml"
    if suffix in _BINARY_SUFFIXES:
        raise unreadable(f"the file is damaged: it does not begin as a {suffix} file does")
    return None


def _office_format(data: bytes) -> str:
    import olefile

    if data.startswith(_ZIP):
        zipfile.ZipFile(io.BytesIO(data))  # raises if it was cut short
    elif "EncryptedPackage".encode("utf-16-le") in data:
        raise encrypted("document")
    elif olefile.OleFileIO(io.BytesIO(data)).exists("__properties_version1.0"):
        return "msg"
    try:
        import anydoc
    except ModuleNotFoundError:
        raise unsupported("office files cannot be read on this system: anydoc has no build for it") from None
    kind = anydoc.format_from_bytes(data)
    if kind == "ppt":
        raise unsupported("a presentation of PowerPoint 2003 or earlier: save it as PPTX or PDF")
    if kind is None:
        raise unsupported(
            "an archive, or a document of a kind that haloq does not read: unpack it, or save it as PDF"
        )
    return kind
