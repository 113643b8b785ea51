"""What the `tokenizer.ggml` keys mean, for those who read them and those who write them."""

from typing import NamedTuple

from haloq.worker.files.gguf import GgufFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the values of `token_type`

# Byte-level BPE lets printable bytes stand for themselves, and moves the others to U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_SPELLINGS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(_MOVED)
}

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

GPT2_CUT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT_CUT = r"\p{N}"
_LLAMA3 = (rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}|{_SPACES}",)
_QWEN2 = (rf"{_WORDS}|\p{{N}}|{_SYMBOLS}|{_SPACES}",)
# As Qwen2's, but a combining mark counts as a letter.
_QWEN35 = (_QWEN2[0].replace(r"]?\p{L}+", r"]?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),)
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


class PreTokenizer(NamedTuple):
    cuts: tuple[str, ...]  # the patterns that cut a text into pieces, one after the other
    whole_pieces: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # where the file does not say


# By `tokenizer.ggml.pre`. Of those that are equal, a conversion writes the first.
PRE_TOKENIZERS = {
    # As in Granite's own tokenizer. llama.cpp's refact also cuts at digits.
    **dict.fromkeys(("gpt-2", "refact"), PreTokenizer((GPT2_CUT,))),
    **dict.fromkeys(("smollm", "starcoder", "command-r"), PreTokenizer((DIGIT_CUT, GPT2_CUT))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), PreTokenizer(_LLAMA3, whole_pieces=True, adds_bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer(_LLAMA3)),
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), PreTokenizer(_DEEPSEEK)),
    "qwen2": PreTokenizer(_QWEN2),
    "qwen35": PreTokenizer(_QWEN35),
    **dict.fromkeys(("glm4", "glm5"), PreTokenizer(_LLAMA3, whole_pieces=True)),
    "tekken": PreTokenizer(_TEKKEN, whole_pieces=True, adds_bos=True),
}


def read_pre_tokenizer(file: GgufFile) -> PreTokenizer | None:
    """None for SentencePiece, which does not cut. Refuses a tokenizer that haloq does not know."""
    kind = file.text("tokenizer.ggml.model")
    if kind == "llama":
        return None
    if kind != "gpt2":
        raise file.error(f"its tokenizer {kind!r} is not supported; haloq knows gpt2 and llama")
    name = file.text("tokenizer.ggml.pre", "default")
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise file.error(f"its pre-tokenizer {name!r} is not supported; haloq knows {known}")
    return PRE_TOKENIZERS[name]
