import os
import random
import shutil
import struct
import subprocess
import sys
import tracemalloc

import gguf as reference
import numpy as np
import pytest

from haloq.native import Type, row_bytes
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.tensor_types import TENSOR_TYPES, WEIGHT_TYPES, tensor_bytes
from haloq.worker.files.writer import NewTensor, write_gguf
from haloq.worker.models.families import read_layout
from support.gguf_edits import edited, split
from support.models import ARCHITECTURES, tiny_model
from support.shared import fixture_path


def header_bytes(path):
    return path.read_bytes()[: min(tensor.offset for tensor in open_gguf(path).tensors.values())]


def test_a_file_from_the_reference_writer_reads_back(tmp_path):
    writer = reference.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(128)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        getattr(writer, f"add_{kind}")(kind, 100 if kind[0] == "u" else -100)
    writer.add_float64("double", 1e-300)
    writer.add_bool("flag", True)
    writer.add_array("texts", ["é", "", "｜x"])
    writer.add_array("numbers", [0.5, -2.0])
    values = np.arange(15, dtype=np.float32).reshape(3, 5)
    writer.add_tensor("first", values[0])
    writer.add_tensor("second", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    gguf = open_gguf(tmp_path / "a.gguf")
    for bits in (8, 16, 32, 64):
        assert (gguf.integer(f"uint{bits}"), gguf.integer(f"int{bits}")) == (100, -100)
    assert (gguf.architecture, gguf.number("double"), gguf.flag("flag")) == ("llama", 1e-300, True)
    assert (gguf.texts("texts"), gguf.numbers("numbers")) == (["é", "", "｜x"], [0.5, -2.0])
    second = gguf.tensors["second"]
    assert (second.type, second.shape, second.row_bytes) == ("F32", (5, 3), 20)
    assert read_tensor_bytes(second) == values.tobytes()


def test_the_reference_reader_agrees_on_a_file_that_we_wrote():
    path = tiny_model("deepseek41")
    theirs, ours = reference.GGUFReader(path), open_gguf(path)
    assert {key: theirs.fields[key].contents() for key in ours.metadata} == ours.metadata
    assert [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in theirs.tensors
    ] == [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in ours.tensors.values()]


def test_block_sizes_equal_the_reference_table():
    for kind, sizes in reference.GGML_QUANT_SIZES.items():
        if kind.name in TENSOR_TYPES and kind.name != "Q8_1":  # the package has an old size for Q8_1
            assert TENSOR_TYPES[kind.name] == (kind.value, *sizes)


def test_the_weight_types_are_those_of_the_kernels_and_have_their_sizes():
    assert {"F32", "BF16", "Q8_0", "IQ2_XXS"} <= set(WEIGHT_TYPES)
    assert "I32" not in WEIGHT_TYPES
    for name in WEIGHT_TYPES:
        assert tensor_bytes(name, (512,)) == row_bytes(Type[name], 512)


def test_the_real_vocabulary_opens_without_heavy_imports():
    code = (
        "import sys; from haloq.worker.files.hub import open_gguf, resolve_model;"
        "print(len(open_gguf(resolve_model(sys.argv[1])).texts('tokenizer.ggml.tokens')),"
        "{'gguf', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code, fixture_path("chat/vocab.gguf")], text=True
    )
    assert printed == "129280 set()\n"


def test_a_large_header_is_parsed_once_unless_a_byte_of_it_changes(tmp_path):
    path = edited(tiny_model("llama"), tmp_path / "a.gguf", {"long": ["word"] * 50_000})
    assert open_gguf(path).metadata is open_gguf(path).metadata
    path.write_bytes(path.read_bytes().replace(b"word", b"ward", 1))
    assert open_gguf(path).texts("long")[:2] == ["ward", "word"]


def test_getters_name_a_key_that_is_missing_or_of_another_type(tmp_path):
    gguf = open_gguf(edited(tiny_model("llama"), tmp_path / "a.gguf", {"bad": float("nan"), "yes": True}))
    assert gguf.integer("absent", 0) == 0
    assert gguf.number("llama.block_count") == 3
    for getter, key in [
        (gguf.integer, "absent"),
        (gguf.integer, "yes"),
        (gguf.number, "bad"),
        (gguf.text, "llama.block_count"),
        (gguf.integers, "tokenizer.ggml.tokens"),
        (gguf.texts, "general.name"),
    ]:
        with pytest.raises(ModelError, match=f"the key {key} "):
            getter(key)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"PK\x03\x04 a zip file", "not a GGUF file"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "safetensors"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, and the limit is"),
        (b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 0, 2**40), "items for 'k'"),
        (b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "nested arrays"),
        (b"GGUF" + struct.pack("<IQQQ1sIIQQ", 3, 0, 1, 1, b"k", 9, 8, 1, 2**63), "limit of 128 MiB"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "general.architecture is missing"),
    ],
)
def test_a_foreign_or_hostile_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_gguf(tmp_path / "a.gguf")


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "pipe", "regular"),
        (tmp_path, "regular"),
        (tmp_path / "no", "No such"),
    ]:
        with pytest.raises(ModelError, match=message):
            open_gguf(path)


