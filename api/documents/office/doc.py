"""A document of Word 97 to 2003 ([MS-DOC]).

Text cannot be added to this format. But anydoc reports bold and italic, which are of no use here, so the
codes for hidden and for raised text are changed into those.
"""

import io
import re
import struct
from collections.abc import Iterator

import olefile

from haloq.api.documents.content import Note, Piece, Reading, encrypted, unsupported
from haloq.api.documents.notation import (
    CHANGES,
    COMMENTS,
    HIDDEN_TEXT,
    OBJECTS,
    PICTURES,
    Mark,
    font_mark,
    spell,
    tick,
)
from haloq.api.documents.office.blocks import Writer, parse, struck
from haloq.api.documents.office.doc_boxes import is_ticked

_WORD_97 = 0xC1
_FAST_SAVED, _ENCRYPTED, _SECOND_TABLE = 0x4, 0x100, 0x200
# Offsets in the file's header: the lengths of the stories, and four parts of the table stream.
_STORIES, _STYLES, _RUN_PAGES, _FONTS, _PIECES = 0x4C, 0xA2, 0xFA, 0x112, 0x1A2
_PAGE_BYTES = 512
_BOLD, _ITALIC, _STRUCK, _OUTLINE, _TWICE_STRUCK = 0x0835, 0x0836, 0x0837, 0x0838, 0x2A53
_HIDDEN, _DELETED, _POSITION, _SYMBOL, _FONT = 0x083C, 0x0800, 0x2A48, 0x6A09, 0x4A4F
_SHIFT, _DATA_LOCATION = 0x4845, 0x6A03
_LOWERED = 2  # a value of `_POSITION`
_BORROWED = {
    _BOLD: _OUTLINE,
    _ITALIC: _OUTLINE,
    _HIDDEN: _BOLD,
    _DELETED: _BOLD,
    _POSITION: _ITALIC,
    _TWICE_STRUCK: _STRUCK,
}
_VALUE_BYTES = (1, 1, 2, 4, 2, 2, 0, 3)  # by the top bits of a code. 0: the value begins with its length
_FIELD_CODE = re.compile("\x13[^\x13-\x15]*[\x14\x15]|[\x00-\x06\x08\x0e-\x1f]")


def read_doc(data: bytes, reading: Reading) -> Iterator[Piece]:
    file = olefile.OleFileIO(
        copy := io.BytesIO(data), write_mode=True, raise_defects=olefile.DEFECT_INCORRECT
    )
    words = bytearray(file.openstream("WordDocument").read())
    version, flags = struct.unpack_from("<H6xH", words, 2)
    if version < _WORD_97:
        raise unsupported("a document of Word 95 or earlier: save it as DOCX")
    if flags & _ENCRYPTED:
        raise encrypted("document")
    table_name = "1Table" if flags & _SECOND_TABLE else "0Table"
    if not file.exists(table_name) or not words[_PIECES + 4 : _PIECES + 8].strip(b"\0"):  # bare text
        yield from Writer(parse(data, "doc")).whole()
        return
    table = bytearray(file.openstream(table_name).read())
    if file.exists("Data") and not flags & _FAST_SAVED:
        _write_ticks(words, table, file.openstream("Data").read())
    text = _all_text(words, table)
    symbol_fonts = _symbol_fonts(table[_part(words, _FONTS)])
    styles = _style_settings(memoryview(table)[_part(words, _STYLES)])
    found = {code for settings in styles for code in _borrow(settings, set())} & {_HIDDEN}
    found |= {code for _, settings in _run_settings(words, table) for code in _borrow(settings, symbol_fonts)}
    file.write_stream("WordDocument", bytes(words))
    file.write_stream(table_name, bytes(table))

    if flags & _FAST_SAVED:  # its bold and italic can also stand where they are not changed
        yield Note("the file was fast-saved, so hidden and raised text is read as plain: save it as DOCX")
        writer = Writer(parse(data, "doc"))
    else:
        writer = Writer(
            parse(copy.getvalue(), "doc"),
            lambda style: (
                Mark.HIDDEN if style.bold else None,
                Mark.RAISED if style.italic else None,
                *struck(style),
            ),
        )
    yield from (
        piece for piece in writer.whole() if piece != HIDDEN_TEXT or found & {_HIDDEN, _DELETED} != {_DELETED}
    )
    if _DELETED in found:
        yield CHANGES
    if _SYMBOL in found or "FORMCHECKBOX" in text or "FORMDROPDOWN" in text:
        yield Note("symbols, ticks or chosen entries cannot be read from this format: save the file as DOCX")
    if _SHIFT in found:
        yield Note("text that was shifted up or down is read as plain: save the file as DOCX")
    if "\x08" in text:
        yield PICTURES
    if any(path[0] == "ObjectPool" for path in file.listdir()):
        yield OBJECTS
    yield from _other_stories(words, text)


def _borrow(settings: memoryview, symbol_fonts: set[int]) -> set[int]:
    """Changes the codes in place, and returns those that were set."""
    found = set()
    for at, code, value in _codes(settings):
        if (code == _SHIFT and 2 <= value <= 254) or (code == _POSITION and value == _LOWERED):
            found.add(_SHIFT)
        elif value and code in _BORROWED:
            found.add(code)
        elif code == _SYMBOL or (code == _FONT and value in symbol_fonts):
            found.add(_SYMBOL)
        if code in _BORROWED and (value or code != _TWICE_STRUCK):
            struct.pack_into("<HB", settings, at, _BORROWED[code], value == 1 if code == _POSITION else value)
    return found


