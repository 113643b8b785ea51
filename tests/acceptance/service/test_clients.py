"""LiteLLM and EleutherAI's evaluation harness, with a real model and nothing changed but their base URL.

They come with the extra `clients`. If that is installed apart, name its Python in $CLIENTS_PYTHON.
"""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download

from support.models import SMOLLM, smollm
from support.service import Haloq, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

PYTHON = os.environ.get("CLIENTS_PYTHON", sys.executable)
NAME = SMOLLM.removeprefix("hf:")
OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"], "1") | {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
LITELLM = """
import json, sys, litellm
litellm.telemetry = False
asked = {"model": "openai/" + sys.argv[2], "api_base": sys.argv[1], "api_key": "unused", "temperature": 0}
messages = [{"role": "user", "content": "What is the capital of France?"}]
plain = litellm.completion(messages=messages, max_tokens=12, **asked).choices[0].message
chunks = list(litellm.completion(messages=messages, max_tokens=12, stream=True, **asked))
events = litellm.responses(input=messages, max_output_tokens=12, stream=True, **asked)
schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Paris"]}}}
history = [*messages, plain.model_dump(), *messages]
print(json.dumps([
    plain.content,
    litellm.stream_chunk_builder(chunks).choices[0].message.content,
    litellm.responses(input=messages, max_output_tokens=12, **asked).output_text,
    "".join(event.delta for event in events if event.type == "response.output_text.delta"),
    litellm.completion(messages=history, response_format=schema, **asked).choices[0].message.content,
]))
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    found = "import importlib.util as u; assert u.find_spec('litellm') and u.find_spec('lm_eval')"
    if subprocess.run([PYTHON, "-c", found], capture_output=True).returncode:
        pytest.skip("the extra `clients` is not installed")
    with Haloq(tmp_path_factory.mktemp("clients")) as haloq:
        box = haloq.start("serve", "--model", smollm(), "--name", NAME, "--port", 0, "--threads", 1)
        yield box.wait_for(r"serving (http\S+/v1)")[1]


def run(folder, *arguments):
    environment = os.environ | OFFLINE | {"HF_HOME": str(folder / "hf")}
    done = subprocess.run(
        [PYTHON, *map(str, arguments)], capture_output=True, text=True, env=environment, cwd=folder
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_litellm_gets_one_answer_by_every_route(url, tmp_path):
    *answers, constrained = json.loads(run(tmp_path, "-c", LITELLM, url, NAME).splitlines()[-1])
    assert "Paris" in answers[0] and len(set(answers)) == 1
    assert constrained == '"Paris"'


def test_the_harness_scores_choices_and_written_answers(url, tmp_path):
    rows = [
        {"country": country, "city": city, "index": at} for at, (country, city) in enumerate(CAPITALS.items())
    ]
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_jsonl(tmp_path / "capitals.jsonl", rows))}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    tasks = {
        "chosen": {
            "output_type": "multiple_choice",
            "doc_to_choice": [*CAPITALS.values()],
            "doc_to_target": "index",
        },
        "written": {
            "output_type": "generate_until",
            "doc_to_target": "city",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
        },
    }
    (tmp_path / "tasks").mkdir()
    for name, own in tasks.items():
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(common | own | {"task": name}))
    tokenizer = snapshot_download(NAME, allow_patterns=["config.json", "tokenizer*.json"])
    model = f"model={NAME},base_url={url}/completions,tokenizer={tokenizer}"
    options = [
        "--tasks",
        "chosen,written",
        "--include_path",
        "tasks",
        "--output_path",
        "out",
        "--log_samples",
    ]
    run(
        tmp_path,
        "-m",
        "lm_eval",
        "--model",
        "local-completions",
        "--model_args",
        model,
        "--batch_size",
        4,
        *options,
    )
    (results,) = tmp_path.glob("out/**/results*.json")
    assert json.loads(results.read_text())["results"]["chosen"]["acc,none"] == 1
    (samples,) = tmp_path.glob("out/**/samples_written*")
    assert read_jsonl(samples)[0]["filtered_resps"] == [" Paris"]
