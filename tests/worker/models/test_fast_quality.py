"""Fast arithmetic predicts natural text as well as exact arithmetic does, on real models."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf
from haloq.worker.frontend.tokenizer import Tokenizer
from support.engines import engine_for
from support.models import granite, smollm

# Chapters of Python's language reference, which every Python has. None repeats another.
_CHAPTERS = ("objects", "execmodel", "calls", "import", "assignment", "comparisons", "formatstrings", "types")
_MORE_CHAPTERS = ("attribute-access", "debugger", "string-methods")


def mean_nll(model, texts, scored_tokens, exact):
    """Over the last tokens of each text."""
    losses = []
    with engine_for(model, exact=exact, context=len(texts[0]), max_sequences=1, threads=None) as engine:
        for tokens in texts:
            targets = iter(tokens[-scored_tokens:])
            for block in engine.logits(tokens[:-1], first=len(tokens) - 1 - scored_tokens):
                for row in block:
                    losses.append(np.log(np.exp(row - row.max()).sum()) + row.max() - row[next(targets)])
    assert len(losses) == len(texts) * scored_tokens
    return np.mean(losses, dtype=float)


def assert_as_good_as_exact(model, texts, scored_tokens):
    fast, exact = (mean_nll(model, texts, scored_tokens, exact) for exact in (False, True))
    print(f"mean NLL: fast {fast:.5f}, exact {exact:.5f}, {fast / exact - 1:+.3%}")
    assert exact < 4, "this is no language model"
    assert fast == pytest.approx(exact, rel=0.005)


def encode(model, *chapters):
    return Tokenizer(open_gguf(model)).encode("\n".join(topics[name] for name in chapters))


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (smollm, 4),
        pytest.param(smollm, 8, marks=pytest.mark.slow),
        pytest.param(granite, 8, marks=pytest.mark.slow),
    ],
)
def test_short_texts(model, count):
    assert_as_good_as_exact(model(), [encode(model(), name)[:257] for name in _CHAPTERS[:count]], 256)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("model", "length"), [(smollm, 8192), (granite, 16_384)])
def test_the_end_of_a_long_text(model, length):
    tokens = encode(model(), *_CHAPTERS, *_MORE_CHAPTERS)[:length]
    assert len(tokens) == length
    assert_as_good_as_exact(model(), [tokens], 1024)