def _codes(settings: memoryview) -> Iterator[tuple[int, int, int]]:
    """Each with its offset, and the first byte of its value."""
    at = 0
    while at + 2 < len(settings):
        code, value = struct.unpack_from("<HB", settings, at)
        yield at, code, value
        at += 2 + (_VALUE_BYTES[code >> 13] or value + 1)


def _write_ticks(words: bytearray, table: bytearray, data: bytes) -> None:
    """The word that names a check box's field has room for a result, and for the start of an empty field."""
    for start, settings in _run_settings(words, table):
        for at in (at for at, code, _ in _codes(settings) if code == _DATA_LOCATION):
            ticked = is_ticked(data, int.from_bytes(settings[at + 2 : at + 6], "little"))
            for encoding in ("ascii", "utf-16-le") if ticked is not None else ():
                name, written = "FORMCHECKBOX", f"\x14{tick(bool(ticked))}\x15\x13".ljust(12)
                if (found := words.rfind(name.encode(encoding), max(0, start - 32), start)) >= 0:
                    words[found : found + len(name.encode(encoding))] = written.encode(encoding)


def _part(words: bytearray, entry: int) -> slice:
    start, length = struct.unpack_from("<II", words, entry)
    return slice(start, start + length)


def _run_settings(words: bytearray, table: bytearray) -> Iterator[tuple[int, memoryview]]:
    """Each once, with the offset of a run that has it.

    They lie in pages, each of which begins with an index of its runs and ends with their number.
    """
    index = table[_part(words, _RUN_PAGES)]
    for number in {number for (number,) in struct.iter_unpack("<I", index[len(index) // 2 + 2 :])}:
        page = memoryview(words)[number * _PAGE_BYTES :][:_PAGE_BYTES]
        halves = page[4 * page[-1] + 4 :][: page[-1]]
        for half, start in dict(zip(halves, struct.unpack_from(f"<{page[-1]}I", page), strict=True)).items():
            if half:
                yield start, page[2 * half + 1 :][: page[2 * half]]


def _style_settings(styles: memoryview) -> Iterator[memoryview]:
    """A style has a head, a name and groups of settings, of which the last is for characters."""
    head_bytes, count, style_head_bytes = struct.unpack_from("<3H", styles)
    rest = styles[2 + head_bytes :]
    for _ in range(count):
        style, rest = _counted(rest)
        if len(style) > style_head_bytes and (kind := style[2] & 15) in (1, 2, 3):
            groups = style[style_head_bytes + 4 + 2 * struct.unpack_from("<H", style, style_head_bytes)[0] :]
            for _ in range({1: 2, 2: 1, 3: 3}[kind]):
                settings, groups = _counted(groups)
            yield settings


def _counted(data: memoryview) -> tuple[memoryview, memoryview]:
    """An item that follows its length, and the rest."""
    length = int.from_bytes(data[:2], "little")
    return data[2 : 2 + length], data[2 + length + length % 2 :]


def _symbol_fonts(fonts: bytearray) -> set[int]:
    names, at = [], 4
    while at < len(fonts):
        names.append(fonts[at + 40 : at + 1 + fonts[at]].decode("utf-16-le", "replace").partition("\0")[0])
        at += 1 + fonts[at]
    return {number for number, name in enumerate(names) if font_mark(name)}


def _all_text(words: bytearray, table: bytearray) -> str:
    """One character for each position, so the halves of a surrogate pair stay apart."""
    index, start = table[_part(words, _PIECES)], 0
    while index[start] == 1:
        start += 3 + struct.unpack_from("<H", index, start + 1)[0]
    count = struct.unpack_from("<I", index, start + 1)[0] // 12
    positions = struct.unpack_from(f"<{count + 1}I", index, start + 5)
    texts = []
    for at in range(count):
        (offset,), length = (
            struct.unpack_from("<I", index, start + 11 + 4 * count + 8 * at),
            positions[at + 1] - positions[at],
        )
        if offset & 2**30:
            offset = (offset - 2**30) // 2
            texts.append(words[offset : offset + length].decode("cp1252", "replace"))
        else:
            texts.append("".join(map(chr, struct.unpack_from(f"<{length}H", words, offset))))
    return "".join(texts)


def _other_stories(words: bytearray, text: str) -> Iterator[Piece]:
    """anydoc reads the body and its footnotes, but no header, footer or text box."""
    body, footnotes, margins, macros, comments, endnotes, boxes, margin_boxes = struct.unpack_from(
        "<8I", words, _STORIES
    )
    if comments:
        yield COMMENTS
    start = body + footnotes
    rest = start + margins + macros + comments + endnotes
    stories = text[rest : rest + boxes + margin_boxes] + "\r" + text[start : start + margins]
    stories = _FIELD_CODE.sub("", stories).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    yield from spell(
        "\n\n".join(dict.fromkeys(filter(None, map(str.strip, re.split("[\r\x07\x0b]", stories)))))
    )
