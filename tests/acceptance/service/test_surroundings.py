"""What haloq stands on gives way: its model's file, its terminal, and the places where it writes."""

import os
import shutil
import signal
import subprocess

import pytest

from haloq.api import HaloqError
from haloq.worker.cli.output import whole_file
from support.models import tiny_model
from support.page import answered_table
from support.service import HALOQ, chat_lines, read_jsonl, store_of, wait_until, write_jsonl


def test_no_answer_mixes_a_model_with_the_one_that_overwrites_it(haloq, redis_server, client, tmp_path):
    path, other = shutil.copy(tiny_model("granitemoe"), tmp_path / "m.gguf"), tiny_model("granitemoe", seed=1)
    lines = chat_lines(6, max_tokens=24, temperature=0, ignore_eos=True)
    worker = haloq.worker(redis_server.url, path, "--expert-cache", "4MiB", "--max-sequences", 2)

    def answers(batch):
        bodies = [result.body for result in client.results(client.wait(batch.id, 240).id)]
        return [(body["system_fingerprint"], body["choices"]) for body in bodies]

    old = answers(client.submit(lines))
    batch = client.submit(lines)
    wait_until(lambda: (now := client.status(batch.id)).running or now.finished, every=0.001)
    shutil.copy(other, path)
    worker.wait_for("was written to")
    during, new = answers(batch), answers(client.submit(lines))
    assert old[0][0] != new[0][0] and old[0][1] != new[0][1]
    assert all(answer in either for answer, *either in zip(during, old, new, strict=True))


def test_a_run_outlives_its_terminal(haloq, model, tmp_path):
    source, output = write_jsonl(tmp_path / "in.jsonl", chat_lines(3)), tmp_path / "out.jsonl"
    terminal, ours = os.openpty()
    command = [*HALOQ, "run", source, "--model", model, "--output", output, "--threads", "1"]
    with subprocess.Popen(command, stdout=ours, stderr=ours, env=haloq.environment) as run:
        os.close(ours)
        os.read(terminal, 1)
        os.close(terminal)
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 0 and len(read_jsonl(output)) == 3


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_a_standard_output_that_fails_is_reported(haloq, redis_server, redirection):
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *HALOQ]
    message = haloq("status", "--redis", redis_server.url, program=shell, status=2).stderr
    assert "standard output" in message and "Traceback" not in message and "Exception" not in message


def test_a_full_folder_for_temporary_files_is_not_taken_for_the_output_s(
    haloq, redis_server, client, tmp_path
):
    batch_id, shell = answered_table(store_of(client), 200), ["sh", "-c", 'ulimit -f 4; "$@"', "sh", *HALOQ]
    arguments = ["results", batch_id, "--output", tmp_path / "out.xlsx", "--redis", redis_server.url]
    message = haloq(*arguments, program=shell, status=2).stderr
    assert "Set TMPDIR" in message and "Traceback" not in message and not (tmp_path / "out.xlsx").exists()


def test_two_writers_of_one_output_do_not_mix(tmp_path):
    output = tmp_path / "out.jsonl"
    with whole_file(str(output)) as first:
        first.write(b"first")
        first.flush()
        with pytest.raises(HaloqError, match="another haloq is writing"), whole_file(str(output)):
            pass
    assert output.read_bytes() == b"first"


def test_an_output_whose_partial_file_was_replaced_is_not_passed_off_as_whole(tmp_path):
    (output := tmp_path / "out.jsonl").write_bytes(b"earlier")
    with pytest.raises(HaloqError, match="was removed"), whole_file(str(output)):
        (partial := tmp_path / "out.jsonl.partial").unlink()
        partial.write_bytes(b"another's")
    assert output.read_bytes() == b"earlier"
