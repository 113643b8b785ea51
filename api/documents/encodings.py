"""Turns bytes into text. Unicode is recognised; a legacy code page can only be guessed."""

import re
import unicodedata
from dataclasses import dataclass

from haloq.api.wire.errors import HaloqError

SAMPLE_BYTES = 16 * 2**20
# Normalising a run of accents takes the square of its length, so a text is cut, at a word's end if it can be.
_STRETCH = re.compile(r".{1,512}[^\x00-\x7f]{0,256}", re.DOTALL)
_IN_USE = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "mac_roman", "cp850", "cp1250", "iso8859_2", "cp1251", "koi8_r", "cp866", "cp1253", "cp1254"),
    *("cp1255", "cp1256", "cp1257", "cp874", "cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
    *("iso8859_15", "iso2022_jp_2"),
)


@dataclass(frozen=True)
class Encoding:
    name: str
    guessed: bool = False

    @property
    def note(self) -> str:
        return f"read as {self.name}, which is a guess: if it is wrong, save it as UTF-8 or give --encoding"


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name, "ignore")
    except (LookupError, ValueError):
        raise HaloqError(
            f"--encoding {name[:40]!r} is unknown: name one such as cp1252 or shift_jis"
        ) from None


def find_encoding(data: bytes, legacy: str | None = None) -> Encoding:
    """`legacy` is taken for text that is not Unicode."""
    import chardet

    found = chardet.detect(data, max_bytes=SAMPLE_BYTES, compat_names=False, include_encodings=_IN_USE)
    name = found["encoding"] or "ascii"
    if name.startswith("utf"):
        return Encoding(name, guessed=name.endswith(("-le", "-be")))  # those without a byte-order mark
    return Encoding(legacy or name.replace("ascii", "utf-8"), guessed=not legacy and name != "ascii")


def composed(text: str) -> str:
    """In Unicode's form NFC."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFC", stretch) for stretch in _STRETCH.findall(text))


def tidy(text: str) -> str:
    """The same text, however it was saved."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    lines = composed(text).replace("\0", "").rstrip("\x1a").split("\n")
    return "\n".join(line.rstrip(" \t") for line in lines).strip()
