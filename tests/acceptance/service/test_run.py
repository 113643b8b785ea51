"""`haloq run`, as a user runs it."""

import os
import re
import signal
from contextlib import suppress

import psutil
import pytest

from support.models import tiny_model
from support.service import (
    HALOQ,
    chat_line,
    chat_lines,
    choices,
    has_ended,
    read_jsonl,
    wait_until,
    write_jsonl,
)


def run_arguments(source, output, model, *more):
    return ["run", source, "--model", model, "--output", output, "--threads", 1, *more]


def reused(command):
    match = re.search(r"\(([\d,]+) reused", command.stderr)
    return int(match[1].replace(",", "")) if match else 0


def test_every_line_gets_a_result_in_input_order(haloq, tmp_path, model):
    lines = [
        chat_line("long", max_tokens=30, ignore_eos=True),
        "{broken",
        "",
        chat_line("long"),
        chat_line("stream", stream=True),
        chat_line("huge", "word " * 500),
        chat_line("huger", "word " * 600),
        {
            "custom_id": "plain\u2028\ud800",
            "url": "/v1/completions",
            "body": {"prompt": "Once", "model": "any"},
        },
    ]
    source, output = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    command = haloq(*run_arguments(source, output, model, "--context", 256), status=1)

    first, broken, repeat, stream, huge, _, plain = read_jsonl(output)
    assert first["response"]["body"]["usage"]["completion_tokens"] == 30 and first["error"] is None
    assert first["response"]["body"]["system_fingerprint"] == plain["response"]["body"]["system_fingerprint"]
    assert plain["custom_id"] == "plain\u2028\ud800"
    assert broken["response"] is None and broken["error"]["message"].startswith("line 2: ")
    assert (repeat["custom_id"], repeat["error"]["code"]) == ("long", "duplicate_custom_id")
    assert (stream["response"]["status_code"], stream["response"]["body"]["error"]["param"]) == (
        400,
        "stream",
    )
    assert re.match(r"line 6: .* \d{3,} tokens.* 256 tokens", huge["response"]["body"]["error"]["message"])
    assert "2 of 7 requests succeeded, 5 failed" in command.stderr and command.stdout == ""
    assert "commonest error: context_length_exceeded (2), as in line 6" in command.stderr
    assert [path.name for path in tmp_path.glob("out*")] == ["out.jsonl"]


def test_only_answers_that_still_hold_are_reused(haloq, tmp_path, model):
    lines, output = chat_lines(3), tmp_path / "out.jsonl"
    source = write_jsonl(tmp_path / "in.jsonl", lines)
    haloq(*run_arguments(source, output, model))
    before = output.read_bytes()
    assert reused(haloq(*run_arguments(source, output, model))) == 3 and output.read_bytes() == before

    answers = dict(choices(read_jsonl(output)))
    write_jsonl(source, [lines[2], chat_line("r1", "Another question"), lines[0]])
    assert reused(haloq(*run_arguments(source, output, model))) == 2
    edited = choices(read_jsonl(output))
    assert [choice == answers[custom_id] for custom_id, choice in edited] == [True, False, True]

    other_model = tmp_path / model.name
    other_model.write_bytes(tiny_model("granitemoe", seed=7).read_bytes())
    for arguments in ([other_model], [model, "--exact"], [model, "--context", 512], [model, "--fresh"]):
        assert reused(haloq(*run_arguments(source, output, *arguments))) == 0
    assert choices(read_jsonl(output)) == edited


def test_an_interrupted_run_leaves_no_process_and_resumes_with_the_same_answers(haloq, tmp_path, model):
    lines = chat_lines(60, max_tokens=40, ignore_eos=True, logprobs=True)
    source, output = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    haloq(*run_arguments(source, tmp_path / "undisturbed.jsonl", model))
    arguments = run_arguments(source, output, model, "--max-sequences", 1)
    partial, finished = tmp_path / "out.jsonl.partial", 0
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        command = haloq.start(*arguments)
        wait_until(command.engine, every=0.01)
        wait_until(lambda: partial.exists() and partial.read_bytes().count(b"\n") > finished, every=0.01)  # noqa: B023
        processes = command.descendants()
        assert len(processes) == 2  # Redis and the engine
        command.process.send_signal(number)
        command.finish(status)
        wait_until(lambda: all(map(has_ended, processes)), seconds=10)  # noqa: B023
        finished = partial.read_bytes().count(b"\n")
        assert not output.exists()

    for damaged in haloq.home.glob("runs/*/redis/**/*.aof"):
        damaged.write_bytes(b"not an append-only file")
    assert finished <= reused(haloq(*arguments)) < len(lines)
    assert choices(read_jsonl(output)) == choices(read_jsonl(tmp_path / "undisturbed.jsonl"))


