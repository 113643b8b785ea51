"""What each release stored must stay readable. make_samples.py wrote the samples, which never change."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from haloq.api import HaloqError
from haloq.api.schedules.store import Schedules
from haloq.api.store.files import Files
from haloq.worker.service.local.folder import folder_of
from haloq.worker.service.local.journal import Journal
from support.service import chat_lines, read_jsonl, store_of, write_jsonl


@pytest.fixture(params=sorted(Path(__file__).with_name("samples").iterdir()), ids=lambda path: path.name)
def samples(request):
    return request.param


@pytest.fixture
def old_redis(samples, redis_server):
    for key, dump in json.loads((samples / "redis.json").read_text()).items():
        redis_server.admin.restore(key, 0, base64.b64decode(dump))
    return redis_server


@pytest.fixture
def old_run(samples, haloq, tmp_path, model, monkeypatch):
    """Its folder, and the arguments that resume it."""
    monkeypatch.setenv("HALOQ_HOME", str(haloq.home))
    output = tmp_path.resolve() / "out.jsonl"
    folder = shutil.copytree(samples / "run", folder_of(str(output)))
    return folder, ["run", write_jsonl(tmp_path / "in.jsonl", chat_lines(6)), "--model", model, "-o", output]


def test_a_finished_batch_and_an_upload_are_read(old_redis, client):
    batch = client.find("finished")
    assert (batch.status, batch.total, batch.metadata) == ("completed", 3, {"job": "sample"})
    assert (batch.counts.succeeded, batch.counts.cut_off, batch.counts.errors) == (2, 1, {"invalid_url": 1})
    results = [(result.custom_id, result.text, result.cut_off) for result in client.results(batch.id)]
    assert results == [("r0", "whole", False), ("r1", "cut", True), ("odd", None, False)]
    assert client.retry(batch.id, max_tokens=9) == 1

    files = Files(store_of(client).connection)
    (file,) = files.all()
    assert (file.filename, b"".join(files.content(file))) == ("in.jsonl", b"an upload\n")


def test_an_unfinished_batch_is_finished(old_redis, client, haloq, model):
    batch = client.find("unfinished")
    assert (batch.priority, batch.total, batch.counts.done, batch.running) == (5, 4, 1, 1)
    haloq.worker(old_redis.url, model, "--name", "gpt-4o")
    assert client.wait(batch.id, timeout_seconds=120).counts.succeeded == 4
    first, *_, document = client.results(batch.id)
    assert first.text == "from before" and document.body["usage"]["prompt_tokens"] > 500


def test_a_schedule_keeps_its_firings_and_knows_its_files(old_redis, haloq, tmp_path):
    redis = {"HALOQ_REDIS": old_redis.url}
    (listed,) = json.loads(haloq("schedule", "list", "--json", env=redis).stdout)
    assert (listed["name"], listed["source"], listed["cron"]) == ("nightly", ["/srv/inbox"], "0 2 1 1 *")
    assert [firing["outcome"]["succeeded"] for firing in listed["finished"]] == [1]

    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/note.txt").write_text("Hello")
    options = ["--prompt", "What?", "--cron", "@daily", "--settle", 0, "--output", tmp_path / "out"]
    haloq("schedule", "add", "nightly", tmp_path / "inbox", *options, env=redis)
    assert "completed: 1 unchanged" in haloq("schedule", "run-now", "nightly", env=redis).stderr


def test_a_half_finished_run_is_resumed_with_its_date(old_run, haloq, tmp_path):
    """Its answers are those of another build, so they are read but not reused."""
    folder, arguments = old_run
    with closing(Journal(folder)) as journal:
        submitted_at = journal.unfinished_attempt().submitted_at
        first = next(journal.next_in_order())
    assert (first.custom_id, first.body["usage"]["completion_tokens"]) == ("r0", 400)
    assert "another model, back end or build" in haloq(*arguments).stderr
    dates = [line["response"]["body"]["created"] for line in read_jsonl(tmp_path / "out.jsonl")]
    assert dates == [int(submitted_at)] * 6


def test_a_settings_file_is_read(samples, haloq):
    message = haloq("status", status=2, env={"HALOQ_CONFIG": str(samples / "config.toml")}).stderr
    assert "cannot use Redis at /nonexistent/redis" in message


def test_a_newer_run_is_refused_and_left_alone(old_run, haloq):
    folder, arguments = old_run
    with closing(sqlite3.connect(folder / "journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 99")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert "is in format 99" in haloq(*arguments, status=2).stderr
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_a_newer_schedule_is_refused(old_redis, client):
    old_redis.admin.hset("haloq:schedule:nightly", "schedule", json.dumps({"version": 99, "name": "nightly"}))
    with pytest.raises(HaloqError, match="the schedule nightly is in format 99"):
        Schedules(store_of(client).connection).state("nightly")
