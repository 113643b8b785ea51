"""What `haloq run` costs on top of the engine: whole processes, from start to exit, in alternating runs.

python tests/benchmarks/run_overhead.py [--model M] [--rounds N] [--requests N]

A request has 128 + 32 tokens. The yardstick loads the model and runs the same requests with no queue.
A first round, which is not counted, compiles the modules.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from haloq.worker.files.hub import resolve_model
from support.models import GRANITE
from support.service import Haloq, write_jsonl

ENGINE_ALONE = """
import json, sys
from pathlib import Path
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.settings import EngineSettings
from haloq.worker.engine.loading import open_engine

with open_engine(EngineSettings(Path(sys.argv[1]))) as engine:
    frontend = Frontend(sys.argv[1], engine.info.context)
    for line in map(json.loads, open(sys.argv[2])):
        prepared = frontend.prepare(line["custom_id"], line["url"], line["body"], seed=0, submitted_at=0)
        engine.submit(prepared.job)
    while not engine.idle:
        engine.step()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=32)
    arguments = parser.parse_args()
    model, generator = resolve_model(arguments.model), random.Random(0)
    bodies = [
        {
            "prompt": generator.choices(range(100, 500), k=128),
            "max_tokens": 32,
            "ignore_eos": True,
            "temperature": 0,
        }
        for _ in range(arguments.requests)
    ]
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    seconds = {"engine": [], "run": []}
    for _ in range(1 + arguments.rounds):
        for way, samples in seconds.items():
            with tempfile.TemporaryDirectory() as scratch, Haloq(Path(scratch)) as haloq:
                source, output = write_jsonl(Path(scratch) / "in.jsonl", lines), Path(scratch) / "out.jsonl"
                if way == "run":
                    samples.append(haloq.seconds_for("run", source, "--model", model, "--output", output))
                else:
                    program = [sys.executable, "-P", "-c", ENGINE_ALONE]
                    samples.append(haloq.seconds_for(model, source, program=program))
                print(f"{way}: {samples[-1]:.2f} s", flush=True)
    engine, run = (statistics.median(samples[1:]) for samples in seconds.values())
    print(f"median: {run - engine:+.2f} s, {run / engine - 1:+.1%}")


if __name__ == "__main__":
    main()
