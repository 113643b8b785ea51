"""Which files make up a model, by their names.

A *part* is a GGUF file of a split model. A *piece* is a stretch of one GGUF file's bytes, which a publisher
cut to fit the hub's limit.
"""

import re
from collections.abc import Collection
from itertools import count, takewhile
from pathlib import Path, PurePosixPath

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_PIECE = re.compile(r"(.*\.gguf)\.part[1-9]\d?(of[1-9]\d?)?")
_ENGRAM = re.compile(r"(?<![^\W_])engram[-_.]", re.IGNORECASE)
_ENCODER = re.compile(r"mmproj|[-_.]vision([-_.](BF16|F16|F32|Q8_0))?\.gguf$", re.IGNORECASE)
_DRAFT_OR_IMATRIX = re.compile(r"(?<![^\W_])dspark[-_.]|^(mtp|imatrix)[-_.]", re.IGNORECASE)


def part_names(name: str, present: Collection[str]) -> list[str]:
    """All parts of a model, present or not, given any of its files. Pieces go by the first one's name."""
    whole = piece[1] if (piece := _PIECE.fullmatch(name)) else name
    match = _PART.fullmatch(whole)
    if not match or not int(match[2]):
        return [piece_names(name, present)[0] if piece else _stored_as(name, present)]
    numbers = range(1, int(match[2]) + 1)
    parts = [_stored_as(f"{match[1]}-{number:05}-of-{match[2]}.gguf", present) for number in numbers]
    if parts[-1] not in present:
        # Quantisations of one model may share their Engram table, as a last part with a name of its own.
        beside = (PurePosixPath(each) for each in present if each.endswith(".gguf"))
        folder = PurePosixPath(name).parent
        tables = [str(each) for each in beside if each.parent == folder and _is_engram(each.name)]
        if len(tables) == 1:
            parts[-1] = tables[0]
    return parts


def piece_names(name: str, present: Collection[str]) -> list[str]:
    """All pieces of a part, as far as names tell, given any of them. Any other name stands alone."""
    match = _PIECE.fullmatch(name)
    if not match:
        return [name]
    if match[2]:
        return [f"{match[1]}.part{number}{match[2]}" for number in range(1, int(match[2][2:]) + 1)]
    names = (f"{match[1]}.part{number}" for number in count(1))
    return [next(names), next(names), *takewhile(present.__contains__, names)]


def models_among(present: Collection[str]) -> list[str]:
    """The first file of each model. Encoders, drafters and the like count only if there is nothing else."""
    wholes = {match[1] if (match := _PIECE.fullmatch(name)) else name for name in present}
    firsts = sorted({part_names(name, present)[0] for name in wholes if name.endswith(".gguf")})
    return [name for name in firsts if not is_companion(name)] or firsts


def is_companion(name: str) -> bool:
    name = PurePosixPath(name).name
    return _is_engram(name) or bool(_ENCODER.search(name) or _DRAFT_OR_IMATRIX.search(name))


def part_paths(path: Path) -> list[Path]:
    return [path.parent / name for name in part_names(path.name, _names_beside(path))]


def piece_paths(path: Path) -> list[Path]:
    if not _PIECE.fullmatch(path.name):
        return [path]
    return [path.with_name(name) for name in piece_names(path.name, _names_beside(path))]


def model_paths(path: Path) -> list[Path]:
    """Every piece of every part."""
    return [piece for part in part_paths(path) for piece in piece_paths(part)]


def _names_beside(path: Path) -> set[str]:
    try:
        return {each.name for each in path.parent.iterdir()}
    except OSError:  # opening the file will say what is wrong
        return set()


def _stored_as(name: str, present: Collection[str]) -> str:
    forms = (name, f"{name}.part1", *(f"{name}.part1of{total}" for total in range(2, 10)))
    return next((form for form in forms if form in present), name)


def _is_engram(name: str) -> bool:
    return bool(_ENGRAM.search(name)) and not _PART.fullmatch(name)
