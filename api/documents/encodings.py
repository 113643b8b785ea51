"""Finds the encoding of text. Unicode is recognised; a legacy code page can only be guessed."""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from typing import IO

from haloq.api.documents.content import unreadable
from haloq.api.wire.errors import HaloqError, RequestError

_SAMPLE_BYTES = 2**16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROLS = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_WESTERN = ("cp1252", "mac_roman", "cp850")
_OTHERS = (
    *("cp1250", "iso8859_2", "cp1251", "koi8_r", "cp866", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "cp932", "euc_jp", "gb18030", "big5", "cp949"),
)
# The accented letters of each Western language. A text in the wrong code page mixes them, or has others.
_ALPHABETS = ("äöüßéè", "àâæçéèêëîïôœùûü", "áéíñóúü", "àáâãçéêíóôõú", "àèéìòù", "åäöé", "æøåé", "áéèëïóöü")
# A symbol between two letters, or a capital after a small letter, is a sign of the wrong code page too.
_ODD = re.compile(
    r"[A-Za-z][^\x00-\x7fÀ-ÖØ-öø-ž\u2019\u2013—…\xb4·\xa0\xad]+[A-Za-z]|[a-z][À-ÖØ-ÞŒŠŽŸ]"
    r"|[À-ÖØ-ÞŒŠŽŸ]{2}[a-z]|[a-z][\u201a„†‡\u02c6‰\u2039ƒ¤¦¨¬¯\xb8÷]|[À-ÿ]{4}"
)


@dataclass(frozen=True)
class Encoding:
    name: str
    guessed: bool = False

    @property
    def note(self) -> str:
        return f"not Unicode, so read as {self.name}: if that is wrong, give --encoding"


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise HaloqError(
            f"--encoding {name[:40]!r} is unknown: name one such as cp1252 or shift_jis"
        ) from None


def find_encoding(file: IO[bytes], legacy: str | None = None) -> Encoding:
    """`legacy` is taken for text that is not Unicode. Raises `RequestError` if the file is no text."""
    file.seek(0)
    head = file.read(_SAMPLE_BYTES).rstrip(b"\0")
    if name := _marked(head) or _unmarked_utf16(head):
        return Encoding(name)
    if len(_CONTROLS.findall(head)) > len(head) // 100 + 1:
        raise RequestError(
            "not a kind of file that haloq reads: it takes text, HTML, DOCX, PDF and images",
            "unsupported_file",
        )
    if (offset := _first_non_utf8(file)) is None:
        return Encoding("utf-8")
    if legacy:
        return Encoding(legacy)
    file.seek(max(0, offset - _SAMPLE_BYTES // 4))
    sample = file.read(_SAMPLE_BYTES)
    as_utf8 = sample.decode(errors="replace")
    if sum(not char.isascii() for char in as_utf8) >= 2 * as_utf8.count("\ufffd"):
        raise unreadable(f"the text is UTF-8 but for byte {offset:,}: it is damaged, or mixes two encodings")
    if len(sample) == _SAMPLE_BYTES:
        sample = sample.partition(b"\n")[2].rpartition(b"\n")[0] or sample  # whole characters only
    return Encoding(_guess(sample), guessed=True)


def tidy(text: str) -> str:
    """The same text, however it was saved."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    lines = unicodedata.normalize("NFC", text).replace("\0", "").rstrip("\x1a").split("\n")
    return "\n".join(line.rstrip(" \t") for line in lines).strip()


def _marked(head: bytes) -> str | None:
    return next(
        (name for mark, name in _MARKS if head.startswith(mark.rstrip(b"\0") if len(head) < 4 else mark)),
        None,
    )


def _unmarked_utf16(head: bytes) -> str | None:
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > len(high) // 8 and low.count(0) <= len(low) // 100:
            text = head.decode(name, "ignore")
            if all(char.isprintable() or char.isspace() for char in text):
                return name
    return None


def _first_non_utf8(file: IO[bytes]) -> int | None:
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block := file.read(2**20):
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return file.tell() - len(error.object) + error.start
    return None


def _guess(sample: bytes) -> str:
    """Statistics need much text, and often miss on the commonest case: a few Western accents."""
    oddities = {name: _oddities(sample, name) for name in _WESTERN}
    western = min(_WESTERN, key=oddities.__getitem__)
    if oddities[western] <= 0.15:
        return western
    from charset_normalizer import from_bytes

    best = from_bytes(sample, cp_isolation=["cp1252", *_OTHERS]).best()
    # A short text gives no evidence against the usual code page.
    if (
        oddities["cp1252"] < 1
        and (len(sample) < 1000 or not best)
        and not _ODD.search(sample.decode("cp1252"))
    ):
        return "cp1252"
    if best is None:
        raise unreadable("the text is in an unknown encoding: save it as UTF-8, or give --encoding")
    return best.encoding


def _oddities(sample: bytes, encoding: str) -> float:
    """The share of the non-ASCII characters that would be out of place in a Western text."""
    try:
        text = sample.decode(encoding)
    except UnicodeDecodeError:
        return 1.0
    special = [char for char in text.lower() if not char.isascii()]
    letters = [char for char in special if char.isalpha() and char not in "ºªµ"]
    strangers = min(sum(char not in alphabet for char in letters) for alphabet in _ALPHABETS)
    drawing = sum("\u2500" <= char <= "\u25ff" for char in special)
    return min(1.0, (strangers + drawing + 2 * len(_ODD.findall(text))) / max(1, len(special)))
