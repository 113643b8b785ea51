"""Plain text, and the text of a web page before it is parsed."""

import io
import re
from collections.abc import Iterator

from haloq.api.documents.content import MAX_TEXT_CHARACTERS, Note, Piece, too_large, unreadable, unsupported
from haloq.api.documents.encodings import find_encoding

_HTML_START = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype\s+html|(html|head|body|table)[\s>])", re.I
)
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(data: bytes, is_html: bool, legacy: str | None) -> Iterator[Piece]:
    data = data if b"\0" in (unpadded := data.rstrip(b"\0")) else unpadded  # old programs fill the last block
    encoding = find_encoding(data, legacy)
    head = data[:4096].decode(encoding.name, "replace").rstrip("\0")
    if len(_CONTROLS.findall(head)) > len(head) // 100 + 1:
        raise unsupported("not a kind of file that haloq reads: it is no text, document, mail or image")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding.name, newline="").read(MAX_TEXT_CHARACTERS + 1)
    except UnicodeError:
        raise unreadable(f"the text is not valid {encoding.name}: save it as UTF-8") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        raise too_large(f"the file has more than {MAX_TEXT_CHARACTERS:,} characters: split it")
    if encoding.guessed:
        yield Note(encoding.note)
    if is_html or _HTML_START.match(head):
        from haloq.api.documents.web.page import read_html

        yield from read_html(text)
    else:
        yield text
