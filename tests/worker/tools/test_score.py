import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from haloq.worker.engine.loading import open_engine
from haloq.worker.settings import EngineSettings
from haloq.worker.tools.quality.scoring import PANEL_CHECKPOINT
from support.chat import ask, tiny_frontend
from support.gguf_edits import edited
from support.models import tiny_model
from support.panels import write_panel


def score(panel, model, *options):
    command = [Path(sys.executable).with_name("haloq"), "score", panel, "--model", model, *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("architecture", ["llama", "deepseek41"])
def test_a_models_score_on_its_own_answers_equals_their_logprobs(tmp_path, architecture):
    frontend = tiny_frontend(architecture)
    # Digits never merge, so the answers encode to the tokens that were drawn.
    digits = {str(token): 100 for token in frontend.tokenizer.encode("0123456789")}
    fields = {"logit_bias": digits, "logprobs": True, "top_logprobs": 1, "reasoning_effort": "none"}
    prompts = ["one", "a longer one " * 30, "three\n"]
    bodies = [
        {"messages": [{"role": "user", "content": prompt}], "max_tokens": 3 + 4 * number, **fields}
        for number, prompt in enumerate(prompts)
    ]
    with open_engine(EngineSettings(tiny_model(architecture), context=1024)) as engine:
        responses = ask(engine, frontend, *bodies)
    choices = [response["choices"][0] for response in responses]
    panel = write_panel(
        tmp_path, zip(prompts, [c["message"]["content"] for c in choices], responses, strict=True)
    )

    result = score(panel, tiny_model(architecture), "--json", "--output", tmp_path / "cases.tsv")
    assert result.returncode == 0, result.stderr
    totals = json.loads(result.stdout)
    losses = [-sum(entry["logprob"] for entry in choice["logprobs"]["content"]) for choice in choices]
    assert (totals["tokens"], totals["top1_matches"], totals["target_mae"]) == (21, 21, 0)
    assert totals["mean_nll"] == pytest.approx(sum(losses) / 21)
    with (tmp_path / "cases.tsv").open() as table:
        assert [float(row["nll"]) for row in csv.DictReader(table, delimiter="\t")] == pytest.approx(losses)
    assert totals["passed"] is None
    assert PANEL_CHECKPOINT in result.stderr
    assert "differ in length" not in result.stderr


def test_a_random_model_that_claims_the_checkpoint_fails_the_pass_mark(tmp_path):
    response = {"choices": [{}], "usage": {"prompt_tokens": 99}}
    panel = write_panel(tmp_path, [("a", "b", response)] * 100, "deepseek-v4.1-flash-20260910-general")
    model = edited(
        tiny_model("deepseek41"), tmp_path / "m.gguf", {"general.source.revision": PANEL_CHECKPOINT}
    )
    result = score(panel, model)
    assert result.returncode == 1, result.stderr
    assert "FAILED" in result.stdout
    assert PANEL_CHECKPOINT not in result.stderr
    assert "100 prompts differ in length" in result.stderr


def test_a_case_past_the_context_stops_the_run_before_it_starts(tmp_path):
    result = score(write_panel(tmp_path, [("1" * 200, "b", None)]), tiny_model("llama"), "--context", "100")
    assert result.returncode == 2
    assert "case_000 has 2" in result.stderr
    assert "context is 100" in result.stderr
