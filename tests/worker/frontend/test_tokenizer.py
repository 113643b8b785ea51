import itertools
from pathlib import Path

import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.vocabulary import BYTE_SPELLINGS, PRE_TOKENIZERS
from haloq.worker.frontend.tokenizer import Marker, Tokenizer
from haloq.worker.frontend.windows import WINDOW_BYTES, Window, in_windows
from support.chat import varied_texts, vocabulary_file
from support.models import tiny_model
from support.peer import peer_path

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def tokenizer_of(tmp_path, **keys):
    return Tokenizer(open_gguf(vocabulary_file(tmp_path, **keys)))


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_any_text_comes_back_whole(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, pre=name)
    for text in varied_texts(100):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        ("joyai-llm", "a  b", ["a", " ", " b"]),
        ("joyai-llm", "a  1234", ["a", "  ", "123", "4"]),
        ("joyai-llm", "x.y .z];\n\n", ["x", ".y", " .", "z", "];\n\n"]),
        ("smollm", "a  12", ["a", "  ", "1", "2"]),
        ("refact", "a  12", ["a", " ", " 12"]),
        ("llama-bpe", "WE'LL 1234", ["WE", "'LL", " ", "123", "4"]),
        ("qwen2", "(a 12", ["(a", " ", "1", "2"]),
        ("tekken", "camelCase./\n", ["camel", "Case", "./\n"]),
    ],
)
def test_a_text_is_cut_where_its_pre_tokenizer_says(tmp_path, name, text, pieces):
    # Every stretch of the text can be merged, so only the cuts keep tokens apart.
    letters = text.replace(" ", "Ġ").replace("\n", "Ċ")
    ends = range(len(letters) + 1)
    pairs = {(letters[a:b], letters[b:c]) for a, b, c in itertools.combinations(ends, 3)}
    tokens = sorted({"<s>", *letters, *map("".join, pairs)})
    keys = {"tokens": tokens, "token_type": [1] * len(tokens), "merges": sorted(map(" ".join, pairs))}
    tokenizer = tokenizer_of(tmp_path, pre=name, **keys)
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == pieces


@pytest.mark.parametrize("name", sorted({form: name for name, form in PRE_TOKENIZERS.items()}.values()))
def test_a_long_text_is_encoded_in_stretches_as_it_would_be_whole(tmp_path, monkeypatch, name):
    # Any two bytes can be merged, so a stretch that ended inside a piece would show.
    texts = [text.replace(".", "。").replace("$", "，") for text in varied_texts(300)]
    letters = list(BYTE_SPELLINGS.values())
    pairs = sorted({pair for text in texts for pair in itertools.pairwise(text.encode())}, reverse=True)
    merges = [(BYTE_SPELLINGS[left], BYTE_SPELLINGS[right]) for left, right in pairs]
    tokens = [*letters, *map("".join, merges)]
    keys = {"tokens": tokens, "token_type": [1] * len(tokens), "merges": [*map(" ".join, merges)]}
    whole = [*map(tokenizer_of(tmp_path, pre=name, **keys).encode, texts)]
    monkeypatch.setattr("haloq.worker.frontend.byte_bpe._STRETCH_CHARACTERS", 1)
    assert [*map(tokenizer_of(tmp_path, pre=name, **keys).encode, texts * 2)] == whole * 2


def test_an_added_word_with_a_space_is_found_anywhere_in_a_long_text(tmp_path):
    keys = {"tokens": ["<s>", "</s>", "a", "b", "Ġ", "a b"], "token_type": [3, 3, 1, 1, 1, 4], "merges": None}
    assert tokenizer_of(tmp_path, **keys).encode("a b" * 1000) == [5] * 1000


def test_added_words_are_matched_in_text_and_added_markup_is_not(tmp_path):
    tokens = ["<s>", "</s>", "<", "b", ">", "a", "<b>", "  "]
    tokenizer = tokenizer_of(tmp_path, tokens=tokens, token_type=[3, 3, 1, 1, 1, 1, 4, 4], merges=None)
    assert tokenizer.encode_segments(["a  <b>", Marker("<b>")]) == [5, 7, 2, 3, 4, 6]


