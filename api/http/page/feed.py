"""The server's hold on one feeder process. A table that swells or hangs its parser ends only that."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from haloq.api.documents.reader import MAX_MEMORY_BYTES
from haloq.api.http.page import feeder
from haloq.api.wire.errors import HaloqError

_OPENING_CPU_SECONDS = 300.0
_WATCH_SECONDS = 0.05
_WAIT_NOTE_SECONDS = 5.0  # a feeder repeats why it waits for as long as it does


class Feed:
    def __init__(self, order: feeder.Order) -> None:
        self.batch_id = order.batch_id
        self.problem: str | None = None  # why it ended early
        self.is_running = True
        self._name = order.job.files[0].name if order.job.is_table else "the files"
        self._waits = ("", 0.0)
        self._has_opened = threading.Event()
        self._process = psutil.Popen(
            [sys.executable, "-P", "-m", feeder.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the server, and the end of the pipe ends this
        )
        threading.Thread(target=self._converse, args=[order], daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def waits(self) -> str | None:
        reason, told_at = self._waits
        return reason if reason and time.monotonic() - told_at < _WAIT_NOTE_SECONDS else None

    def wait_for_batch(self) -> str:
        self._has_opened.wait()
        if self.batch_id is None:
            raise HaloqError(self.problem)
        return self.batch_id

    def _end(self, problem: str) -> None:
        self.problem = problem
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _converse(self, order: feeder.Order) -> None:
        with suppress(OSError, ValueError), self._process:
            self._process.stdin.write(order.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()
            for news in map(json.loads, self._process.stdout):
                self.problem = news.get("problem", self.problem)
                if "waits" in news:
                    self._waits = (news["waits"], time.monotonic())
                if "batch_id" in news:
                    self.batch_id = news["batch_id"]
                    self._has_opened.set()
        if self._process.wait() and not self.problem:
            self.problem = f"the process that read {self._name} crashed"
        self.is_running = False
        self._has_opened.set()

    def _watch(self) -> None:
        with suppress(psutil.Error):
            while self.is_running:
                if self._process.memory_info().rss > MAX_MEMORY_BYTES:
                    self._end(f"reading {self._name} takes more than {MAX_MEMORY_BYTES // 2**20:,} MiB")
                elif (
                    not self._has_opened.is_set()
                    and sum(self._process.cpu_times()[:2]) > _OPENING_CPU_SECONDS
                ):
                    self._end(f"opening {self._name} takes over {_OPENING_CPU_SECONDS:.0f} s: split it")
                time.sleep(_WATCH_SECONDS)
