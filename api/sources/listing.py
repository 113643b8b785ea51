"""The files that folders and patterns stand for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from haloq.api.wire.source import UnreadableSourceError

# What systems and programs leave beside a user's files: hidden files, locks, backups, unfinished downloads.
_CLUTTER = re.compile(
    r"[.].*|~[$].*|.*~|.*[.](part|partial|crdownload|download|tmp)|thumbs[.]db|desktop[.]ini|__MACOSX|Icon\r",
    re.IGNORECASE | re.DOTALL,
)


def is_pattern(text: str) -> bool:
    """What exists under its very name is no pattern, brackets or not."""
    path = Path(text)
    missing = takewhile(lambda part: not os.path.lexists(part), [path, *path.parents])
    return any(re.search(r"[*?[]", part.name) for part in missing)


def list_files(places: Sequence[str], excluded: Sequence[Path] = ()) -> dict[str, Path]:
    """By name, in order. A name is the path from the folder that all the places have in common."""
    roots, paths = zip(*map(_expand, places), strict=True)
    root = Path(os.path.commonpath(roots))
    # A results folder that is the source itself cannot be left out as a whole.
    left_out = {path.resolve() for path in excluded} - {root.resolve()}
    files = {
        _printable(file.relative_to(root).as_posix()): file
        for matches in paths
        for match in matches
        if left_out.isdisjoint(
            Path(os.path.realpath(match)).parents[: max(0, len(match.parents) - len(root.parts))]
        )
        for file in _walk(match, left_out, frozenset())
    }
    return dict(sorted(files.items()))


def _expand(place: str) -> tuple[Path, list[Path]]:
    path = Path(os.path.abspath(Path(place).expanduser()))  # noqa: PTH100 (it folds `..`, and keeps links)
    root = next(parent for parent in [path, *path.parents] if not is_pattern(str(parent)))
    try:
        if root == path and not root.is_dir():
            path.stat()
            return path.parent, [path]
        next(root.iterdir(), None)
    except OSError as error:
        raise UnreadableSourceError(root, error) from None
    if root == path:
        return root, [root]
    matches = map(Path, glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    return root, [root / match for match in matches if not any(map(_CLUTTER.fullmatch, match.parts))]


def _walk(path: Path, left_out: set[Path], ancestors: frozenset[Path]) -> Iterator[Path]:
    real = Path(os.path.realpath(path))
    if real in left_out or real in ancestors:
        return
    try:
        entries = [entry for entry in path.iterdir() if not _CLUTTER.fullmatch(entry.name)]
    except OSError:
        yield path  # a file, or something that will fail under its own name
        return
    for entry in entries:
        yield from _walk(entry, left_out, ancestors | {real})


def _printable(name: str) -> str:
    """Bytes that are not UTF-8 are spelled out."""
    return os.fsencode(name).decode(errors="backslashreplace")
