"""Commands on the GPU. They come first, since an engine in this process keeps the GPU's lock."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from haloq.worker.tools.synthetic.model import write_synthetic
from support.engines import random_tokens
from support.models import smollm
from support.panels import write_panel
from support.service import read_jsonl, write_jsonl
from support.shared import CHECKOUT

pytestmark = pytest.mark.gpu

_UNDER_A_SANITIZER = """
from pathlib import Path
from haloq.worker.devices import opening
from haloq.worker.devices.check.cases import all_cases
from haloq.worker.devices.choice import choose_backend
from haloq.worker.settings import EngineSettings
from support.engines import engine_for, finish, random_tokens, traced_job
from support.models import tiny_model
backends = [opening.connect(choose_backend(EngineSettings(Path())), exact) for exact in (False, True)]
for case in all_cases():
    case.run(backends[case.exact])
opening.check_kernels = lambda _: {}
for architecture in ("deepseek41", "granitemoe"):
    with engine_for(tiny_model(architecture), backend="cuda") as engine:
        finish(engine, *(traced_job(n, random_tokens(n, n), 3) for n in (1, 45)))
"""


def _completion(name, prompt, max_tokens, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
    return {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}


def _answers(path):
    return {line["custom_id"]: line["response"]["body"]["choices"][0] for line in read_jsonl(path)}


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_nvidias_sanitizer_finds_nothing(choice, tool):
    if choice.name != "cuda" or not shutil.which("compute-sanitizer"):
        pytest.skip("needs NVIDIA's compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, "-c"]
    done = subprocess.run(
        [*command, _UNDER_A_SANITIZER], cwd=CHECKOUT / "tests", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-2000:]


def test_a_trained_model_answers_sensibly(haloq, choice, tmp_path):
    output = tmp_path / "out.jsonl"
    haloq(
        "run", CHECKOUT / "examples/batch.jsonl", "--model", smollm(), "--backend", choice.name, "-o", output
    )
    answers = _answers(output)
    print(answers)
    assert len(answers) == 8 and "Canberra" in answers["fact"]["message"]["content"]
    assert "def " in answers["code"]["message"]["content"]
    assert "12" in json.dumps(json.loads(answers["extract"]["message"]["content"]))


def test_a_trained_model_scores_as_on_the_cpu(haloq, choice, tmp_path):
    text = (CHECKOUT / "docs/internals/architecture.md").read_text()
    panel = write_panel(tmp_path, [("Go on.", text[start : start + 1500], None) for start in (0, 1500, 3000)])

    def score(*options):
        return json.loads(haloq("score", panel, "--model", smollm(), "--json", *options).stdout)["mean_nll"]

    exact, on_gpu = score("--backend", "cpu", "--exact"), score("--backend", choice.name)
    print(f"mean NLL: {exact:.5f} in exact arithmetic on the CPU, {on_gpu:.5f} on the GPU")
    assert on_gpu == pytest.approx(exact, abs=0.003)


def test_a_killed_engine_changes_no_answer(haloq, choice, model, tmp_path):
    lines = [_completion(str(n), random_tokens(n, 300).tolist(), 1500, seed=n, logprobs=1) for n in range(6)]
    arguments = "run", write_jsonl(tmp_path / "in.jsonl", lines), "--model", model, "--backend", choice.name
    haloq(*arguments, "-o", tmp_path / "calm.jsonl")
    command = haloq.start(*arguments, "-o", tmp_path / "killed.jsonl", "--max-sequences", 1)
    command.wait_for(r"[1-3]/6 requests")
    command.engine().kill()
    command.finish()
    assert _answers(tmp_path / "killed.jsonl") == _answers(tmp_path / "calm.jsonl")


@pytest.mark.slow
def test_a_model_of_the_real_size_takes_64k_tokens_inside_its_plan(haloq, card, tmp_path):
    model = write_synthetic(tmp_path / "sparse.gguf", "deepseek41", "real", contents="sparse")
    source = write_jsonl(tmp_path / "in.jsonl", [_completion("long", random_tokens(0, 2**16).tolist(), 128)])
    options = "--model", model, "--backend", card.name, "--context", 66_000, "--memory", "24GiB"
    plan = json.loads(haloq("plan", *options, "--json").stdout)
    command, used_before = (
        haloq.start("run", source, *options, "-o", tmp_path / "out.jsonl"),
        card.gpu.memory_used_bytes,
    )
    in_ram = on_gpu = swapped = 0
    while command.process.poll() is None:
        with suppress(psutil.Error):
            held = [child.memory_full_info() for child in command.descendants()]
            in_ram = max(in_ram, sum(each.rss for each in held))
            swapped = max(swapped, sum(each.swap for each in held))
        on_gpu = max(on_gpu, card.gpu.memory_used_bytes - used_before)
        time.sleep(0.5)
    command.finish()
    usage = read_jsonl(tmp_path / "out.jsonl")[0]["response"]["body"]["usage"]
    print(f"in RAM {in_ram:,}, on the GPU {on_gpu:,}, planned there {sum(plan['items'].values()):,}")
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (2**16, 128)
    assert 0 < on_gpu <= sum(plan["items"].values()) and 0 < in_ram <= 24 * 2**30 and not swapped
