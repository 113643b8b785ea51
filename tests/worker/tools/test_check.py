import json
import os
import subprocess
import sys
from pathlib import Path

from support.models import SMOLLM, real_header, tiny_model


def check(tmp_path, lines, *options, env=None):
    source = tmp_path / "requests.jsonl"
    source.write_text("".join(f"{text}\n" for text in lines))
    command = [Path(sys.executable).with_name("haloq"), "check", source, *options]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def line(custom_id, text="Hi", **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def test_each_bad_line_is_reported_alone_with_its_number(tmp_path):
    schema = {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}
    lines = [
        line("a"),
        "{",
        line("a"),
        line("b", max_tokens=999),
        line("c", response_format=schema),
        line("d"),
    ]
    result = check(tmp_path, lines, "--model", tiny_model("llama"), "--context", "100", "--json")
    rows = [json.loads(text) for text in result.stdout.splitlines()]
    assert result.returncode == 1
    assert [row["custom_id"] for row in rows] == ["a", None, "a", "b", "c", "d"]
    places = [row["error"] and row["error"]["message"].split(":")[0] for row in rows]
    assert places == [None, "line 2", "line 3", "line 4", "line 5", None]
    assert rows[3]["error"]["code"] == "context_length_exceeded"
    assert rows[0]["prompt_tokens"] == len(rows[0]["token_ids"]) > 0
    assert "2 of 6 requests can run" in result.stderr


def test_the_header_of_the_real_sized_model_is_enough(tmp_path):
    result = check(tmp_path, [line("a", n=2, max_tokens=5)], "--model", real_header("deepseek41"))
    assert result.returncode == 0, result.stderr
    assert "context of 262,144 tokens" in result.stdout
    assert "Answers: up to 10 tokens" in result.stdout


def test_a_hub_model_is_checked_without_its_weights(tmp_path):
    cache = tmp_path / "cache"
    result = check(
        tmp_path, [line("a")], "--model", SMOLLM, "--json", env=os.environ | {"HALOQ_CACHE": str(cache)}
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["token_ids"][-4:] == [1, 520, 9531, 198]
    assert sum(file.stat().st_size for file in cache.rglob("*")) < 20_000_000


def test_an_empty_file_or_a_foreign_model_is_exit_status_2(tmp_path):
    empty = check(tmp_path, [], "--model", tiny_model("llama"))
    foreign = check(tmp_path, [line("a")], "--model", __file__)
    assert (empty.returncode, foreign.returncode) == (2, 2)
    assert "no requests" in empty.stderr
    assert "GGUF" in foreign.stderr
