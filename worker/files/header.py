"""Parses the header of one GGUF file. Every count in it is checked before it is believed."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from haloq.worker.errors import ModelError
from haloq.worker.files.tensor_types import TENSOR_TYPES, TYPE_NAMES, tensor_bytes

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
# Value type ids, and the struct code of each that has a fixed size.
STRING, ARRAY = 8, 9
SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

MOST_HEADER_BYTES = 128 * 2**20
MOST_ARRAY_ITEMS = 2**22  # in all arrays together
MOST_ENTRIES = 2**16  # of keys, and of tensors
MOST_NAME_BYTES = 1024
MOST_AXES = 4
_READ_BYTES = 2**20
_SIGNATURE_BYTES = 64
_LENGTH = struct.Struct("<Q")


class Readable(Protocol):
    def read(self, nbytes: int, /) -> bytes: ...


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str  # a key of TENSOR_TYPES, such as "Q8_0"; or for a fork's own type, such as "number 137"
    shape: tuple[int, ...]  # fastest axis first: a matrix is (inputs, outputs)
    path: Path
    offset: int  # from the start of that file
    nbytes: int
    expert_stride: int = 0  # from one expert's matrix to the next one's, if others lie between
    scale: "TensorInfo | None" = None  # multiplies the matrix, or each expert's. A layout finds it

    @property
    def row_bytes(self) -> int:
        return tensor_bytes(self.type, self.shape[:1])


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    nbytes: int
    digest: bytes


def read_header(stream: Readable, path: Path) -> Header:
    """Reads little more than the header from `stream`, which need not be seekable."""
    reader = _Reader(stream, path)
    reader.check_signature()
    tensor_count = reader.count("tensors", MOST_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("keys", MOST_ENTRIES)):
        key = reader.text(MOST_NAME_BYTES)
        if key in metadata:
            raise reader.damaged(f"the key {key!r} appears twice")
        metadata[key] = reader.value(key)
    entries = [reader.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise reader.damaged("general.alignment is not a power of two")
    data_start = reader.position + -reader.position % alignment
    tensors = [
        TensorInfo(name, type_name, shape, path, data_start + offset, tensor_bytes(type_name, shape))
        for name, type_name, shape, offset in entries
    ]
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset % alignment or tensor.offset < end:
            raise reader.damaged(f"the tensor {tensor.name!r} is misaligned or overlaps another")
        end = tensor.offset + tensor.nbytes
    digest = hashlib.sha256(reader.data[: reader.position]).digest()
    return Header(path, metadata, tensors, reader.position, digest)


class _Reader:
    def __init__(self, stream: Readable, path: Path) -> None:
        self.data = bytearray()
        self.position = 0
        self._stream = stream
        self._path = path
        self._items_left = MOST_ARRAY_ITEMS

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {reason}. Download or convert it again.")

    def check_signature(self) -> None:
        while len(self.data) < _SIGNATURE_BYTES and (chunk := self._stream.read(_READ_BYTES)):
            self.data += chunk
        if not self.data.startswith(MAGIC):
            raise ModelError(f"{self._path} is not a GGUF file: {_describe_foreign(self.data)}.")
        self.position = len(MAGIC)
        version = self._scalar("I")
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self._path} is a big-endian GGUF file. haloq reads little-endian ones.")
        if version not in (2, 3):
            raise ModelError(f"{self._path} is GGUF version {version}. haloq reads versions 2 and 3.")

    def count(self, what: str, most: int) -> int:
        count: int = self._scalar("Q")
        if count > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self, most_bytes: int = MOST_HEADER_BYTES) -> str:
        start = self._advance(self.count("bytes for a string", most_bytes))
        try:
            return self.data[start : self.position].decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the string at byte {start:,} is not UTF-8") from None

    def value(self, key: str) -> Any:
        kind = self._scalar("I")
        if kind == STRING:
            return self.text()
        if kind != ARRAY:
            return self._scalar(self._code(kind, key))
        kind = self._scalar("I")
        count = self.count(f"items for {key!r}", self._items_left)
        self._items_left -= count
        if kind == STRING:
            return self._texts(count, key)
        return list(self._unpack(f"<{count}{self._code(kind, key)}"))

    def tensor_entry(self) -> tuple[str, str, tuple[int, ...], int]:
        name = self.text(MOST_NAME_BYTES)
        axes = self._scalar("I")
        if not 1 <= axes <= MOST_AXES:
            raise self.damaged(f"the tensor {name!r} has {axes} axes")
        *shape, type_id, offset = self._unpack(f"<{axes}QIQ")
        if type_id not in TYPE_NAMES:
            return name, f"number {type_id}", tuple(shape), offset
        type_name = TYPE_NAMES[type_id]
        if shape[0] % TENSOR_TYPES[type_name].block_values:
            raise self.damaged(f"rows of {name!r} have {shape[0]} values: not whole {type_name} blocks")
        return name, type_name, tuple(shape), offset

    def _code(self, kind: int, key: str) -> str:
        if kind not in SCALAR_CODES:
            raise self.damaged(f"the key {key!r} holds nested arrays or an unknown type ({kind})")
        return SCALAR_CODES[kind]

    def _texts(self, count: int, key: str) -> list[str]:
        """A vocabulary is most of a header, so this loop calls as little as it can."""
        texts = []
        data, end, loaded = self.data, self.position, len(self.data)
        for _ in range(count):
            start = end + _LENGTH.size
            if start > loaded:
                loaded = self._load(start)
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > loaded:
                loaded = self._load(end)
            try:
                texts.append(data[start:end].decode())
            except UnicodeDecodeError:
                raise self.damaged(f"item {len(texts)} of {key!r} is not UTF-8") from None
        self.position = end
        return texts

    def _scalar(self, code: str) -> Any:
        return self._unpack("<" + code)[0]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.data, self._advance(struct.calcsize(layout)))

    def _advance(self, nbytes: int) -> int:
        start = self.position
        self.position += nbytes
        self._load(self.position)
        return start

    def _load(self, end: int) -> int:
        if end > MOST_HEADER_BYTES:
            raise self.damaged(f"its header claims more than the limit of {MOST_HEADER_BYTES >> 20} MiB")
        while len(self.data) < end:
            chunk = self._stream.read(_READ_BYTES)
            if not chunk:
                raise ModelError(
                    f"{self._path} is cut short: it ends inside its header, after {len(self.data):,} bytes. "
                    "Download it again."
                )
            self.data += chunk
        return len(self.data)


def _describe_foreign(start: bytearray) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    if start[:64].lstrip().startswith(b"<"):
        return "it looks like a web page, so the download may have failed"
    if start[8:10] == b'{"':
        return "it looks like safetensors, so name the folder or the hf: repository that holds it"
    return f"it starts with {bytes(start[:4])!r}"
