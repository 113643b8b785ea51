"""Folders and tables through the commands, with real workers and tiny models."""

import json
import re
import time
from contextlib import suppress

import openpyxl
import pytest

from support.documents import long_text, picture, read_sheet, write_pdf
from support.models import tiny_model
from support.service import chat_line, read_jsonl, wait_until, write_jsonl


def ten_questions():
    openings = ["What", "What", "What is", "Who", "Name", "1.", "Why", "How", "Is", "List"]
    return [
        {"name": f"q{at}", "prompt": f"{word} {at}?", "schema": {"enum": [f"yes{at}", f"no{at}"]}}
        for at, word in enumerate(openings)
    ]


def usage(lines):
    usages = [line["response"]["body"]["usage"] for line in lines]
    return [(each["prompt_tokens"], each["prompt_tokens_details"]["cached_tokens"]) for each in usages]


def test_ten_questions_with_ten_schemas_prefill_their_document_once(haloq, tmp_path):
    """On DeepSeek, which can resume only where a prefill ended, and with fewer sequences than questions."""
    (tmp_path / "log.txt").write_text(long_text(20))
    (tmp_path / "questions.json").write_text(json.dumps(ten_questions()))
    source = [tmp_path / "log.txt", "--questions", tmp_path / "questions.json", "--max-tokens", 8]
    model = ["--model", tiny_model("deepseek41")]
    haloq("run", *source, *model, "--max-sequences", 3, "--threads", 1, "-o", tmp_path / "out.jsonl")
    lines = read_jsonl(tmp_path / "out.jsonl")
    (first, none), *others = sorted(usage(lines), key=lambda pair: pair[1])
    assert none == 0 and first > 600
    assert all(prompt - cached < 150 for prompt, cached in others)
    for line, question in zip(lines, ten_questions(), strict=True):
        assert line["source"] == {"file": "log.txt", "question": question["name"]}
        assert (
            json.loads(line["response"]["body"]["choices"][0]["message"]["content"])
            in question["schema"]["enum"]
        )
    preview = haloq("check", *source, *model).stdout
    computed = int(re.search(r"After sharing: ([\d,]+)", preview)[1].replace(",", ""))
    assert computed == pytest.approx(sum(prompt - cached for prompt, cached in usage(lines)), rel=0.05)
    assert "for the prompts and up to" in preview and "warning" not in preview


def test_check_warns_when_schemas_stand_before_a_shared_document(haloq, tmp_path):
    formats = [{"type": "json_schema", "json_schema": {"schema": each["schema"]}} for each in ten_questions()]
    lines = [chat_line(at, long_text(20), response_format=each) for at, each in enumerate(formats)]
    preview = haloq(
        "check", write_jsonl(tmp_path / "in.jsonl", lines), "--model", tiny_model("deepseek41")
    ).stdout
    assert "sharing is lost" in preview and "Time: unknown" in preview


