"""SentencePiece's BPE, which GGUF calls `llama`: the pair that makes the best-scored token joins first."""

import heapq
from array import array
from collections.abc import Iterator, Mapping

from haloq.worker.files.gguf import GgufFile
from haloq.worker.frontend.windows import Window, in_windows

_SPACE = "\u2581"


class SentencePiece:
    def __init__(self, file: GgufFile, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._scores = file.numbers("tokenizer.ggml.scores")
        if len(self._scores) <= max(ids.values(), default=0):
            raise file.error("it has fewer token scores than tokens")
        self._bytes = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        if not self._bytes.keys() <= ids.keys():
            raise file.error("its SentencePiece vocabulary has no byte tokens, so it cannot spell every text")
        self.adds_space = file.flag("tokenizer.ggml.add_space_prefix", True)
        self.adds_bos = True

    def encode(self, text: str) -> Iterator["array[int]"]:
        return in_windows(text, self._window)

    def _window(self, text: str) -> Window:
        tokens: list[int] = []
        cuts, offset = [], 0
        for piece in self._pieces(text.replace(" ", _SPACE)):
            cuts.append((len(tokens), offset))
            offset += len(piece)
            if piece in self._ids:
                tokens.append(self._ids[piece])
            else:
                tokens += [self._ids[f"<0x{byte:02X}>"] for byte in piece.encode()]
        return Window(tokens, lambda: cuts)

    def decode(self, spelling: str) -> bytes:
        return self._bytes.get(spelling) or spelling.replace(_SPACE, " ").encode()

    def _pieces(self, text: str) -> list[str]:
        # A piece is known by where it starts. One that has joined its left neighbour ends at 0.
        ends = list(range(1, len(text) + 1))
        previous = list(range(-1, len(text)))
        pairs: list[tuple[float, int, int, int]] = []

        def offer(left: int) -> None:
            if left >= 0 and (right := ends[left]) < len(text):
                joined = text[left : ends[right]]
                if joined in self._ids and joined not in self._bytes:
                    heapq.heappush(pairs, (-self._scores[self._ids[joined]], left, right, ends[right]))

        for start in range(len(text)):
            offer(start)
        while pairs:
            _, left, right, end = heapq.heappop(pairs)
            if ends[left] == right and ends[right] == end:
                ends[left], ends[right], previous[end] = end, 0, left
                offer(previous[left])
                offer(left)
        return [text[start:end] for start, end in enumerate(ends) if end]
