"""Text to tokens and back, from a GGUF's metadata. Text never becomes a marker, whatever it spells."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from haloq.api.documents.encodings import composed
from haloq.api.wire.errors import RequestError
from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    read_pre_tokenizer,
)
from haloq.worker.frontend.byte_bpe import ByteBpe
from haloq.worker.frontend.sentencepiece import SentencePiece

# Of the tokens that a model's makers added, these are markers and the others are words.
_MARKUP = re.compile(r"[<\[|｜]")
_SAMPLE_CHARACTERS = 2**15
_LONGEST_OPENING = 256
# Files often name only one of the tokens that end a turn.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class Marker:
    """A special token, by its spelling."""

    spelling: str


class Tokenizer:
    def __init__(self, file: GgufFile, markers: Iterable[Marker] = ()) -> None:
        """`markers` are special even if the file gives them the ordinary type."""
        pre_tokenizer = read_pre_tokenizer(file)
        self._spellings = file.texts("tokenizer.ggml.tokens")
        self.size = len(self._spellings)
        self._types = file.integers("tokenizer.ggml.token_type", [NORMAL] * self.size)
        if len(self._types) != self.size:
            raise file.error(f"it has {self.size} tokens but {len(self._types)} token types")

        ids = dict(zip(self._spellings, itertools.count()))
        self.markers = {marker.spelling: ids[marker.spelling] for marker in markers if marker.spelling in ids}
        added_words = []
        for token, (spelling, type_) in enumerate(zip(self._spellings, self._types, strict=True)):
            if type_ == USER_DEFINED and not _MARKUP.search(spelling):
                added_words.append(spelling)
            elif type_ not in (NORMAL, BYTE) and spelling:
                self.markers[spelling] = token
        self._encoder: ByteBpe | SentencePiece
        if pre_tokenizer:
            self._encoder = ByteBpe(file, pre_tokenizer, ids, added_words)
        else:
            self._encoder = SentencePiece(file, {s: id_ for s, id_ in ids.items() if s not in self.markers})

        # All of Qwen's tokenizers do, but older files do not say so.
        self._composes = file.flag("tokenizer.ggml.normalizer.nfc", file.architecture.startswith("qwen"))
        self.bos, self.eos = self._named(file, "bos"), self._named(file, "eos")
        self._adds_bos = file.flag("tokenizer.ggml.add_bos_token", self._encoder.adds_bos)
        ends = [
            self.eos,
            self._named(file, "eot"),
            self._named(file, "eom"),
            *map(self.markers.get, _TURN_ENDS),
        ]
        self.end_tokens = list(dict.fromkeys(token for token in ends if token is not None))
        if not self.end_tokens:
            raise file.error("the key tokenizer.ggml.eos_token_id is missing")

    def encode(self, text: str) -> list[int]:
        """Adds nothing: no first token and no leading space."""
        return self.encode_verbatim(self._normal(text))

    def encode_verbatim(self, text: str) -> list[int]:
        """Tokens that spell these very characters."""
        return list(itertools.chain.from_iterable(self._encoder.encode(text)))

    def count(self, text: str, most: int) -> int:
        """Keeps no tokens. Past `most`, the rest of the text is estimated."""
        count = 0
        for tokens in self._encoder.encode(self._normal(text)):
            if (count := count + len(tokens)) > most:
                sample = text[:_SAMPLE_CHARACTERS]
                return max(count, len(self.encode(sample)) * len(text) // len(sample))
        return count

    def spelt_marker(self, text: str) -> str | None:
        """The first marker that a text spells."""
        return found[0] if (found := self._any_marker.search(text)) else None

    def opening_marker(self, text: str) -> str | None:
        """The marker that a text begins with."""
        return found[0] if (found := self._any_marker.match(text[:_LONGEST_OPENING].lstrip())) else None

    def with_markers(self, text: str) -> list[str | Marker]:
        """For a sender who says that the markers in a text are meant as such."""
        pieces = enumerate(self._any_marker.split(text))
        return [Marker(piece) if index % 2 else piece for index, piece in pieces if piece]

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        spellings = sorted(self.markers, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def encode_segments(self, segments: Iterable[str | Marker]) -> list[int]:
        """Neighbouring texts are encoded as one."""
        tokens = []
        for is_text, run in itertools.groupby(segments, lambda segment: isinstance(segment, str)):
            if not is_text:
                tokens += [self.marker_id(marker) for marker in run if isinstance(marker, Marker)]
            elif text := "".join(map(str, run)):
                tokens += self.encode(" " + text if self._encoder.adds_space else text)
        return tokens

    @property
    def opening(self) -> list[int]:
        """What stands before a prompt that no chat format has opened."""
        return [self.bos] if self._adds_bos and self.bos is not None else []

    def marker_id(self, marker: Marker) -> int:
        if marker.spelling not in self.markers:
            raise RequestError(f"This request needs the token {marker.spelling}, which the model lacks.")
        return self.markers[marker.spelling]

    def spelling(self, token: int) -> str:
        return self._spellings[token]

    def token_bytes(self, token: int) -> bytes:
        """A token may end inside a character."""
        spelling = self._spellings[token]
        return self._encoder.decode(spelling) if self._types[token] in (NORMAL, BYTE) else spelling.encode()

    def is_control(self, token: int) -> bool:
        return self._types[token] in (UNKNOWN, CONTROL, UNUSED)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def _normal(self, text: str) -> str:
        return composed(text) if self._composes else text

    def _named(self, file: GgufFile, name: str) -> int | None:
        token = file.integer(f"tokenizer.ggml.{name}_token_id", -1)
        if token >= self.size:
            raise file.error(f"its {name} token is {token}, but it has only {self.size} tokens")
        return token if token >= 0 else None
