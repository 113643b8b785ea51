"""A result with many log-probabilities is read and written without being parsed whole."""

import io
import json
import random
import tracemalloc

import pytest
from kombu.utils.json import dumps as celery_dumps

from haloq.api.store.records import pack_result, unpack_result
from haloq.api.wire.long_json import json_pieces, read_json
from haloq.api.wire.results import Result


def scored(tokens):
    entry = {"token": 'é"]', "logprob": -1.25e-7, "bytes": [195, 169]}
    content = [entry | {"top_logprobs": [entry] * 20}] * tokens
    choice = {"message": {"content": "text"}, "logprobs": {"content": content}, "finish_reason": "stop"}
    return Result("a", 1, {"id": "c", "choices": [choice] * 2}, label={"columns": {"logprobs": "a cell"}})


def test_it_gives_the_same_line_in_little_memory():
    result, output = scored(450), io.BytesIO()
    record, line = pack_result(result), result.output_line()
    tracemalloc.start()
    read = unpack_result(record)
    size_bytes = sum(map(len, read.output_pieces()))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size_bytes > 2**20 and peak_bytes < 3 * 2**20  # parsed whole, it takes 9 MiB
    output.writelines(read.output_pieces())
    assert output.getvalue() == line == json.dumps(json.loads(line)).encode() + b"\n"
    assert json.loads(celery_dumps(read.output_fields())) == json.loads(line)
    assert unpack_result(pack_result(read), in_full=True) == result


def any_value(chance, depth):
    kind = chance.randrange(3) if depth else 0
    if kind == 0:
        return chance.choice([None, True, 0, -120, 1.5e-30, 12.25, "", '"],\\{', "\ud800é" * 9])
    items = [any_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return items if kind == 1 else dict(zip(chance.sample(["long", "", '":'], 3), items, strict=False))


def test_a_block_may_end_anywhere():
    chance = random.Random(0)
    for _ in range(500):
        value, size = {"value": any_value(chance, 4)}, chance.randrange(1, 9)
        text = json.dumps(value, separators=(",", ":")).encode()
        blocks = [text[at : at + size] for at in range(0, len(text), size)]
        assert b"".join(json_pieces(read_json(iter(blocks), ["long"]), (",", ":"))) == text
        with pytest.raises(ValueError, match="cut short"):
            read_json(iter(blocks[:-1]), ["long"])
