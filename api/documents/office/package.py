"""A ZIP file of XML parts, which can be edited and packed again."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from urllib.parse import unquote

from lxml import etree

from haloq.api.documents.content import Note, encrypted, too_large
from haloq.api.documents.notation import COMMENTS, OBJECTS

MAX_UNPACKED_BYTES = 128 * 2**20
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
_MEDIA = re.compile(r"(^|/)(media|Pictures|embeddings)/")
_LEFT_OUT = {r"(?i)/(threaded)?comments?[^/]*\.xml$|/comments/": COMMENTS, "/embeddings/|/activeX/": OBJECTS}

Element = etree._Element


class Package:
    def __init__(self, data: bytes) -> None:
        self._file = zipfile.ZipFile(io.BytesIO(data))
        self._parsed: dict[str, Element] = {}
        self._unpacked_bytes = 0
        self.names = dict.fromkeys(self._file.namelist())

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
        """Strictly, since anydoc would read half of a damaged part in silence. Edits are kept."""
        if name not in self._parsed:
            self._parsed[name] = etree.fromstring(self.read(name), _PARSER)
        return self._parsed[name]

    def links(self, name: str, kind: str = "") -> dict[str, str]:
        """The parts that a part refers to, by id. `kind` is a pattern for the end of the link's type."""
        folder, own = posixpath.split(name)
        index = posixpath.join(folder, "_rels", f"{own}.rels")
        return {
            link.get("Id", ""): posixpath.normpath(
                posixpath.join("/", folder, unquote(link.get("Target", "")))
            )[1:]
            for link in (self.xml(index) if index in self.names else ())
            if link.get("TargetMode") != "External" and re.search(f"({kind})$", link.get("Type", ""))
        }

    def parts(self, name: str, kind: str) -> list[Element]:
        """Those of a kind, such as `header`, that a part refers to, or else that have the usual name."""
        usual = (each for each in self.names if re.fullmatch(rf"\w+/{kind}\d*\.xml", each))
        return [
            self.xml(each)
            for each in sorted(self.links(name, f"/{kind}").values() or usual)
            if each in self.names
        ]

    def main_part(self, usual: str) -> str:
        return next(iter(self.links("", "/officeDocument").values()), usual)

    def left_out(self) -> Iterator[Note]:
        for pattern, note in _LEFT_OUT.items():
            if any(re.search(pattern, name) and self._has_content(name) for name in self.names):
                yield note

    def packed(self) -> bytes:
        """A picture or a film is replaced by nothing: only its name is needed."""
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name in self.names:
                if name in self._parsed:
                    archive.writestr(name, etree.tostring(self._parsed[name], encoding="utf-8"))
                else:
                    archive.writestr(name, b"" if _MEDIA.search(name) else self.read(name))
        return file.getvalue()

    def _has_content(self, name: str) -> bool:
        return len(self.xml(name)) > 0 if name.endswith(".xml") else not name.endswith("/")


def local_name(element: Element) -> str:
    """Without the namespace, which differs between the strict and the usual form of a format."""
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    items = () if element is None else element.items()
    return next((str(value) for key, value in items if str(key).rpartition("}")[2] == name), default)


def is_on(setting: Element | None) -> bool:
    return setting is not None and attribute(setting, "val") not in ("0", "false", "off", "none")


def sibling_kind(element: Element, name: str, text: str | None = None) -> Element:
    """A new element in the same namespace."""
    new = element.makeelement(str(element.tag).rpartition("}")[0] + "}" + name)
    new.text = text
    if text:
        new.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    return new


def replace(element: Element, *others: Element) -> None:
    """Or removes it. The text after it stays."""
    parent, previous = element.getparent(), element.getprevious()
    if parent is None:
        return
    for previous in others:
        element.addprevious(previous)
    if previous is None:
        parent.text = (parent.text or "") + (element.tail or "")
    else:
        previous.tail = (previous.tail or "") + (element.tail or "")
    parent.remove(element)
