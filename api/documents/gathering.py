"""Puts the pieces that a reader sends together, within the limits of one file."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from haloq.api.documents.content import (
    MAX_PAGES_BYTES,
    MAX_TEXT_CHARACTERS,
    Document,
    Image,
    Label,
    Note,
    Piece,
    Place,
    too_large,
)
from haloq.api.documents.encodings import tidy
from haloq.api.wire.errors import RequestError

_BETWEEN = "\n\n"
_MOST_NOTES = 50


def gather(pieces: Iterable[Piece]) -> Document:
    document, place = Document(), Place()
    texts: list[str] = []
    noted: dict[str, dict[Place, None]] = {}
    characters = image_bytes = 0
    for piece in pieces:
        joint = len(_BETWEEN) if texts else 0
        if isinstance(piece, Note):
            noted.setdefault(piece.text, {})[place] = None
        elif isinstance(piece, Place):
            document.places.append((characters + joint, place := piece))
        elif isinstance(piece, Image):
            document.parts += [_BETWEEN.join(texts), piece] if texts else [piece]
            document.image_places.append(place)
            texts, image_bytes = [], image_bytes + len(piece.data)
        elif text := tidy(f"[{piece.text}]" if isinstance(piece, Label) else piece):
            texts.append(text)
            characters += joint + len(text)
            document.has_text |= isinstance(piece, str)
        if characters > MAX_TEXT_CHARACTERS:
            raise too_large(f"the file has more than {MAX_TEXT_CHARACTERS:,} characters: split it")
        if image_bytes > MAX_PAGES_BYTES:
            raise too_large(f"its images take more than {MAX_PAGES_BYTES // 2**20} MiB: split it")
    document.parts += [_BETWEEN.join(texts)] if texts else []
    notes = [": ".join(filter(None, [name_places(list(places)), text])) for text, places in noted.items()]
    more = len(notes) - _MOST_NOTES
    document.notes = notes[:_MOST_NOTES] + ([f"and {more:,} more notes"] if more > 0 else [])
    if not document.has_text and not document.image_places:
        reason = "; ".join(["the file is empty: it has no text and no image", *document.notes])
        raise RequestError(reason, "empty_file")
    return document


def name_places(places: Sequence[Place]) -> str:
    """Such as `pages 1-3, 7; bill.pdf, page 2`."""
    names = []
    for (attachment, unit), group in groupby(places, lambda place: (place.attachment, place.unit)):
        numbers = sorted({place.number for place in group if place.number})
        runs = [
            [number for _, number in run]
            for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        ]
        spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        numbered = f"{unit}{'s' * (len(numbers) > 1)} {spans}" if numbers else ""
        names.append(", ".join(filter(None, [attachment, numbered])))
    return "; ".join(names if names == [""] else [name or "the mail itself" for name in names])