def test_a_download_cut_short_names_the_tensor_but_still_has_its_header(tmp_path):
    whole = open_gguf(tiny_model("llama"))
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(whole.path.read_bytes()[: whole.tensors["blk.1.attn_q.weight"].offset + 1])
    with pytest.raises(ModelError, match=r"cut short.* blk\.1\.attn_q\.weight is incomplete"):
        open_gguf(cut)
    header = open_gguf(cut, header_only=True)
    assert read_layout(header).layers == 3
    with pytest.raises(ModelError, match="cut short"):
        header.digest()


def test_a_file_cut_anywhere_in_its_header_is_refused(tmp_path):
    header = header_bytes(tiny_model("llama"))
    for length in range(4, len(header) - 32, 97):
        (tmp_path / "cut.gguf").write_bytes(header[:length])
        with pytest.raises(ModelError, match="cut short"):
            open_gguf(tmp_path / "cut.gguf", header_only=True)


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dialect", ["ds4", "llama.cpp"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_damaged_header_gives_a_message_or_a_layout_and_nothing_else(
    tmp_path, architecture, dialect, rounds
):
    header = header_bytes(tiny_model(architecture, dialect=dialect))
    keys_end = header.index(b"tokenizer.ggml.model")
    draw = random.Random(architecture + dialect)
    refused = 0
    for _ in range(rounds):
        data = bytearray(header)
        for _ in range(draw.choice([1, 1, 3])):
            # Half of the damage falls on a value or its type, just after the name of a key.
            at = draw.randrange(len(data))
            if draw.random() < 0.5:
                at = header.find(b"\0\0\0", draw.randrange(keys_end)) + draw.choice([-1, 3, 4, 6])
            patch = draw.choice([b"\0", b"\1", b"\xff", b"\xff\xff\xff\x7f", draw.randbytes(1)])
            data[at : at + len(patch)] = patch
        (tmp_path / "a.gguf").write_bytes(data)
        try:
            read_layout(open_gguf(tmp_path / "a.gguf", header_only=True))
        except ModelError:
            refused += 1
    assert refused > rounds / 2


def test_a_claimed_length_allocates_nothing_until_the_bytes_are_there(tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ1sIQ", 3, 0, 1, 1, b"k", 8, 100 * 2**20))
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="cut short"):
            open_gguf(tmp_path / "a.gguf")
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


def test_any_part_of_a_split_model_opens_the_whole(tmp_path):
    whole = open_gguf(tiny_model("granitemoe"))
    parts = split(whole.path, tmp_path, 3)
    gguf = open_gguf(parts[1])
    assert gguf.path == parts[0]
    assert {tensor.path for tensor in read_layout(gguf).tensors.values()} == set(parts)
    for name, tensor in whole.tensors.items():
        assert read_tensor_bytes(gguf.tensors[name]) == read_tensor_bytes(tensor)


def test_a_part_that_is_missing_misplaced_or_renamed_is_named(tmp_path):
    parts = split(tiny_model("llama"), tmp_path, 3)
    with pytest.raises(ModelError, match="its name does not say so"):
        open_gguf(shutil.copy(parts[0], tmp_path / "model.gguf"))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ModelError, match="is not part 3 of 3"):
        open_gguf(parts[0])
    parts[2].unlink()
    with pytest.raises(ModelError, match=f"missing.*{parts[2].name}"):
        open_gguf(parts[0])


def test_the_digest_of_a_small_model_sees_any_byte_but_not_the_path(tmp_path):
    original = open_gguf(tiny_model("llama"))
    data = bytearray(original.path.read_bytes())
    (tmp_path / "a.gguf").write_bytes(data)
    assert open_gguf(tmp_path / "a.gguf").digest() == original.digest()
    data[original.tensors["blk.2.ffn_up.weight"].offset + 54_321] ^= 1
    (tmp_path / "a.gguf").write_bytes(data)
    assert open_gguf(tmp_path / "a.gguf").digest() != original.digest()
    renamed = edited(original.path, tmp_path / "b.gguf", {"general.name": "Synthetic llama (tidy)"})
    assert open_gguf(renamed).digest() != original.digest()


def test_the_digest_of_a_huge_model_samples_each_tensor(tmp_path):
    path = tmp_path / "a.gguf"
    tensors = [NewTensor(name, "F32", (2**20, 2**15), None) for name in ("first", "last")]
    write_gguf(path, {"general.architecture": "llama"}, tensors)
    gguf = open_gguf(path)
    digests = {gguf.digest()}
    assert gguf.tensors["last"].offset > 2**37
    for tensor in gguf.tensors.values():
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\1", tensor.offset + tensor.nbytes - 1)
        digests.add(gguf.digest())
    assert len(digests) == 3
