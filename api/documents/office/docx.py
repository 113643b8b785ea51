"""A Word document: its body, then its headers, footers and footnotes."""

import copy
from collections.abc import Iterator
from functools import cache

from haloq.api.documents.content import Image, Note, Piece, Reading, worded
from haloq.api.documents.images import media_type
from haloq.api.documents.notation import (
    CHANGES,
    HIDDEN_TEXT,
    PICTURES,
    WHITE_TEXT,
    Mark,
    bullet_ticks,
    font_mark,
    marked,
    shifted,
    tick,
)
from haloq.api.documents.office.blocks import Writer, parse
from haloq.api.documents.office.package import (
    Element,
    Package,
    attribute,
    is_on,
    local_name,
    replace,
    sibling_kind,
)

_POSITIONS = {"superscript": Mark.RAISED, "subscript": Mark.LOWERED}

Settings = dict[str, Element]


def read_docx(data: bytes, reading: Reading) -> Iterator[Piece]:
    package = Package(data)
    main = package.main_part("word/document.xml")
    body = package.xml(main).find("{*}body")
    if body is None:
        return
    yield from (scans := _scans(package, main, body))
    yield from package.left_out()
    yield from _add_margins(package, main, body)
    yield from _read_chunks(package, main, body, reading)
    for numbering in package.parts(main, "numbering"):
        _tick_bullets(numbering)
    styles = _Styles(package.parts(main, "styles"))
    for part in (body, *package.parts(main, "footnotes"), *package.parts(main, "endnotes")):
        yield from _accept_changes(part)
        for run in list(part.iter(str(body.tag).replace("}body", "}r"))):
            yield from _rewrite_run(run, styles.of_run(run))
    for piece in Writer(parse(package.packed(), "docx")).whole():
        if not (scans and piece == PICTURES):
            yield piece


class _Styles:
    def __init__(self, parts: list[Element]) -> None:
        self._by_id = {
            attribute(style, "styleId"): style for part in parts for style in part.iter("{*}style")
        }
        self._inherited = cache(self._inherit)

    def of_run(self, run: Element) -> Settings:
        paragraph = next(run.iterancestors("{*}p"), run)
        first = next(iter(paragraph), paragraph)  # its settings, if it has any
        own = _settings(run)
        names = attribute(first.find("{*}pStyle"), "val"), attribute(own.get("rStyle"), "val")
        return self._inherited(names[0]) | self._inherited(names[1]) | own

    def _inherit(self, name: str) -> Settings:
        chain: dict[str, Element] = {}
        while name in self._by_id and name not in chain:
            chain[name] = self._by_id[name]
            name = attribute(chain[name].find("{*}basedOn"), "val")
        return {key: value for style in reversed(chain.values()) for key, value in _settings(style).items()}


def _settings(holder: Element) -> Settings:
    return {local_name(child): child for group in holder.iterchildren("{*}rPr") for child in group}


def _rewrite_run(run: Element, settings: Settings) -> Iterator[Note]:
    if is_on(settings.get("vanish")):
        for child in list(run.iterchildren("{*}t", "{*}sym", "{*}drawing", "{*}tab", "{*}br")):
            replace(child)
            yield HIDDEN_TEXT
        return
    rise = attribute(settings.get("position"), "val")
    position = _POSITIONS.get(attribute(settings.get("vertAlign"), "val"))
    text = run.findtext("{*}t") or ""
    if not position and rise.removeprefix("-").isdecimal():
        position = shifted(int(rise), text)
    if (
        text.strip()
        and attribute(settings.get("color"), "val").upper() == "FFFFFF"
        and not _has_ground(run, settings)
    ):
        yield WHITE_TEXT
    font = font_mark(attribute(settings.get("rFonts"), "ascii"))
    for child in list(run):
        match local_name(child):
            case "t" if font or position:
                child.text = marked(child.text or "", font, position)
            case "sym":
                symbol = chr(int(attribute(child, "char"), 16))
                replace(
                    child,
                    sibling_kind(run, "t", marked(symbol, font_mark(attribute(child, "font")), position)),
                )
            case "noBreakHyphen":
                replace(child, sibling_kind(run, "t", marked("-", position)))
            case "ruby":
                replace(child, *child.findall("{*}rubyBase//{*}t"))
            case "instrText" if (child.text or "").split()[:1] in (["EQ"], ["SYMBOL"]):
                yield Note("equations or symbols that are written as fields are left out")
            case "fldChar" if value := _field_value(child):
                child.addprevious(sibling_kind(run, "t", value))


