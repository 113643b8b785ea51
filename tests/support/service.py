"""Real Redis servers and real haloq processes for tests, and the requests to send them."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import redis

from haloq.api.wire.results import Result
from haloq.worker.service.children import start_child
from haloq.worker.service.local.redis_server import redis_binary

HALOQ = [sys.executable, "-P", "-c", "from haloq.worker.cli.main import main; main()"]
PATIENCE_SECONDS = 120


def wait_until(condition, seconds=PATIENCE_SECONDS, every=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def chat_line(custom_id, text="Hello", **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields
    return {"custom_id": str(custom_id), "method": "POST", "url": "/v1/chat/completions", "body": body}


def chat_lines(count, **fields):
    return [chat_line(f"r{number}", f"Question {number}?", **fields) for number in range(count)]


def write_jsonl(path, lines):
    """A string stands for itself."""
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def choices(output_lines):
    """What must be the same however the requests were run."""
    return [(line["custom_id"], line["response"]["body"]["choices"]) for line in output_lines]


def store_of(client):
    """For tests that look behind the public client."""
    return client._store


def made_up_answer(leased, text="answer", finish_reason="stop"):
    """For tests of the store, in which the test is the worker."""
    request, _ = leased.packed.unpack()
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    body = {"id": "c", "model": "m", "system_fingerprint": "fp", "choices": [choice], "usage": usage}
    return leased, Result.of(request, body)


class RedisServer:
    """On a loopback port of its own, with its append-only file in `folder`."""

    def __init__(self, folder, **options):
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._options = {"bind": "127.0.0.1", "port": self.port, "save": "", "appendonly": "yes"}
        self._options |= {name.replace("_", "-"): value for name, value in options.items()}
        self.admin = redis.Redis("127.0.0.1", self.port, protocol=2, password=options.get("requirepass"))
        self.start()

    def start(self):
        arguments = [text for name, value in self._options.items() for text in (f"--{name}", str(value))]
        self.process = start_child([redis_binary(), *arguments], cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._answers, every=0.005)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.kill()

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as link:
            link.sendall(b"PING\r\n")
            return not link.recv(64).startswith(b"-LOADING")


class Command:
    """A running process, whose output goes to files."""

    def __init__(self, command, log_stem, **options):
        self._paths = log_stem.with_suffix(".out"), log_stem.with_suffix(".err")
        with self._paths[0].open("wb") as out, self._paths[1].open("wb") as err:
            self.process = start_child(
                command, stdout=out, stderr=err, **{"stdin": subprocess.DEVNULL} | options
            )

    @property
    def stdout(self):
        return self._paths[0].read_text()

    @property
    def stderr(self):
        return self._paths[1].read_text()

    def finish(self, status=0):
        assert self.process.wait(PATIENCE_SECONDS * 2) == status, self.stderr
        return self

    def wait_for(self, pattern):
        """Returns the match in its standard error."""
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.stderr))
        match = re.search(pattern, self.stderr)
        assert match, self.stderr
        return match

    def descendants(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def engine(self):
        for child in self.descendants():
            with suppress(psutil.Error):
                if "haloq.worker.service.engine_child" in child.cmdline():
                    return child
        return None

    def kill(self):
        self.process.kill()
        self.process.wait()


class Haloq:
    """Starts haloq commands with a home and settings of their own, and ends those that are left."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HALOQ_")}
        cache = {name: os.environ[name] for name in ["HALOQ_CACHE"] if name in os.environ}
        self.environment = kept | cache | {"HALOQ_HOME": str(self.home), "XDG_CONFIG_HOME": str(folder)}
        self.environment["HALOQ_GPU_ROOT"] = str(folder)  # hides real GPUs, which "/" shows again
        self._started = []

    def start(self, *arguments, program=HALOQ, env=None, **options):
        stem = self.folder / f"command-{len(self._started)}"
        command = [*program, *map(str, arguments)]
        self._started.append(Command(command, stem, env=self.environment | (env or {}), **options))
        return self._started[-1]

    def __call__(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def seconds_for(self, *arguments, **options):
        """From start to exit, for benchmarks. Modules keep their compiled form, as installed ones do."""
        began = time.perf_counter()
        command = self.start(*arguments, env={"PYTHONDONTWRITEBYTECODE": ""}, **options)
        command.process.wait()  # with a time limit it would poll
        seconds = time.perf_counter() - began
        command.finish()
        return seconds

    def worker(self, url, model, *arguments, **options):
        return self.start("worker", "--redis", url, "--model", model, "--threads", 1, *arguments, **options)

    def server(self, url, *arguments, **options):
        """Returns the command and its base URL."""
        command = self.start("serve", "--redis", url, "--port", 0, *arguments, **options)
        return command, command.wait_for(r"serving (http\S+/v1)")[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._started:
            command.kill()
