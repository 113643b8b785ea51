"""Simulated: requests an hour for DeepSeek V4.1 Flash on a Strix Halo, by load and setting.

Without settings it compares the defaults with one request at a time. Each setting is varied alone.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.simulation import LOADS, Simulation

REQUESTS_PER_SEQUENCE = {"64K documents": 2, "2K prompts": 4, "images": 4}
LEAST_REQUESTS = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", choices=LOADS, action="append")
    parser.add_argument("--max-sequences", type=int, nargs="*", default=[])
    parser.add_argument("--sweep-tokens", type=int, nargs="*", default=[])
    parser.add_argument("--sweep-cost", type=float, nargs="*", default=[], help="in decode steps")
    arguments = parser.parse_args()
    variants = [{"max_sequences": count} for count in arguments.max_sequences]
    variants += [{"sweep_tokens": tokens} for tokens in arguments.sweep_tokens]
    variants += [{"sweep_cost": steps} for steps in arguments.sweep_cost]

    print(
        "| Load (simulated) | Sequences | Sweep | Sweep cost | Slots | Requests an hour | SSD MiB a token |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name in arguments.load or LOADS:
        for settings in variants or [{"max_sequences": 1}, {}]:
            simulation = Simulation(**settings)
            plan = simulation.plan
            result = simulation.run(
                LOADS[name], max(REQUESTS_PER_SEQUENCE[name] * plan.max_sequences, LEAST_REQUESTS)
            )
            print(
                f"| {name} | {plan.max_sequences} | {plan.sweep_tokens:,} "
                f"| {simulation.scheduler.sweep_cost_in_steps:g} | {plan.expert_slots:,} "
                f"| {result.requests_per_hour:.1f} | {result.disk_bytes_per_token / 2**20:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
