"""Equal sequences through `haloq bench` and llama-batched-bench."""

import json
import math
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from benchmarks.versus.profiles import profile
from benchmarks.versus.programs import HALOQ, output_of, peer_program

from haloq.worker.settings import EngineSettings
from haloq.worker.tools.benchmark import random_jobs
from support.memory_cap import drop_from_page_cache, memory_cap

ATTEMPTS = 5  # llama.cpp can exit before its logging thread has printed the result


@dataclass(frozen=True)
class Batch:
    sequences: int
    prompt_tokens: int
    output_tokens: int
    cap_bytes: int | None = None

    PEER_SETTINGS: ClassVar = ("-fa on", "-fa off", "-fa on -ub 2048", "-fa on -kvu")

    def __str__(self):
        cap = f", under a cap of {self.cap_bytes >> 20:,} MiB" if self.cap_bytes else ""
        return (
            f"{self.sequences} x ({self.prompt_tokens} + {self.output_tokens}) tokens{cap}; tokens a second"
        )

    def shrunk(self):
        return Batch(min(self.sequences, 2), 32, 4, self.cap_bytes)

    def ours(self, model, threads, options):
        contestants = {"haloq": partial(self._haloq, model, threads, options)}
        if self.cap_bytes:
            contestants["haloq, no cap"] = partial(
                replace(self, cap_bytes=None)._haloq, model, threads, options
            )
        return contestants

    def profile(self, model, threads):
        sizes = {"context": self.prompt_tokens + self.output_tokens, "max_sequences": self.sequences}
        settings = EngineSettings(model, backend="cpu", threads=threads, uses_tokenizer=False, **sizes)
        return profile(
            settings,
            lambda engine: random_jobs(engine, self.prompt_tokens, self.output_tokens, self.sequences),
        )

    def amount(self, phase):
        """What a phase's rate counts. An answer's first token comes from its sweep."""
        return self.sequences * (self.prompt_tokens if phase == "prefill" else self.output_tokens - 1)

    def peer(self, model, threads, settings):
        context = self.sequences * math.ceil((self.prompt_tokens + self.output_tokens) / 256) * 256
        command = [
            peer_program("llama-batched-bench"),
            "-m",
            model,
            "-t",
            threads,
            "-tb",
            threads,
            "-c",
            context,
        ]
        command += ["-ntg", self.output_tokens, "-npl", self.sequences]
        command += ["--output-format", "jsonl", *settings]
        if self.cap_bytes:
            command.append("--no-repack")  # a repacked copy cannot be paged out
        for attempt in range(ATTEMPTS):
            prompts = f"{self.prompt_tokens}{',1' * attempt}"  # short runs after it give that thread time
            for line in self._run([*command, "-npp", prompts], model).splitlines():
                if line.startswith("{"):
                    result = json.loads(line)
                    return self._rates(result["speed_pp"], result["speed_tg"])
        sys.exit(f"llama-batched-bench printed no result in {ATTEMPTS} runs")

    def _haloq(self, model, threads, options):
        command = [HALOQ, "bench", "--model", model, "--backend", "cpu", "--threads", threads, "--json"]
        command += ["--prompt-tokens", self.prompt_tokens, "--output-tokens", self.output_tokens]
        result = json.loads(self._run([*command, "--sequences", self.sequences, *options], model))
        return self._rates(result["prefill_tokens_per_second"], result["decode_tokens_per_second"])

    def _rates(self, prefill, decode):
        seconds = self.prompt_tokens / prefill + self.output_tokens / decode
        return {
            "prefill": prefill,
            "decode": decode,
            "whole": (self.prompt_tokens + self.output_tokens) / seconds,
        }

    def _run(self, command, model):
        if not self.cap_bytes:
            _warm_page_cache(model)
            return output_of(command)
        drop_from_page_cache(model)
        with memory_cap(self.cap_bytes) as cap:
            return output_of(cap.wrap(command))


def _warm_page_cache(model):
    """llama.cpp maps its file, and would otherwise read it while it is timed."""
    buffer = bytearray(2**24)
    with model.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
