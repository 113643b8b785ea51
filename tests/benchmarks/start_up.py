"""How soon haloq answers: `--help`, and the first token of a warm `haloq run`.

python tests/benchmarks/start_up.py [--model M] [--rounds N]

Each figure is of a whole process, from its start to its exit. The run is examples/batch.jsonl with every
answer limited to one token. So it includes the prefill of all eight prompts and the shutdown, and the first
token comes sooner than that. A first round, not counted, converts the model and compiles the modules.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.models import GRANITE
from support.service import Haloq, read_jsonl, write_jsonl
from support.shared import CHECKOUT


def one_token_each(folder):
    lines = read_jsonl(CHECKOUT / "examples/batch.jsonl")
    for line in lines:
        line["body"].pop("max_completion_tokens", None)
        line["body"]["max_tokens"] = 1
    return write_jsonl(folder / "in.jsonl", lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Haloq(Path(scratch)) as haloq:
        source, output = one_token_each(Path(scratch)), Path(scratch) / "out.jsonl"
        commands = {
            "--help": ["--help"],
            "run --help": ["run", "--help"],
            "--version": ["--version"],
            "run, one token each": ["run", source, "--model", arguments.model, "--output", output, "--fresh"],
        }
        for name, command in commands.items():
            seconds = [haloq.seconds_for(*command) for _ in range(1 + arguments.rounds)][1:]
            print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    main()
