"""A model in GGUF, in one file or split over several."""

import hashlib
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from haloq.worker.errors import ModelError
from haloq.worker.files.header import DEFAULT_ALIGNMENT, Header, TensorInfo, read_header
from haloq.worker.files.joined import JoinedFile, open_joined
from haloq.worker.files.parts import part_paths, piece_paths

__all__ = ["GgufFile", "TensorInfo", "open_gguf", "read_tensor_bytes"]

WHOLE_DIGEST_BYTES = 64 * 2**20
_DIGEST_SAMPLES = 4096
_SAMPLE_BYTES = 1024
_SLOW_HEADER_BYTES = 2**18
_MIXED_DOWNLOADS = "The parts may come from different downloads."
_last_slow_header: dict[Path, Header] = {}


class GgufFile:
    """The keys and tensor positions of a model. It holds no file open.

    The getters take a whole key, such as "llama.block_count". Without a default the key must be present.
    """

    def __init__(self, headers: Sequence[Header]) -> None:
        self._headers = headers
        self.path = headers[0].path
        self.metadata: Mapping[str, Any] = headers[0].metadata  # arrays are lists, which nobody may change
        tensors: dict[str, TensorInfo] = {}
        for header in headers:
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise self.error(f"the tensor {tensor.name!r} appears twice")
        self.tensors: Mapping[str, TensorInfo] = tensors
        self.architecture = self.text("general.architecture")

    @property
    def context_length(self) -> int:
        hugging_face_key = f"{self.architecture}.max_position_embeddings"
        if hugging_face_key in self.metadata:
            return self.integer(hugging_face_key)
        return self.integer(f"{self.architecture}.context_length")

    def with_types(self, replaced: Mapping[str, str]) -> "GgufFile":
        """As if its tensors of some types had others. For questions about the header alone."""
        return GgufFile(
            [
                replace(
                    header, tensors=[replace(t, type=replaced.get(t.type, t.type)) for t in header.tensors]
                )
                for header in self._headers
            ]
        )

    def error(self, reason: str) -> ModelError:
        return ModelError(f"{self.path}: {reason}.")

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._one(key, default, "an integer", (int,)))

    def number(self, key: str, default: float | None = None) -> float:
        return self._finite(key, self._one(key, default, "a number", (int, float)))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._one(key, default, "a string", (str,)))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._one(key, default, "true or false", (bool,)))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        return self._many(key, default, "a list of integers", (int,))

    def numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        return [
            self._finite(key, item) for item in self._many(key, default, "a list of numbers", (int, float))
        ]

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return self._many(key, default, "a list of strings", (str,))

    def digest(self) -> str:
        """Covers the header and the weights: all of a small model, samples of each tensor of a large one."""
        digest = hashlib.sha256()
        whole = sum(tensor.nbytes for tensor in self.tensors.values()) <= WHOLE_DIGEST_BYTES
        samples = None if whole else max(3, _DIGEST_SAMPLES // len(self.tensors))
        for header in self._headers:
            digest.update(header.digest)
            spans = [(tensor, *span) for tensor in header.tensors for span in _spans(tensor, samples)]
            with open_joined(header.path) as file:
                file.advise(0, file.nbytes, os.POSIX_FADV_RANDOM)
                for tensor, start, nbytes in spans:  # so that the disk works on many at once
                    file.advise(tensor.offset + start, nbytes, os.POSIX_FADV_WILLNEED)
                for span in spans:
                    digest.update(_read(file, *span))
        return digest.hexdigest()

    def _one(self, key: str, default: Any, wanted: str, types: tuple[type, ...]) -> Any:
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the key {key} is missing")
        if type(value) not in types:
            raise self.error(f"the key {key} must be {wanted}, but is {reprlib.repr(value)}")
        return value

    def _many(self, key: str, default: Any, wanted: str, types: tuple[type, ...]) -> list[Any]:
        items: list[Any] = self._one(key, default, wanted, (list,))
        if items and type(items[0]) not in types:
            raise self.error(f"the key {key} must be {wanted}, but is {reprlib.repr(items)}")
        return items

    def _finite(self, key: str, value: float) -> float:
        if not math.isfinite(value):
            raise self.error(f"the key {key} must be finite, but holds {value}")
        return float(value)


def open_gguf(path: str | Path, header_only: bool = False) -> GgufFile:
    """`path` may be any of the model's files. `header_only` accepts files that end after their headers."""
    named = _read_part(piece_paths(Path(path).absolute())[0], header_only)
    part_count = named.metadata.get("split.count", 1)
    if part_count in (0, 1):
        return GgufFile([named])

    paths = part_paths(named.path)
    if len(paths) != part_count:
        raise ModelError(
            f"{named.path} is one of {reprlib.repr(part_count)} parts, but its name does not say so. "
            "Keep the parts' own names, such as model-00001-of-00003.gguf."
        )
    if missing := [part.name for part in paths if not part.exists()]:
        raise ModelError(
            f"{named.path} is split into {part_count} parts, and {len(missing)} of them are missing "
            f"from its folder, first {missing[0]}. "
            "An Engram file can stand for the last, if it is the only one there."
        )
    headers = [named if part == named.path else _read_part(part, header_only) for part in paths]
    for number, header in enumerate(headers):
        if [header.metadata.get(key) for key in ("split.no", "split.count")] != [number, part_count]:
            raise ModelError(f"{header.path} is not part {number + 1} of {part_count}. {_MIXED_DOWNLOADS}")
    tensor_count = sum(len(header.tensors) for header in headers)
    for header in headers:
        # Quantisations may share a last part with a name of its own, so its count need not be this one's.
        if "-of-" in header.path.name and header.metadata.get("split.tensors.count") != tensor_count:
            raise ModelError(
                f"{header.path} is no part of a model with {tensor_count} tensors. {_MIXED_DOWNLOADS}"
            )
    return GgufFile(headers)


def read_tensor_bytes(tensor: TensorInfo) -> bytes:
    """For small tensors: this goes through the page cache."""
    with open_joined(tensor.path) as file:
        return _read(file, tensor, 0, tensor.nbytes)


def _spans(tensor: TensorInfo, samples: int | None) -> list[tuple[int, int]]:
    """The start and the length of evenly spread samples, or of all of the tensor."""
    if samples is None or tensor.nbytes <= samples * _SAMPLE_BYTES:
        return [(0, tensor.nbytes)] if tensor.nbytes else []
    last = tensor.nbytes - _SAMPLE_BYTES
    return [(last * sample // (samples - 1), _SAMPLE_BYTES) for sample in range(samples)]


def _read_part(path: Path, header_only: bool) -> Header:
    with open_joined(path) as file:
        header = _parse_once(file, path)
        file_bytes = file.nbytes
    if not header_only:
        _check_pieces(header, file_bytes)
    cut = [tensor for tensor in header.tensors if tensor.offset + tensor.nbytes > file_bytes]
    if cut and not header_only:
        raise ModelError(
            f"{path} is cut short: it has {file_bytes:,} of {max(t.offset + t.nbytes for t in cut):,} bytes, "
            f"so the tensor {cut[0].name} is incomplete. Finish or repeat the download."
        )
    return header


def _check_pieces(header: Header, file_bytes: int) -> None:
    """A piece of the wrong length would shift all that follows it."""
    pieces = piece_paths(header.path)
    if len(pieces) == 1:
        return
    if missing := [piece.name for piece in pieces if not piece.exists()]:
        raise ModelError(f"{header.path} goes on in {missing[0]}, which is missing from its folder.")
    end = max((tensor.offset + tensor.nbytes for tensor in header.tensors), default=header.nbytes)
    if file_bytes not in (end, end + -end % header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)):
        raise ModelError(
            f"{header.path} and the pieces after it have {file_bytes:,} bytes, but the model has {end:,}. "
            "One is missing, cut short or from another download."
        )


def _parse_once(file: JoinedFile, path: Path) -> Header:
    """An engine opens its model several times, and a vocabulary is far quicker to hash than to parse."""
    known = _last_slow_header.get(path)
    if known and hashlib.sha256(file.read_at(0, known.nbytes)).digest() == known.digest:
        return known
    header = read_header(file, path)
    if header.nbytes >= _SLOW_HEADER_BYTES:
        _last_slow_header.clear()
        _last_slow_header[path] = header
    return header


def _read(file: JoinedFile, tensor: TensorInfo, start: int, nbytes: int) -> bytes:
    if tensor.offset + tensor.nbytes > file.nbytes:
        raise ModelError(f"{tensor.path} is cut short: the tensor {tensor.name} is incomplete.")
    return file.read_at(tensor.offset + start, nbytes)
