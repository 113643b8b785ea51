"""Byte-level BPE, which GGUF calls `gpt2`."""

import re
from array import array
from collections.abc import Iterator
from functools import lru_cache

import tokenizers
from tokenizers import pre_tokenizers

from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.vocabulary import BYTE_SPELLINGS, PreTokenizer
from haloq.worker.frontend.windows import Window, in_windows

# From a spelling to Latin-1. A character that spells no byte maps outside it.
_UNSPELL = dict.fromkeys(range(256), 0xFFFF) | {ord(letter): byte for byte, letter in BYTE_SPELLINGS.items()}
# Every pre-tokenizer cuts between a letter and these, so the two sides can be encoded apart.
_SEAM = re.compile("(?<=[A-Za-z\u0430-\u044f\u3041-\u3093\u4e00-\u9fa5])[ \u3002\uff0c]")
_STRETCH_CHARACTERS = 1024
_KEPT_STRETCHES = 1024


class ByteBpe:
    """Remembers recent stretches of text, so that a document is encoded once for all its questions."""

    def __init__(
        self, file: GgufFile, pre: PreTokenizer, ids: dict[str, int], added_words: list[str]
    ) -> None:
        merges = [merge.partition(" ")[::2] for merge in file.texts("tokenizer.ggml.merges", [])]
        if any(left + right not in ids for left, right in merges):
            raise file.error("one of its merges makes a token that is not in its vocabulary")
        try:
            model = tokenizers.models.BPE(ids, merges, ignore_merges=pre.whole_pieces)
        except Exception as error:  # the library has no class of its own
            raise file.error(f"its merges do not fit its vocabulary ({error})") from None
        self._tokenizer = tokenizers.Tokenizer(model)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.cuts]
        spell_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spell_bytes])
        if added_words:
            self._tokenizer.add_tokens(added_words)
        self._has_seams = not any(map(_SEAM.search, added_words))
        self._remembered = lru_cache(_KEPT_STRETCHES)(self._encode_whole)
        self.adds_space = False
        self.adds_bos = pre.adds_bos

    def encode(self, text: str) -> Iterator["array[int]"]:
        for stretch in _stretches(text) if self._has_seams else [text]:
            if len(stretch) <= 2 * _STRETCH_CHARACTERS:
                yield self._remembered(stretch)
            else:
                yield from in_windows(stretch, self._window)

    def decode(self, spelling: str) -> bytes:
        try:
            return spelling.translate(_UNSPELL).encode("latin-1")
        except UnicodeEncodeError:  # an added token, which some files give the ordinary type
            return spelling.encode()

    def _encode_whole(self, text: str) -> "array[int]":
        return array("I", self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _window(self, text: str) -> Window:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)

        def cuts() -> list[tuple[int, int]]:
            """Inside a piece only if it is huge, since a pattern may read the rest of a piece differently."""
            spans, pieces = encoding.offsets, encoding.word_ids
            whole = [at for at in range(1, len(spans)) if spans[at][0] >= spans[at - 1][1]]
            return [(at, spans[at][0]) for at in sorted(whole, key=lambda at: pieces[at] != pieces[at - 1])]

        return Window(encoding.ids, cuts)


def _stretches(text: str) -> Iterator[str]:
    start = 0
    while seam := _SEAM.search(text, start + _STRETCH_CHARACTERS):
        yield text[start : seam.start()]
        start = seam.start()
    yield text[start:]