def test_a_run_outlives_its_engine_and_admits_no_twin(haloq, tmp_path, model):
    source = write_jsonl(tmp_path / "in.jsonl", chat_lines(20, max_tokens=40, ignore_eos=True))
    arguments = run_arguments(source, tmp_path / "out.jsonl", model, "--max-sequences", 1)
    command = haloq.start(*arguments)
    first = wait_until(command.engine)
    first.suspend()
    wait_until(lambda: list(haloq.home.glob("runs/*/journal.sqlite")))
    assert "another `haloq run`" in haloq(*arguments, status=2).stderr
    first.kill()
    second = wait_until(lambda: (engine := command.engine()) != first and engine)
    second.kill()
    assert "20 of 20 requests succeeded" in command.finish().stderr
    (log,) = haloq.home.glob("runs/*/worker.log")
    assert "signal 9" in log.read_text() and "ready" not in command.stderr


def test_a_model_that_changes_under_a_run_ends_it(haloq, tmp_path, model):
    source = write_jsonl(tmp_path / "in.jsonl", chat_lines(200, max_tokens=40, ignore_eos=True))
    link = tmp_path / "model.gguf"
    link.hardlink_to(model)
    command = haloq.start(*run_arguments(source, tmp_path / "out.jsonl", link, "--max-sequences", 1))
    command.wait_for("context")
    link.unlink()
    link.hardlink_to(tiny_model("granitemoe", seed=7))
    command.engine().kill()
    assert "changed during the run" in command.finish(2).stderr


def test_a_file_with_no_request_has_status_2(haloq, tmp_path, model):
    source = write_jsonl(tmp_path / "in.jsonl", ["name,text", "a,b"])
    command = haloq(*run_arguments(source, "-", model), status=2)
    assert command.stdout.count("invalid_json_line") == 2 and "no line of" in command.stderr


def test_a_run_works_in_a_pipe_and_from_a_deep_home(haloq, tmp_path, model):
    source = write_jsonl(tmp_path / "in.jsonl", chat_lines(2))
    reading, writing = os.pipe()
    os.write(writing, source.read_bytes())
    os.close(writing)
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder was imported')")
    home = {"HALOQ_HOME": str(tmp_path / ("a deep home " * 10))}
    command = haloq(*run_arguments("-", "-", model), stdin=reading, env=home, cwd=tmp_path)
    os.close(reading)
    assert re.findall(r'"custom_id": "(\w+)"', command.stdout) == ["r0", "r1"]


@pytest.mark.parametrize(
    ("source", "output", "more", "words"),
    [
        ("absent.jsonl", "out.jsonl", [], "cannot read absent.jsonl"),
        ("empty.jsonl", "out.jsonl", [], "no requests"),
        ("in.jsonl", "in.jsonl", [], "overwrite the input"),
        ("in.jsonl", "absent/out.jsonl", [], "is missing"),
        ("in.jsonl", "out.jsonl", ["--model", "in.jsonl"], "GGUF"),
        ("in.jsonl", "out.jsonl", ["--context", 10**7], "context"),
    ],
)
def test_when_nothing_can_run_the_cause_is_named(haloq, tmp_path, model, source, output, more, words):
    write_jsonl(tmp_path / "in.jsonl", chat_lines(1))
    write_jsonl(tmp_path / "empty.jsonl", [""])
    (tmp_path / "out.jsonl").write_text("earlier results")
    message = haloq(*run_arguments(source, output, model, *more), status=2, cwd=tmp_path).stderr
    assert words in message and "Traceback" not in message
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["earlier results"]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_lines(haloq, tmp_path):
    def peak_bytes(count):
        lines = ({"custom_id": str(n), "url": "/v1/completions", "body": body} for n in range(count))
        source = write_jsonl(tmp_path / "in.jsonl", lines)
        arguments = run_arguments(source, tmp_path / f"{count}.jsonl", tiny_model("llama", layers=1))
        command = haloq.start(*arguments, program=[*HALOQ[:-1], wake_ups + HALOQ[-1]])
        peaks = {}

        def measure():
            for process in [psutil.Process(command.process.pid), *command.descendants()]:
                with suppress(psutil.NoSuchProcess):
                    # Redis forks now and then to rewrite its file, and the fork's pages are its parent's.
                    if not has_ended(process) and not process.parent().name().startswith(("redis", "valkey")):
                        peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
            return command.process.poll() is not None

        wait_until(measure, seconds=800, every=0.2)
        command.finish()
        return sum(peaks.values())

    # A run imports these 7 MiB only if it ever finds its worker idle, which is a matter of timing.
    wake_ups = "import celery.app.amqp, celery.app.base, celery.backends.base, kombu.transport.redis; "
    body = {"prompt": [5], "max_tokens": 1}
    assert peak_bytes(80_000) - peak_bytes(20_000) < 8 * 2**20
