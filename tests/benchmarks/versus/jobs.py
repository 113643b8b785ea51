"""A whole job with shared documents, through `haloq run` and llama-server, from start to last answer."""

import json
import math
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import ClassVar

from benchmarks.versus.profiles import profile
from benchmarks.versus.programs import HALOQ, output_of, peer_program

from haloq.worker.frontend.frontend import Frontend
from haloq.worker.settings import EngineSettings

START_SECONDS = 300
QUESTIONS = (
    "Summarise the log.",
    "Which town appears most often?",
    "List the goods that are mentioned.",
    "What happened on the first day?",
    "What was the largest shipment?",
    "Write a title for this log.",
    "Which shipments were late?",
    "What should the owner do next?",
)
TOWNS = ("Bergen", "Lisbon", "Gdansk", "Cork", "Genoa", "Riga", "Nantes", "Malmo")
GOODS = ("timber", "salt", "wool", "copper", "barley", "glass", "paper", "olive oil")
OUTCOMES = ("arrived on time", "came two days late", "were held at customs", "were damaged by rain")


@dataclass(frozen=True)
class Job:
    documents: int  # each is asked every question
    lone_requests: int
    most_sentences: int = 50
    most_output_tokens: int = 64
    cap_bytes: ClassVar = None

    URL: ClassVar = "/v1/chat/completions"
    BACKEND: ClassVar = "cpu"
    PEER_BUILD: ClassVar = "native"
    PEER_SETTINGS: ClassVar = ("-np 16 -fa on", "-np 32 -fa on", "-np 16 -fa off")

    def __str__(self):
        count = self.documents * len(QUESTIONS) + self.lone_requests
        return f"{count} requests, {self.documents} shared documents, start-up included; requests a minute"

    def shrunk(self):
        return Job(documents=2, lone_requests=2, most_sentences=3, most_output_tokens=4)

    def ours(self, model, threads, options):
        return {"haloq": partial(self._haloq, model, threads, options)}

    def profile(self, model, threads):
        def jobs_for(engine):
            frontend = Frontend(model, engine.info.context)
            for number, body in enumerate(body for group in self._groups() for body in group):
                yield frontend.prepare(str(number), self.URL, body, seed=0, submitted_at=0).job

        return profile(EngineSettings(model, backend="cpu", threads=threads), jobs_for)

    def amount(self, _phase):
        return 60 * (self.documents * len(QUESTIONS) + self.lone_requests)

    def peer(self, model, threads, settings):
        """The client is as kind as can be: a document's questions go one after another, so that its slot
        keeps the prefix, and all slots stay busy."""
        slots = int(settings[settings.index("-np") + 1])
        groups = sorted(self._groups(), key=lambda group: -len(json.dumps(group)))
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
            address = f"{folder}/server.sock"
            command = [
                peer_program("llama-server", self.PEER_BUILD),
                "-m",
                model,
                "-t",
                threads,
                "-tb",
                threads,
                "--offline",
            ]
            command += ["--host", address, "--no-webui", "-c", slots * self._slot_context, *settings]
            started = time.monotonic()
            with subprocess.Popen([str(part) for part in command], stdout=log, stderr=log) as server:
                try:
                    _wait_until_ready(server, address, Path(log.name))
                    with ThreadPoolExecutor(slots) as pool:
                        answers = pool.map(
                            lambda group: [_ask(address, self.URL, body) for body in group], groups
                        )
                        return _rates([answer for group in answers for answer in group], started)
                finally:
                    server.kill()

    @property
    def _slot_context(self):
        return 2048

    def _haloq(self, model, threads, options):
        bodies = [body for group in self._groups() for body in group]
        random.Random(0).shuffle(bodies)
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            lines = (
                {"custom_id": str(n), "method": "POST", "url": self.URL, "body": body}
                for n, body in enumerate(bodies)
            )
            source.write_text("".join(json.dumps(line) + "\n" for line in lines))
            command = [HALOQ, "run", source, "--model", model, "--output", output, "--backend", self.BACKEND]
            started = time.monotonic()
            output_of([*command, "--threads", threads, *options], env=os.environ | {"HALOQ_HOME": folder})
            with output.open() as results:
                return _rates([json.loads(line)["response"]["body"] for line in results], started)

    def _groups(self):
        draw = random.Random(0)

        def log(sentences):
            return " ".join(
                f"On day {day + 1}, {draw.randrange(10, 900)} crates of {draw.choice(GOODS)} "
                f"from {draw.choice(TOWNS)} {draw.choice(OUTCOMES)}."
                for day in range(sentences)
            )

        def body(text, question):
            return {
                "messages": [{"role": "user", "content": f"{text}\n\n{question}"}],
                "max_tokens": draw.randint(self.most_output_tokens // 4, self.most_output_tokens),
                "temperature": 0,
            }

        texts = [
            log(draw.randint(self.most_sentences // 3, self.most_sentences)) for _ in range(self.documents)
        ]
        shared = [[body(text, question) for question in QUESTIONS] for text in texts]
        lone = [[body(log(draw.randint(1, 6)), draw.choice(QUESTIONS))] for _ in range(self.lone_requests)]
        return shared + lone


@dataclass(frozen=True)
class LongDocumentsJob(Job):
    """On a GPU. Prompts are token ids, since a synthetic model has no real vocabulary."""

    lone_requests: int = 0
    document_tokens: int = 16384
    most_output_tokens: int = 128

    URL: ClassVar = "/v1/completions"
    BACKEND: ClassVar = "auto"
    PEER_BUILD: ClassVar = "gpu"
    PEER_SETTINGS: ClassVar = ("-np 8 -ngl 99 -fa on -b 4096 -ub 4096",)
    QUESTIONS: ClassVar = 4
    QUESTION_TOKENS: ClassVar = 24

    def __str__(self):
        asked = (
            f"{self.documents} documents of {self.document_tokens} tokens, {self.QUESTIONS} questions each"
        )
        return f"{asked}, start-up included; requests a minute"

    def shrunk(self):
        return LongDocumentsJob(documents=2, document_tokens=40, most_output_tokens=3)

    @property
    def _slot_context(self):
        return 256 * math.ceil(
            (self.document_tokens + self.QUESTION_TOKENS + self.most_output_tokens + 1) / 256
        )

    def _groups(self):
        draw = random.Random(0)
        answer = {"max_tokens": self.most_output_tokens, "ignore_eos": True, "temperature": 0}

        def tokens(count):
            return [draw.randrange(20, 500) for _ in range(count)]

        return [
            [{"prompt": document + tokens(self.QUESTION_TOKENS), **answer} for _ in range(self.QUESTIONS)]
            for document in (tokens(self.document_tokens) for _ in range(self.documents))
        ]


def _rates(answers, started):
    seconds = time.monotonic() - started
    # Rounding differs between the engines, and so do the answers. This shows that the work was alike.
    prompt, output = (
        sum(answer["usage"][f"{kind}_tokens"] for answer in answers) for kind in ("prompt", "completion")
    )
    print(f"    {prompt:,} prompt and {output:,} output tokens in {seconds:.1f} s", file=sys.stderr)
    return {"job": 60 * len(answers) / seconds}


def _wait_until_ready(server, address, log):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return _ask(address, "/health")
        time.sleep(0.05)
    sys.exit(f"llama-server did not start:\n{log.read_text(errors='replace')[-2000:]}")


def _ask(address, url, body=None):
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(address)
        payload = json.dumps(body) if body else None
        connection.request("POST" if body else "GET", url, payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"llama-server answered {response.status}: {response.read()[:500]!r}")
        return json.load(response)
