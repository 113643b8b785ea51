"""A live call's time to its first token beside a full batch, and what the calls cost that batch.

python tests/benchmarks/live_calls.py MODEL [OPTIONS OF haloq worker]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import openai

sys.path.insert(0, str(Path(__file__).parents[1]))

from haloq.api import Client
from support.engines import random_tokens
from support.service import Haloq, wait_until

SEQUENCES, CALLS, CALL_TOKENS = 16, 5, 16
# The number of lines, and the tokens of each prompt and answer.
BATCHES = {"long prompts": (2, 4000, 1), "answers in every slot": (2 * SEQUENCES, 8, 256)}


def call(api, number):
    """The seconds to the first token, and to the last."""
    began, messages = time.perf_counter(), [{"role": "user", "content": f"{number}: name a knot."}]
    options = {"max_tokens": CALL_TOKENS, "reasoning_effort": "none", "extra_body": {"ignore_eos": True}}
    chunks = api.chat.completions.create(model="m", messages=messages, stream=True, temperature=0, **options)
    times = [time.perf_counter() - began for chunk in chunks if chunk.choices[0].delta.content]
    return times[0], times[-1]


def run_batch(client, api, seed, shape, calls):
    lines, prompt_tokens, answer_tokens = shape
    body = {"max_tokens": answer_tokens, "ignore_eos": True}
    batch = client.submit(
        {
            "custom_id": str(n),
            "url": "/v1/completions",
            "body": body | {"prompt": random_tokens([seed, n], prompt_tokens).tolist()},
        }
        for n in range(lines)
    )
    wait_until(lambda: client.status(batch.id).running)
    times = []
    for number in range(calls):
        time.sleep(0.5)
        assert not client.status(batch.id).finished, "the batch is too short for this machine"
        times.append(call(api, 10 * seed + number))
    batch = client.wait(batch.id)
    return batch.finished_at - batch.started_at, times


def described(times):
    firsts, lasts = zip(*times, strict=True)
    first, last = statistics.median(firsts), statistics.median(lasts)
    return f"first token {first:.2f} s (at most {max(firsts):.2f}), last {last:.2f} s"


def main(model, *options):
    with tempfile.TemporaryDirectory() as folder, Haloq(Path(folder)) as haloq:
        box = haloq.start(
            "serve", "--model", model, "--name", "m", "--port", 0, "--max-sequences", SEQUENCES, *options
        )
        api = openai.OpenAI(base_url=box.wait_for(r"serving (http\S+/v1)")[1], api_key="unused")
        client = Client(box.wait_for(r"embedded Redis is at (unix:[\w/.%-]+)")[1])
        call(api, -1)
        print("no batch:", described([call(api, number) for number in range(CALLS)]))
        for seed, (name, shape) in enumerate(BATCHES.items(), start=1):
            for calls in (0, CALLS):
                before = sum(box.engine().cpu_times()[:2])
                seconds, times = run_batch(client, api, 2 * seed + bool(calls), shape, calls)
                used = sum(box.engine().cpu_times()[:2]) - before
                print(f"{name}, {calls} calls: the batch took {seconds:.1f} s, the engine {used:.1f} core-s")
            print(f"{name}: {described(times)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
