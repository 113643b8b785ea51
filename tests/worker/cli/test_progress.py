import sys
import time

from haloq.api import Counts, Worker
from haloq.worker.cli.progress import Progress


def test_rates_are_shown_once_a_token_has_moved(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = Progress()

    def line_at(seconds, **counters):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        progress.show(Counts(), 3, [Worker("w", ["m"], "working", 0.0, counters=counters)], None)
        return capsys.readouterr().err.rpartition("| ")[2].strip()

    assert line_at(0) == line_at(5, images=1) == "0/3 requests"
    assert line_at(10, prefill_tokens=500, decode_tokens=5).endswith(", 50 prompt and 0.5 output tokens/s")
