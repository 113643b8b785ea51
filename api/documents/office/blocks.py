"""Writes anydoc's model of a document as text. Its own Markdown escapes characters, which spoils a quote."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import anydoc

from haloq.api.documents.content import Label, Note, Piece, Place, encrypted, too_large, unreadable
from haloq.api.documents.notation import PICTURES, Mark, list_number, marked, spell, table, tick

SLIDE = "\ufdee"  # a paragraph of just this begins a slide, whose bounds anydoc does not keep
_LIST_STYLES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}

Marks = Callable[[anydoc.Style], Sequence[Mark | None]]


@dataclass(frozen=True)
class Sheet:
    name: str
    shown: bool
    notes: Sequence[Note] = ()


def parse(data: bytes, kind: anydoc.Format) -> anydoc.Document:
    try:
        return anydoc.to_document(data, kind)
    except anydoc.EncryptedError:
        raise encrypted("document") from None
    except anydoc.ResourceLimitError as error:
        raise too_large(f"the document is too large or too deeply nested: split it ({error})") from None
    except anydoc.ConvertError as error:
        raise unreadable(f"the file is damaged ({str(error)[:200]})") from None


def struck(style: anydoc.Style) -> Sequence[Mark | None]:
    return [Mark.STRUCK if style.strike else None]


class Writer:
    def __init__(self, document: anydoc.Document, marks: Marks = struck, quote: str = "> ") -> None:
        self._blocks = document.blocks
        self._footnotes = document.notes
        self._numbers = {note.id: f"{note.kind} {at}" for at, note in enumerate(self._footnotes, start=1)}
        self._marks = marks
        self._quote = quote
        self._has_pictures = False

    def whole(self) -> Iterator[Piece]:
        yield from self._pieces(self._blocks)
        for note in self._footnotes:
            yield from spell(f"[{self._numbers[note.id]}] {self._text(note.blocks, ' ')}")

    def slides(self, shown: Sequence[bool]) -> Iterator[Piece]:
        slides: list[list[anydoc.Block]] = []
        for block in self._blocks:
            if [inline.text for inline in block.content or ()] == [SLIDE]:
                slides.append([])
            elif slides:
                slides[-1].append(block)
        if len(slides) != len(shown):
            raise unreadable(f"the file is damaged: {len(slides)} of its {len(shown)} slides can be read")
        for number, (blocks, is_shown) in enumerate(zip(slides, shown, strict=True), start=1):
            yield Place("slide", number)
            if is_shown:
                yield Label(f"Slide {number}")
                yield from self._pieces(blocks)
            else:
                yield Note("a hidden slide is left out")

    def sheets(self, sheets: Sequence[Sheet]) -> Iterator[Piece]:
        """anydoc heads each sheet that holds something with its name, unless there is only one."""
        content: dict[str, list[anydoc.Block]] = {}
        name = next((_key(sheet.name) for sheet in sheets if sheet.shown), "")
        for block in self._blocks:
            if block.kind == "heading":
                name = _key(self._inline(block.content))
            else:
                content.setdefault(name, []).append(block)
        for number, sheet in enumerate(sheets, start=1):
            yield Place("sheet", number)
            blocks = content.pop(_key(sheet.name), [])
            if not sheet.shown:
                yield Note(f'the hidden sheet "{sheet.name}" is left out')
                continue
            yield from sheet.notes
            if blocks:
                yield Label(f"Sheet {number}: {sheet.name}")
                yield from self._pieces(blocks)
        if content:
            raise unreadable("the file is damaged: it has a sheet that its index lacks")

    def _pieces(self, blocks: Sequence[anydoc.Block]) -> Iterator[Piece]:
        self._has_pictures = False
        for piece in spell(self._text(blocks)):
            yield re.sub(r"\n{3,}", "\n\n", piece) if isinstance(piece, str) else piece
        if self._has_pictures:
            yield PICTURES

    def _text(self, blocks: Sequence[anydoc.Block], between: str = "\n\n") -> str:
        return between.join(text for block in blocks if (text := self._block(block)).strip())

    def _block(self, block: anydoc.Block) -> str:
        if items := block.list:
            return "\n".join(self._items(items))
        if grid := block.table:
            rows = [[self._text(slot.cell.blocks) if slot.cell else "" for slot in row] for row in grid.grid]
            return (
                "\n".join(row[0] for row in rows if row)
                if max(map(len, rows), default=0) < 2
                else table(rows)
            )
        if block.kind == "block_quote":
            return self._quote + self._text(block.blocks or ())
        if block.kind == "math":
            return f"${block.text}$"
        text = block.text or self._inline(block.content).strip()
        return f"{'#' * (block.level or 1)} {text}" if block.kind == "heading" and text else text

    def _items(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, start=items.start):
            counted = list_number(number, _LIST_STYLES.get(items.marker, "1")) + "."
            label = item.marker_label or ("-" if items.marker == "bullet" else counted)
            yield f"{label} " + self._text(item.blocks, "\n").replace("\n", "\n  ")

    def _inline(self, inlines: Sequence[anydoc.Inline] | None) -> str:
        return "".join(map(self._run, inlines or ()))

    def _run(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "text" if style := inline.style:
                return marked(inline.text or "", *self._marks(style))
            case "image":
                self._has_pictures = True
                return ""
            case "note_ref":
                return f" [{self._numbers.get(inline.note_id or '', 'footnote')}]"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return tick(bool(inline.checked))
            case "line_break":
                return "\n"
        return self._inline(inline.content)


def _key(name: str) -> str:
    return "".join(char for char in name if char.isprintable() and not char.isspace())
