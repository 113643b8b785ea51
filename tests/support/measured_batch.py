"""A batch in a process of its own, which reports its plan, its memory and its answers."""

import json
import re
import sys
from pathlib import Path

from haloq.worker.engine import loading
from haloq.worker.errors import AdmissionError
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.settings import EngineSettings
from support.engines import finish, random_tokens, trace, traced_job


def batch_command(model, **options):
    """The options are those of `main`. The command prints a line of JSON after each round."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})"
    run = f"from support.measured_batch import main; main({str(model)!r}, **{options!r})"
    return [sys.executable, "-c", f"{start}; {run}"]


def _peak_bytes():
    """Without the mapped libraries, which the kernel can drop."""
    status = Path("/proc/self/status").read_text()
    peak, libraries = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("VmHWM", "RssFile"))
    return (peak - libraries) * 1024


def main(model, prompt_tokens, answer_tokens, sequences, rounds=1, available_bytes=None, **settings):
    """Each round draws its prompts from other tokens. With `rounds` None, each line of input starts one."""
    if available_bytes:
        loading.read_memory = lambda _: Reading(available_bytes)
    sizes = {"backend": "cpu", "context": prompt_tokens + answer_tokens, "uses_tokenizer": False}
    try:
        engine = loading.open_engine(EngineSettings(Path(model), **sizes | settings))
    except AdmissionError as error:
        sys.exit(str(error))
    counters = engine.counters
    for subject, _ in enumerate(sys.stdin if rounds is None else range(rounds)):
        first = subject % 4 * 64
        prompts = (first + random_tokens([subject, each], prompt_tokens, 64) for each in range(sequences))
        jobs = [traced_job(name, prompt, answer_tokens) for name, prompt in enumerate(prompts)]
        finish(engine, *jobs)
        report = {
            "traces": [trace(job) for job in jobs],
            "planned_bytes": sum(counters.ledger_bytes.values()),
            "peak_bytes": _peak_bytes(),
            "oom_score_adj": int(Path("/proc/self/oom_score_adj").read_text()),
        }
        print(json.dumps(report | vars(counters)), flush=True)
