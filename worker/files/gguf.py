"""A model in GGUF, in one file or split over several."""

import hashlib
import math
import os
import re
import reprlib
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from haloq.worker.errors import ModelError
from haloq.worker.files.header import Header, TensorInfo, read_header

__all__ = ["GgufFile", "TensorInfo", "open_gguf", "part_names", "read_tensor_bytes"]

_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_WHOLE_DIGEST_BYTES = 64 * 2**20
_DIGEST_SAMPLES = 4096
_SAMPLE_BYTES = 1024
_SLOW_HEADER_BYTES = 2**18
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
        whole = sum(tensor.nbytes for tensor in self.tensors.values()) <= _WHOLE_DIGEST_BYTES
        samples = None if whole else max(3, _DIGEST_SAMPLES // len(self.tensors))
        for header in self._headers:
            digest.update(header.digest)
            spans = [(tensor, *span) for tensor in header.tensors for span in _spans(tensor, samples)]
            with _open(header.path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for tensor, start, nbytes in spans:  # so that the disk works on many at once
                    os.posix_fadvise(file.fileno(), tensor.offset + start, nbytes, os.POSIX_FADV_WILLNEED)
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
    """`path` may be any part of a split model. `header_only` accepts files that end after their headers."""
    named = _read_part(Path(path).absolute(), header_only)
    part_count = named.metadata.get("split.count", 1)
    if part_count in (0, 1):
        return GgufFile([named])

    paths = [named.path.with_name(name) for name in part_names(named.path.name)]
    if len(paths) != part_count:
        raise ModelError(
            f"{named.path} is one of {reprlib.repr(part_count)} parts, but its name does not say so. "
            "Keep the parts' own names, such as model-00001-of-00003.gguf."
        )
    if missing := [part.name for part in paths if not part.exists()]:
        raise ModelError(
            f"{named.path} is split into {part_count} parts, and {len(missing)} of them are missing "
            f"from its folder, first {missing[0]}."
        )
    headers = [named if part == named.path else _read_part(part, header_only) for part in paths]
    tensor_count = sum(len(header.tensors) for header in headers)
    for number, header in enumerate(headers):
        found = [header.metadata.get(key) for key in ("split.no", "split.count", "split.tensors.count")]
        if found != [number, part_count, tensor_count]:
            raise ModelError(
                f"{header.path} is not part {number + 1} of {part_count} of a model with {tensor_count} "
                "tensors. The parts may come from different downloads."
            )
    return GgufFile(headers)


def part_names(name: str) -> list[str]:
    """The names of all parts of a split model, given one of them. Any other name stands alone."""
    match = _PART_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def read_tensor_bytes(tensor: TensorInfo) -> bytes:
    """For small tensors: this goes through the page cache."""
    with _open(tensor.path) as file:
        return _read(file, tensor, 0, tensor.nbytes)


def _spans(tensor: TensorInfo, samples: int | None) -> list[tuple[int, int]]:
    """The start and the length of evenly spread samples, or of all of the tensor."""
    if samples is None or tensor.nbytes <= samples * _SAMPLE_BYTES:
        return [(0, tensor.nbytes)] if tensor.nbytes else []
    last = tensor.nbytes - _SAMPLE_BYTES
    return [(last * sample // (samples - 1), _SAMPLE_BYTES) for sample in range(samples)]


def _read_part(path: Path, header_only: bool) -> Header:
    with _open(path) as file:
        header = _parse_once(file, path)
        file_bytes = os.fstat(file.fileno()).st_size
    cut = [tensor for tensor in header.tensors if tensor.offset + tensor.nbytes > file_bytes]
    if cut and not header_only:
        raise ModelError(
            f"{path} is cut short: it has {file_bytes:,} of {max(t.offset + t.nbytes for t in cut):,} bytes, "
            f"so the tensor {cut[0].name} is incomplete. Finish or repeat the download."
        )
    return header


def _parse_once(file: BinaryIO, path: Path) -> Header:
    """An engine opens its model several times, and a vocabulary is far quicker to hash than to parse."""
    known = _last_slow_header.get(path)
    if known and hashlib.sha256(os.pread(file.fileno(), known.nbytes, 0)).digest() == known.digest:
        return known
    header = read_header(file, path)
    if header.nbytes >= _SLOW_HEADER_BYTES:
        _last_slow_header.clear()
        _last_slow_header[path] = header
    return header


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file. Name a .gguf file.")
        with path.open("rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from None


def _read(file: BinaryIO, tensor: TensorInfo, start: int, nbytes: int) -> bytes:
    if tensor.offset + tensor.nbytes > os.fstat(file.fileno()).st_size:
        raise ModelError(f"{tensor.path} is cut short: the tensor {tensor.name} is incomplete.")
    return os.pread(file.fileno(), nbytes, tensor.offset + start)