def _has_ground(run: Element, settings: Settings) -> bool:
    """Whether it may stand on a colour of its own, or on that of its paragraph, cell or shape."""
    holder = next(run.iterancestors("{*}p"), run)
    is_boxed = next(run.iterancestors("{*}tc", "{*}txbxContent"), None) is not None
    return (
        is_boxed or bool(settings.keys() & {"shd", "highlight"}) or holder.find("{*}pPr/{*}shd") is not None
    )


def _tick_bullets(numbering: Element) -> None:
    """anydoc shows the label of a numbered item, but no bullet."""
    bullets = {
        level: (
            attribute(level.find("{*}lvlText"), "val"),
            font_mark(attribute(level.find("{*}rPr/{*}rFonts"), "ascii")),
        )
        for level in numbering.iter("{*}lvl")
        if attribute(level.find("{*}numFmt"), "val") == "bullet"
    }
    for level, text in bullet_ticks(bullets).items():
        for setting in level.iterchildren("{*}numFmt", "{*}lvlText"):
            name = str(setting.tag).rpartition("}")[0] + "}val"
            setting.set(name, "decimal" if local_name(setting) == "numFmt" else text)


def _field_value(field: Element) -> str:
    """A classic form keeps a tick or a choice in the field's settings."""
    if (box := field.find("{*}ffData/{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return tick(is_on(box.find("{*}default") if state is None else state))
    entries = field.findall("{*}ffData/{*}ddList/{*}listEntry")
    default = attribute(field.find("{*}ffData/{*}ddList/{*}default"), "val", "0")
    chosen = int(attribute(field.find("{*}ffData/{*}ddList/{*}result"), "val", default))
    return attribute(entries[chosen], "val") if chosen < len(entries) else ""


def _accept_changes(part: Element) -> Iterator[Note]:
    if next(part.iter("{*}ins", "{*}del", "{*}moveTo"), None) is not None:
        yield CHANGES
    for row in list(part.iter("{*}tr")):
        if row.find("{*}trPr/{*}del") is not None:
            replace(row)


def _add_margins(package: Package, main: str, body: Element) -> Iterator[Note]:
    """anydoc reads no header or footer, so each that differs goes to the end of the body."""
    parts = package.parts(main, "header") + package.parts(main, "footer")
    for text, part in {"".join(map(str, part.itertext())).strip(): part for part in parts}.items():
        for picture in list(part.iter("{*}blip", "{*}imagedata")):
            replace(picture)
            yield PICTURES
        body.extend(map(copy.deepcopy, part) if text else ())


def _read_chunks(package: Package, main: str, body: Element, reading: Reading) -> Iterator[Note]:
    """Report generators put in whole files of HTML, RTF or DOCX, which Word converts as it opens them."""
    links = package.links(main)
    for chunk in list(body.iter("{*}altChunk")):
        try:
            name = links[attribute(chunk, "id")]
            pieces = list(reading.inner(package.read(name), name))
        except Exception as error:
            pieces = [Note(f"an embedded file is left out: {worded(error).message}")]
        yield from (
            PICTURES if isinstance(piece, Image) else piece
            for piece in pieces
            if isinstance(piece, Note | Image)
        )
        paragraph, run = sibling_kind(chunk, "p"), sibling_kind(chunk, "r")
        for line in "\n\n".join(piece for piece in pieces if isinstance(piece, str)).strip().splitlines():
            run.extend([sibling_kind(chunk, "t", line), sibling_kind(chunk, "br")])
        paragraph.append(run)
        replace(chunk, paragraph)


def _scans(package: Package, main: str, body: Element) -> list[Piece]:
    """A document of pictures alone is a scan."""
    if any((text.text or "").strip() for text in body.iter("{*}t")):
        return []
    links = package.links(main)
    scans: list[Piece] = []
    for number, picture in enumerate(body.iter("{*}blip"), start=1):
        name = links.get(attribute(picture, "embed"))
        data = package.read(name) if name else b""
        kind = media_type(data)
        scans.append(Image(data, kind, number) if kind else Note(f"picture {number} is left out"))
    return scans
