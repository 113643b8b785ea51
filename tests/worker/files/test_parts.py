"""Models that come as several files, in the ways that publishers have chosen."""

import numpy as np
import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.hub import resolve_model
from haloq.worker.files.parts import models_among
from support.engines import all_logits, engine_for, random_tokens
from support.gguf_edits import in_pieces, with_shared_engram
from support.models import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model("deepseek41", dialect="llama.cpp")


def logits_of(path):
    with engine_for(path, expert_cache_bytes=2**20) as engine:
        return all_logits(engine, random_tokens(0, 24))


@pytest.mark.parametrize(("unit", "suffix"), [(4096, ""), (1, "of4")])
def test_pieces_are_read_in_place_wherever_they_were_cut(tmp_path, model, unit, suffix):
    tensors = open_gguf(model).tensors
    cut = (tensors[name] for name in ("blk.1.attn_q_b.weight", "blk.2.ffn_up_exps.weight"))
    cuts = [(offset + 4097) // unit * unit for offset in (0, *(t.offset + t.nbytes // 2 for t in cut))]
    pieces = in_pieces(model, tmp_path, *cuts, suffix=suffix)
    assert resolve_model(tmp_path) == resolve_model(tmp_path / "model.gguf") == pieces[0]
    assert open_gguf(pieces[2]).digest() == open_gguf(model).digest()
    assert np.array_equal(logits_of(pieces[0]), logits_of(model))


def test_a_piece_that_is_short_or_missing_is_refused(tmp_path, model):
    first, second = in_pieces(model, tmp_path, 2**20)
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(ModelError, match="missing, cut short or from another download"):
        open_gguf(first)
    second.unlink()
    with pytest.raises(ModelError, match=r"goes on in model\.gguf\.part2, which is missing"):
        open_gguf(first)
    assert open_gguf(first, header_only=True).architecture == "deepseek41"


def test_an_engram_file_stands_for_the_last_part(tmp_path, model):
    first, _, engram = with_shared_engram(model, tmp_path)
    assert resolve_model(tmp_path) == first
    assert np.array_equal(logits_of(first), logits_of(model))
    engram.write_bytes(model.read_bytes())
    with pytest.raises(ModelError, match=r"Engram-Q\.gguf is not part 3 of 3"):
        open_gguf(first)


@pytest.mark.parametrize(
    "others",
    [
        ["Flash-1017-vision-BF16.gguf", "Flash-Vision.gguf", "mmproj-F16.gguf"],
        ["Flash-Engram-IQ4_NL.gguf", "Flash-1017-DSpark-MXFP4.gguf", "MTP/mtp-Flash.gguf", "imatrix.gguf"],
        ["Flash-Q2_K-imatrix.gguf.part1", "Flash-Q2_K-imatrix.gguf.part2", "README.md"],
    ],
)
def test_what_goes_with_a_model_is_no_second_model(others):
    assert models_among(["Flash-Q2_K-imatrix.gguf", *others]) == ["Flash-Q2_K-imatrix.gguf"]