def test_accents_are_composed_for_qwen_and_where_the_file_asks_for_it(tmp_path):
    apart, composed = "Zoe\u0308 \u1112\u1161\u11ab", "Zo\u00eb \ud55c"
    qwen, asked = (
        Tokenizer(open_gguf(tiny_model("qwen35"))),
        tokenizer_of(tmp_path, **{"normalizer.nfc": True}),
    )
    for tokenizer in (qwen, asked):
        assert tokenizer.decode(tokenizer.encode_segments([apart])) == composed
        assert tokenizer.count(apart, 100) == len(tokenizer.encode(composed))
        assert tokenizer.decode(tokenizer.encode_verbatim(apart)) == apart
    other = tokenizer_of(tmp_path)
    assert other.decode(other.encode(apart)) == apart


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = ["<s>", "</s>", *BYTES, "▁", "a", "b", "ab", "▁a", "bb", "<", "s>", "s", ">"]
    scores = [0.0] * 261 + [-2.0, -3.0, -1.0] + [0.0] * 4
    types = [3, 3] + [6] * 256 + [1] * 10
    tokenizer = tokenizer_of(tmp_path, model="llama", tokens=tokens, scores=scores, token_type=types)
    ids = tokenizer.encode_segments(["ab abbbé<s>", Marker("<s>"), "a"])
    assert " ".join(map(tokenizer.spelling, ids)) == "▁ ab ▁a bb b <0xC3> <0xA9> < s> <s> ▁a"
    assert tokenizer.decode(ids) == " ab abbbé<s><s> a"


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"pre": "falcon"}, "'falcon'"),
        ({"pre": None}, "'default'"),
        ({"model": "bert"}, "'bert'"),
        ({"model": "llama"}, "scores"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "token types"),
        ({"merges": ["no such"]}, "merges"),
        ({"merges": ["a "]}, "merges"),
        ({"eos_token_id": 9999}, "eos token is 9999"),
    ],
)
def test_a_foreign_or_damaged_vocabulary_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(ModelError, match=named):
        tokenizer_of(tmp_path, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["command-r", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "starcoder"]
)
def test_llama_cpps_own_tokenizer_cases_pass(name):
    """Its `refact` cases are those of another model, which cuts at digits. Granite does not."""
    path = peer_path(f"src/models/ggml-vocab-{name}.gguf")
    tokenizer = Tokenizer(open_gguf(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode_segments([text]) == list(map(int, line.split())), text


@pytest.mark.parametrize(
    "name", ["llama", *sorted({form: name for name, form in PRE_TOKENIZERS.items()}.values())]
)
def test_a_text_with_no_seam_is_encoded_in_windows_as_it_would_be_whole(tmp_path, monkeypatch, name):
    units = ["7", "12.50,", "계약 조건 ", "สัญญาซื้อ", "a", "ab", "=", " ", "\n", "🌊"]
    texts = [f"x\n{unit * 700}\ny" for unit in units] + ["".join(varied_texts(100))]
    if name == "llama":
        words = sorted(
            {
                text[at : at + size].replace(" ", "▁")
                for text in texts
                for at in range(40)
                for size in (1, 2, 4)
            }
        )
        tokens = [*BYTES, *words]
        keys = {"model": "llama", "scores": [-float(at % 7) for at in range(len(tokens))], "merges": None}
    else:
        pairs = sorted({pair for text in texts for pair in itertools.pairwise(text.encode())}, reverse=True)
        merges = [(BYTE_SPELLINGS[left], BYTE_SPELLINGS[right]) for left, right in pairs]
        tokens = [*BYTE_SPELLINGS.values(), *map("".join, merges)]
        keys = {"pre": name, "merges": [*map(" ".join, merges)]}
    tokenizer = tokenizer_of(tmp_path, tokens=tokens, token_type=[1] * len(tokens), **keys)
    whole = [*map(tokenizer.encode, texts)]
    monkeypatch.setattr("haloq.worker.frontend.byte_bpe._STRETCH_CHARACTERS", 0)
    monkeypatch.setattr("haloq.worker.frontend.byte_bpe._stretches", lambda text: [text])
    monkeypatch.setattr("haloq.worker.frontend.windows.WINDOW_BYTES", 256)
    assert [*map(tokenizer.encode, texts)] == whole


@pytest.mark.parametrize("unit", ["7", "é", "สั", "🌊"])
def test_a_window_holds_as_many_tokens_in_any_script(unit):
    sizes = []

    def as_bytes(text):
        sizes.append(len(text.encode()))
        starts = itertools.accumulate((len(letter.encode()) for letter in text[:-1]), initial=0)
        return Window(list(text.encode()), lambda: [(index, at) for at, index in enumerate(starts)])

    assert bytes(itertools.chain(*in_windows(unit * 20_000, as_bytes))) == unit.encode() * 20_000
    assert WINDOW_BYTES - 4 < max(sizes) <= WINDOW_BYTES
