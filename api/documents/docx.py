"""The text of a Word document: its body with tables and text boxes, then its notes, headers and footers.

python-docx is not used, since it leaves out text boxes, content controls, footnotes and tracked insertions.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from haloq.api.documents.content import Image, Note, Piece, encrypted, too_large
from haloq.api.documents.images import media_type
from haloq.api.wire.errors import RequestError

MAX_UNPACKED_BYTES = 128 * 2**20
_MARGINS = re.compile(r"word/(footnotes|endnotes|header\d*|footer\d*)\.xml")
# Deleted text, settings, and the second copy of a text box that is there for old readers.
_UNSEEN = frozenset({"del", "moveFrom", "Fallback", "pPr", "rPr", "instrText"})
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}


def read_docx(path: Path) -> Iterator[Piece]:
    with zipfile.ZipFile(path) as file:
        archive = _Archive(file)
        names = sorted(file.namelist())
        main = next((name for name in names if re.fullmatch(r"word/document\d*\.xml", name)), None)
        if main is None:
            raise RequestError(
                "an archive or office file, but not DOCX: unpack it, or save it as PDF or CSV",
                "unsupported_file",
            )
        body = archive.xml(main)
        pictures = [_attribute(element, "embed") for element in body.iter() if _name(element) == "blip"]
        if text := "\n\n".join(_blocks(body)):
            yield text
            if pictures:
                yield Note(f"pictures left out: {len(pictures)}")
        elif pictures:
            yield from _pages(archive, main, pictures)
        margins = [
            block for name in names if _MARGINS.fullmatch(name) for block in _blocks(archive.xml(name))
        ]
        yield "\n\n".join(dict.fromkeys(margins))


class _Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._unpacked_bytes = 0

    def read(self, name: str) -> bytes:
        member = self._file.getinfo(name)
        if member.flag_bits & 1:
            raise encrypted("archive")
        self._unpacked_bytes += member.file_size
        if self._unpacked_bytes > MAX_UNPACKED_BYTES:
            raise too_large(f"the document unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB")
        with self._file.open(member) as stream:
            return stream.read(member.file_size)  # and no more, if the size is a lie

    def xml(self, name: str) -> Element:
        return ElementTree.fromstring(self.read(name))


def _pages(archive: _Archive, main: str, pictures: list[str]) -> Iterator[Piece]:
    """A document of pictures alone is a scan."""
    links = archive.xml(f"word/_rels/{posixpath.basename(main)}.rels")
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    for number, picture in enumerate(pictures, start=1):
        name = posixpath.normpath(posixpath.join("/word", targets.get(picture, ""))).lstrip("/")
        data = archive.read(name) if picture else b""
        kind = media_type(data)
        yield Image(data, kind, number) if kind else Note(f"picture {number} is left out")


def _blocks(parent: Element) -> Iterator[str]:
    for element in parent:
        name = _name(element)
        if name == "p":
            if text := _inline(element).strip():
                yield _prefix(element) + text
        elif name == "tbl":
            rows = (
                [" ".join(_blocks(cell)) for cell in _nearest(row, "tc")] for row in _nearest(element, "tr")
            )
            if lines := [" | ".join(cells) for cells in rows if any(cells)]:
                yield "\n".join(lines)
        elif name in ("footnote", "endnote"):
            if text := " ".join(_blocks(element)):
                yield f"[{name} {_attribute(element, 'id')}] {text}"
        elif name not in _UNSEEN:
            yield from _blocks(element)


def _inline(element: Element) -> str:
    name = _name(element)
    if name == "t":
        return element.text or ""
    if name in ("footnoteReference", "endnoteReference"):
        return f" [{name.removesuffix('Reference')} {_attribute(element, 'id')}]"
    if name == "txbxContent":
        return "\n" + "\n".join(_blocks(element)) + "\n"
    return "" if name in _UNSEEN else _CHARACTERS.get(name) or "".join(map(_inline, element))


def _prefix(paragraph: Element) -> str:
    settings = {_name(child): child for group in paragraph if _name(group) == "pPr" for child in group}
    style = _attribute(settings["pStyle"], "val") if "pStyle" in settings else ""
    if heading := re.fullmatch("Heading([1-9])", style):
        return "#" * int(heading[1]) + " "
    return "- " if "numPr" in settings or style.startswith(("ListBullet", "ListNumber")) else ""


def _nearest(parent: Element, name: str) -> Iterator[Element]:
    for child in parent:
        yield from [child] if _name(child) == name else _nearest(child, name)


def _name(element: Element) -> str:
    """Without the namespace, which differs between the strict and the usual form of the format."""
    return element.tag.rpartition("}")[2]


def _attribute(element: Element, name: str) -> str:
    return next((value for key, value in element.items() if key.rpartition("}")[2] == name), "")
