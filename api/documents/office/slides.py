"""A PowerPoint presentation, slide by slide, with the speaker's notes."""

from collections.abc import Iterator

from lxml import etree

from haloq.api.documents.content import Note, Piece, Reading
from haloq.api.documents.notation import HIDDEN_TEXT, Mark, bullet_ticks, font_mark, marked
from haloq.api.documents.office.blocks import SLIDE, Writer, parse
from haloq.api.documents.office.package import Element, Package, attribute, replace

SPEAKER_NOTES = "Speaker's notes: "
_FIRST_SHAPE = f"""<sp xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"><txBody>
<p xmlns="http://schemas.openxmlformats.org/drawingml/2006/main"><pPr><buNone/></pPr><r><t>{SLIDE}</t></r></p>
</txBody></sp>"""


def read_pptx(data: bytes, reading: Reading) -> Iterator[Piece]:
    package = Package(data)
    main = package.main_part("ppt/presentation.xml")
    links = package.links(main)
    entries = package.xml(main).findall("{*}sldIdLst/{*}sldId")
    # An entry has two ids, and the one with a namespace is the link.
    names = [
        links[str(value)] for entry in entries for key, value in entry.items() if str(key).endswith("}id")
    ]
    yield from package.left_out()
    for name in dict.fromkeys(names):
        for part in (name, *package.links(name, "/notesSlide").values()):
            yield from _rewrite(package.xml(part))
        for placeholder in package.xml(name).findall(".//{*}ph[@type='ftr']"):
            replace(placeholder)  # or anydoc would skip the footer
        for shapes in package.xml(name).findall("{*}cSld/{*}spTree"):
            shapes.insert(0, etree.fromstring(_FIRST_SHAPE))
    shown = [package.xml(name).get("show") not in ("0", "false") for name in names]
    yield from Writer(parse(package.packed(), "pptx"), quote=SPEAKER_NOTES).slides(shown)


def _rewrite(slide: Element) -> Iterator[Note]:
    for shape in list(slide.iter("{*}sp", "{*}grpSp", "{*}graphicFrame", "{*}pic")):
        if attribute(shape.find("*/{*}cNvPr"), "hidden") in ("1", "true"):
            replace(shape)
            yield HIDDEN_TEXT
    for text in slide.iterfind(".//{*}r/{*}t"):
        settings = text.getprevious()
        rise = float(attribute(settings, "baseline", "0").rstrip("%"))
        position = Mark.RAISED if rise > 0 else Mark.LOWERED if rise < 0 else None
        is_symbol = "\uf000" <= (text.text or "")[:1] <= "\uf0ff"
        font = None if settings is None else settings.find("{*}sym" if is_symbol else "{*}latin")
        text.text = marked(text.text or "", font_mark(attribute(font, "typeface")), position)
    bullets = {
        text: (
            attribute(bullet, "char"),
            font_mark(attribute(paragraph.find("{*}pPr/{*}buFont"), "typeface")),
        )
        for paragraph in slide.iter("{*}p")
        for bullet in paragraph.iterfind("{*}pPr/{*}buChar")
        for text in paragraph.findall("{*}r/{*}t")[:1]
    }
    for text, ticked in bullet_ticks(bullets).items():
        text.text = f"{ticked} {text.text}"