def test_a_sample_is_reused_by_the_full_run_and_bad_files_fail_alone(haloq, model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in "abc":
        (folder / f"{name}.md").write_text(f"About {name}")
    (folder / "empty.txt").touch()
    write_pdf(folder / "scan.pdf", "Typed", picture("SCAN"))
    picture().save(folder / "photo.jpg")
    command = ["run", folder, "--prompt", "What?", "--max-tokens", 3, "--model", model, "--threads", 1]
    haloq(*command, "--limit", 2, "-o", tmp_path / "sample.jsonl")
    (folder / "b.md").rename(folder / "b2.md")
    assert "(2 reused" in haloq(*command, "-o", folder / "all.csv", status=1).stderr
    rows = {row["file"]: row for row in read_sheet(folder / "all.csv")}
    assert list(rows) == ["a.md", "b2.md", "c.md", "empty.txt", "photo.jpg", "scan.pdf"]
    assert [row["status"] == "error" for row in rows.values()] == [False] * 3 + [True] * 2 + [False]
    assert rows["scan.pdf"]["notes"].splitlines()[0] == "page 2: a scan or a picture, without text"
    assert "no vision, so it did not see the image of page 2" in rows["scan.pdf"]["notes"]


def test_a_submitted_table_reuses_its_sample_and_comes_back_with_its_columns(
    haloq, model, redis_server, client
):
    table, redis = haloq.folder / "tickets.csv", ["--redis", redis_server.url]
    table.write_text("Tickets\n\nid;text\n7;=late\n8;fine\n9;a;b\n10;slow\n")
    schema = {
        "properties": {"urgent": {"type": "boolean"}},
        "required": ["urgent"],
        "additionalProperties": False,
    }
    submit = [
        "submit",
        table,
        "--prompt",
        "Classify: {text}",
        "--schema",
        json.dumps({"type": "object"} | schema),
    ]
    haloq.worker(redis_server.url, model)
    haloq(*submit, *redis, "--limit", 2, "--wait")
    full = haloq(*submit, *redis)
    assert "2 answers are reused" in full.stderr
    client.wait(batch_id := full.stdout.strip(), 120)
    haloq("results", batch_id, *redis, "-o", haloq.folder / "out.csv", status=1)
    rows = read_sheet(haloq.folder / "out.csv")
    assert list(rows[0]) == ["row", "id", "text", "urgent", "status", "notes"]
    assert [(row["id"], row["text"], row["status"], row["urgent"] in ("true", "false")) for row in rows] == [
        ("7", "'=late", "ok", True),
        ("8", "fine", "ok", True),
        ("9", "a", "error", False),
        ("10", "slow", "ok", True),
    ]


def test_submit_asks_only_the_question_that_changed(haloq, model, redis_server, client):
    (table := haloq.folder / "tickets.csv").write_text("id,text\n1,late\n2,a,b\n3,fine\n")
    haloq.worker(redis_server.url, model)

    def submit(second, *options):
        prompts = ["--prompt", "Why {text}?", "--prompt", second, "--max-tokens", 2]
        done = haloq("submit", table, *prompts, "--redis", redis_server.url, *options)
        client.wait(batch_id := done.stdout.strip(), 120)
        reused = re.search(r"(\d+) answers are reused", done.stderr)
        return int(reused[1]) if reused else 0, [each.body for each in client.results(batch_id)]

    _, first = submit("Who {text}?")
    table.write_text("id,text\n0,new\n1,late\n2,a,b\n3,fine\n")
    reused, second = submit("When {text}?")
    assert (reused, second[2], second[6]) == (2, first[0], first[4])
    assert second[3]["id"] != first[1]["id"] and all(second[:2])
    assert submit("When {text}?")[0] == submit("How {text}?", "--fresh")[0] == 0


def test_a_long_document_survives_a_killed_worker_and_no_finished_part_runs_again(
    haloq, model, redis_server, client
):
    (document := haloq.folder / "log.txt").write_text(long_text(900))
    submit = ["submit", document, "--prompt", "Why?", "--prompt", "How so?", "--max-tokens", 24]
    submit += ["--redis", redis_server.url]
    options = ["--context", 1024, "--max-sequences", 2, "--lease", "3s", "--checkpoint-size", 0]

    def kept_parts():
        return sum(redis_server.admin.hlen(key) for key in redis_server.admin.keys("haloq:parts:*"))

    def run_to_the_end(batch_id):
        before = sum(each.counters.get("decode_tokens", 0) for each in client.workers())
        client.wait(batch_id, 240)
        (worker,) = wait_until(lambda: [each for each in client.workers() if each.state == "idle"])
        return [result.body for result in client.results(batch_id)], worker.counters["decode_tokens"] - before

    interrupted = haloq(*submit).stdout.strip()
    worker = haloq.worker(redis_server.url, model, *options)
    wait_until(lambda: kept_parts() >= 20, every=0.01)
    worker.kill()
    kept = kept_parts()
    wait_until(lambda: not client.workers())
    haloq.worker(redis_server.url, model, *options)
    resumed, resumed_tokens = run_to_the_end(interrupted)
    assert not kept_parts()
    whole = haloq(*submit, "--wait").stdout.strip()
    undisturbed = [result.body for result in client.results(whole)]
    assert [(body["choices"], body["split"]) for body in resumed] == [
        (body["choices"], body["split"]) for body in undisturbed
    ]
    assert resumed[0]["split"]["parts"] > 40 and resumed[0]["split"]["rounds"] >= 2
    assert resumed_tokens <= sum(body["usage"]["completion_tokens"] for body in resumed) - kept
    prompt, cached = (
        sum(column) for column in zip(*usage({"response": {"body": b}} for b in undisturbed), strict=True)
    )
    assert cached > prompt / 3  # the second question shares each part


def test_an_interrupted_run_keeps_the_parts_that_it_had(haloq, model, tmp_path):
    (tmp_path / "log.txt").write_text(long_text(900))
    command = ["run", tmp_path / "log.txt", "--prompt", "Why?", "--max-tokens", 24, "--model", model]
    command += [
        "--context",
        1024,
        "--max-sequences",
        2,
        "--threads",
        1,
        "--checkpoint-size",
        0,
        "-o",
        tmp_path / "out.jsonl",
    ]

    def logged_parts():
        files = haloq.home.glob("runs/*/redis/**/*.aof")
        return sum(file.read_bytes().count(b'"finish_reason"') for file in files)

    first = haloq.start(*command)
    wait_until(lambda: logged_parts() >= 10, every=0.02)
    first.kill()
    kept, most = logged_parts(), 0
    second = haloq.start(*command)
    while second.process.poll() is None:
        with suppress(OSError):
            most = max(most, logged_parts())
        time.sleep(0.02)
    second.finish()
    (line,) = read_jsonl(tmp_path / "out.jsonl")
    assert kept < most < line["response"]["body"]["split"]["parts"] + 10


def test_a_workbook_gets_evidence_and_a_grade_and_a_new_question_runs_alone(haloq, model, tmp_path):
    book = openpyxl.Workbook()
    for row in [["id", "text"], [1, "Late. We paid 1,250.00 for it."], [2, "We paid 70."]]:
        book.active.append(row)
    source, output = tmp_path / "in.xlsx", tmp_path / "out.xlsx"
    book.save(source)
    questions = {"paid": {"prompt": "What was paid? {text}", "schema": {"const": 1250}}}
    options = ["--questions", asked := tmp_path / "q.json", "--evidence", "--model", model, "--threads", 1]
    asked.write_text(json.dumps(questions))
    assert "flagged: 1." in haloq("run", source, *options, "-o", output).stderr
    header, first, second = openpyxl.load_workbook(output).active.values
    assert header[3:7] == ("paid", "paid.quote", "paid.page", "paid.confidence")
    assert (first[1], *first[3:5]) == (1, 1250, "We paid 1,250.00 for it.") and second[-2] == "flagged"
    asked.write_text(json.dumps(questions | {"late": {"prompt": "Late?", "schema": {"type": "boolean"}}}))
    assert "4 requests succeeded, 0 failed (2 reused" in haloq("run", source, *options, "-o", output).stderr
    (expected := tmp_path / "expected.csv").write_text("id,paid\n1,1250\n2,70\n")
    report = haloq("grade", output, "--expected", expected, status=1).stdout
    assert '2, paid: expected "70", got "1250" (flagged)' in report and "50.0%  1 of 2" in report
