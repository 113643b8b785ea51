"""One long prompt through `haloq run`, on a small synthetic V4.1."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from haloq.worker.files.gguf import open_gguf
from haloq.worker.models.families import needs_of, read_layout
from support.engines import random_tokens
from support.models import tiny_model
from support.service import Haloq, read_jsonl, write_jsonl

CONTEXT = 2**18
OUTPUT_TOKENS = 128
SWEEP_TOKENS = 2048


@dataclass(frozen=True)
class LongRun:
    usage: dict
    seconds: float
    engine_peak_bytes: int
    state_bytes: int


def run_long_prompt(folder, prompt_tokens):
    """Every length has the same settings, so the peaks differ only by what the length itself takes."""
    model = tiny_model("deepseek41", context_length=CONTEXT, index_heads=1)
    body = {
        "prompt": random_tokens(prompt_tokens, prompt_tokens).tolist(),
        "max_tokens": OUTPUT_TOKENS,
        "ignore_eos": True,
    }
    line = {"custom_id": "long", "method": "POST", "url": "/v1/completions", "body": body}
    source, output = (folder / f"{name}-{prompt_tokens}.jsonl" for name in ("input", "output"))
    options = ["--backend", "cpu", "--context", CONTEXT, "--max-sequences", 1, "--sweep-tokens", SWEEP_TOKENS]
    with Haloq(folder) as haloq:
        began, peak_bytes, engine = time.monotonic(), 0, None
        command = haloq.start(
            "run", write_jsonl(source, [line]), "--model", model, "--output", output, *options
        )
        while command.process.poll() is None:
            if engine := engine or command.engine():
                peak_bytes = max(peak_bytes, _peak_bytes(engine.pid))
            time.sleep(0.05)
        seconds = time.monotonic() - began
        command.finish()
    (answer,) = read_jsonl(output)
    shape = needs_of(read_layout(open_gguf(model)), exact=False).state
    state_bytes = shape.pages(prompt_tokens + OUTPUT_TOKENS) * shape.page_bytes
    return LongRun(answer["response"]["body"]["usage"], seconds, peak_bytes, state_bytes)


def _peak_bytes(pid):
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(match[1])
    return 0
