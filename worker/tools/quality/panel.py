"""Reads a quality panel in ds4's format: prompts, and the answers that the model's maker gave to them."""

import codecs
import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from haloq.api.wire.errors import HaloqError

_GENERAL_100 = "deepseek-v4.1-flash-20260910-general"


@dataclass(frozen=True)
class ReferenceToken:
    data: bytes
    logprob: float
    likeliest: bytes


@dataclass(frozen=True)
class Case:
    id: str
    prompt: str
    continuation: str
    reference: list[ReferenceToken]  # empty if the panel has no responses
    reference_prompt_tokens: int | None


@dataclass(frozen=True)
class Panel:
    cases: list[Case]
    is_general_100: bool


def manifest_of(path: Path) -> Path:
    """`path` is a panel's folder or its manifest."""
    return (path / "manifest.tsv" if path.is_dir() else path).resolve()


def read_panel(path: Path) -> Panel:
    manifest = manifest_of(path)
    cases: dict[str, Case] = {}
    general = True
    for number, line in enumerate(_read_text(manifest).splitlines(), 1):
        fields = [field.strip().strip('"') for field in line.strip().split("\t")[:4]]
        if not fields[0] or fields[0].startswith("#"):
            continue
        place = f"{manifest}, line {number}"
        if len(fields) < 3:
            raise HaloqError(
                f"{place}: needs id, prompt file, continuation file and response file, with tabs"
            )
        if fields[0] in cases:
            raise HaloqError(f"{place}: the id {fields[0]} is used twice")
        prompt, continuation, *response = (_find(manifest, name, place) for name in fields[1:])
        reference = _read_response(response[0]) if response else ([], None)
        cases[fields[0]] = Case(fields[0], _read_text(prompt), _read_text(continuation), *reference)
        general &= _GENERAL_100 in PurePosixPath(fields[1]).parts
    if not cases:
        raise HaloqError(f"{manifest} lists no cases")
    return Panel(list(cases.values()), general and len(cases) == 100)


def _find(manifest: Path, name: str, place: str) -> Path:
    """A name starts at the root of ds4's checkout, but the panel's folder may have been copied out of it."""
    copied = manifest.parent.joinpath(*PurePosixPath(name).parts[-2:])
    for path in [*(folder / name for folder in manifest.parents), copied]:
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return path
    raise HaloqError(f"{place}: there is no file {name[:200]!r} in this folder or one above it")


def _read_text(path: Path) -> str:
    """Every character counts, so line ends stay as they are."""
    try:
        data = path.read_bytes()
        return data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except OSError as error:
        raise HaloqError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise HaloqError(f"{path} is not UTF-8 text (see byte {error.start})") from None


def _read_response(path: Path) -> tuple[list[ReferenceToken], int | None]:
    try:
        response = json.loads(_read_text(path))
        entries = (response["choices"][0].get("logprobs") or {}).get("content") or []
        tokens = [
            ReferenceToken(_bytes(entry), float(entry["logprob"]), _bytes(entry["top_logprobs"][0]))
            for entry in entries
            if entry.get("top_logprobs")
        ]
        return tokens, (response.get("usage") or {}).get("prompt_tokens")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise HaloqError(f"{path} is not a chat completion in JSON: {error!r}") from None


def _bytes(entry: dict[str, Any]) -> bytes:
    return bytes(list(entry["bytes"])) if entry.get("bytes") else str(entry["token"]).encode()
