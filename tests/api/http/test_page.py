"""What the web page asks of `haloq serve`. The tests play the workers."""

import os
import time

import pytest

from haloq.api import Client, HaloqError
from haloq.api.documents.stamps import FileStamp
from haloq.api.http.page import feed
from haloq.api.http.page.feeder import Order
from haloq.api.http.page.job import Job
from haloq.api.http.page.jobs import Jobs
from haloq.api.http.page.result_table import PAGE_ROWS, layout_of
from haloq.api.http.uploads import UNUSED_SECONDS, Uploads
from haloq.api.sources.sheet import rows_of
from haloq.api.store.leases import Leases
from support.page import MARKUP, PageRoutes, answered_table
from support.service import Haloq, RedisServer, chat_lines, has_ended, made_up_answer, store_of, wait_until

QUESTIONS = [{"name": "answer", "prompt": "What is it about?"}]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with RedisServer(folder / "redis") as redis_server, Haloq(folder) as haloq:
        _, base_url = haloq.server(redis_server.url, "--max-upload", "8MiB")
        yield redis_server, PageRoutes(base_url), haloq.home / "uploads"


@pytest.fixture
def redis_server(shared):
    shared[0].admin.flushall()
    shared[0].admin.config_set("maxmemory", 0)
    return shared[0]


@pytest.fixture
def page(shared, redis_server):
    return shared[1]


@pytest.fixture
def folder(shared):
    return shared[2]


def claim(client, count):
    leases = Leases(store_of(client).connection, "w", [], 60)
    return leases, wait_until(lambda: leases.claim(10**7, count, 10**9))


def answer(client, count, **how):
    leases, requests = claim(client, count)
    leases.finish([made_up_answer(request, **how) for request in requests])
    return len(requests)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"x-haloq-page": "1", "origin": "http://page.invalid"},
        {"x-haloq-page": "1", "origin": "http://127.0.0.1:1"},
        {"x-haloq-page": "1", "origin": "null"},
        {"x-haloq-page": "1", "sec-fetch-site": "same-site"},
        {"x-haloq-page": "1", "host": "rebound.invalid", "origin": "http://rebound.invalid"},
    ],
)
def test_without_a_key_only_our_own_page_is_served(page, client, headers):
    batch = client.submit(chat_lines(1))
    for method, path in [("GET", "overview"), ("OPTIONS", "overview"), ("DELETE", f"batches/{batch.id}")]:
        response = page.send(method, f"/page/{path}", headers=headers)
        assert response.status == 403 and not response.getheader("access-control-allow-origin")
    own = {"x-haloq-page": "1", "origin": f"http://{page.host}", "sec-fetch-site": "same-origin"}
    assert page.send("DELETE", f"/page/batches/{batch.id}", headers=own).status == 200


def test_the_page_allows_only_its_own_code_and_no_frame(page):
    policy = page.send("GET", "/", headers={}).getheader("content-security-policy")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} < set(policy.split("; "))
    assert page.send("GET", "/", headers={"host": "rebound.invalid"}).status == 403
    assert page.send("GET", "/v1/batches", headers={"sec-fetch-site": "cross-site"}).status == 403
    assert page.send("GET", "/static/..%2Froutes.py", headers={}).status == 404


def test_no_name_in_a_request_is_a_path(page, client, folder, tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("not for the model")
    for path in (str(secret), os.path.relpath(secret, folder)):
        job = {"files": [{"id": path, "name": "a.txt"}], "questions": QUESTIONS}
        assert "files.0.id" in page("POST", "batches", job, status=400)
    files = [page.upload(str(secret), text) for text in (b"one", b"two")]
    page("POST", "batches", {"files": files, "questions": QUESTIONS})
    requests = [leased.packed.unpack()[0] for leased in claim(client, 2)[1]]
    asked = {each.custom_id: each.body["messages"][0]["content"][0]["text"].strip() for each in requests}
    assert asked == {str(secret): "one", f"{secret} (2)": "two"}
    assert secret.read_text() == "not for the model"


def test_a_file_past_the_limit_is_refused_and_leaves_nothing(page, folder):
    before = set(folder.glob("*"))
    in_pieces = iter([bytes(2**23), b"1"])
    assert "--max-upload" in page("POST", "uploads?name=big.txt", in_pieces, status=413)
    assert set(folder.glob("*")) == before


def test_a_table_s_faults_and_doubts_are_told_by_its_own_name(page):
    files = [page.upload("orders.csv", b"Orders of May\n\nitem,price\nrope,3\nnail,1\n")]
    questions = [{"name": "answer", "prompt": "Is {cost} fair?"}]
    refusal = page("POST", "batches", {"files": files, "questions": questions}, status=400)
    assert "but orders.csv has no such column" in refusal
    batch_id = page("POST", "batches", {"files": files, "questions": QUESTIONS})["id"]
    batch = page("GET", f"batches/{batch_id}")["batch"]
    assert batch["warnings"] == ["orders.csv: the header is on line 3, and what is above is left out"]
    assert batch["total"] == 2


def test_a_table_that_takes_too_much_memory_ends_only_its_feeder(page, redis_server, folder, monkeypatch):
    monkeypatch.setattr(feed, "MAX_MEMORY_BYTES", 2**20)
    job = Job(files=[page.upload("orders.csv", b"item\nrope\n")], questions=QUESTIONS)
    order = Order(redis_url=redis_server.url, folder=folder, keep_seconds=60, job=job)
    with pytest.raises(HaloqError, match=r"reading orders\.csv takes more than 1 MiB"):
        feed.Feed(order).wait_for_batch()


def start_more_than_fits(page, redis_server, count):
    """Its files pass through Redis one or two at a time."""
    used_bytes = redis_server.admin.info("memory")["used_memory"]
    redis_server.admin.config_set("maxmemory", int((used_bytes + 3 * 2**20) / 0.6))
    files = [page.upload(f"{number}.txt", os.urandom(500_000).hex().encode()) for number in range(count)]
    return page("POST", "batches", {"files": files, "questions": QUESTIONS, "evidence": False})["id"]


def test_a_job_larger_than_redis_flows_through_it_and_a_retry_keeps_its_answers(page, client, redis_server):
    first = start_more_than_fits(page, redis_server, 10)
    answered = answer(client, 1, text="early")
    assert not client.status(first).sealed
    page("POST", f"batches/{first}/cancel")
    assert "ended before all was read" in page("GET", f"batches/{first}")["batch"]["notes"][0]
    redis_server.admin.config_set("maxmemory", 2 * int(redis_server.admin.info("memory")["maxmemory"]))
    second = page("POST", f"batches/{first}/retry")["id"]
    while answered < 10:
        answered += answer(client, 10, text="late")
    assert client.wait(second).status == "completed"
    assert sorted(result.text for result in client.results(second)) == ["early"] + ["late"] * 9


def test_a_job_that_was_left_half_read_goes_on(page, client, folder):
    job = Job(files=[page.upload("orders.csv", b"item,price\nrope,3\nnail,1\n")], questions=QUESTIONS)
    batch_id = store_of(client).create(origin={"page": {"requests": 2}})
    (folder / f"{batch_id}.job").write_text(job.model_dump_json())
    wait_until(lambda: client.status(batch_id).sealed)
    assert client.status(batch_id).total == 2


@pytest.mark.slow
def test_a_killed_server_s_feeder_ends_and_the_next_server_goes_on(haloq, tmp_path):
    with RedisServer(tmp_path / "own") as redis_server, Client(redis_server.url) as client:
        server, base_url = haloq.server(redis_server.url)
        batch_id = start_more_than_fits(PageRoutes(base_url), redis_server, 8)
        wait_until(lambda: client.status(batch_id).status == "in_progress")
        feeders = server.descendants()
        server.kill()
        wait_until(lambda: all(map(has_ended, feeders)))
        assert feeders and not client.status(batch_id).sealed
        redis_server.admin.config_set("maxmemory", 0)
        haloq.server(redis_server.url)
        wait_until(lambda: client.status(batch_id).sealed)
        assert client.status(batch_id).total == 8


def test_files_stay_as_long_as_a_batch_has_them(client, tmp_path):
    uploads, batches = Uploads(tmp_path / "uploads"), store_of(client)
    files = {}
    for name in ("own", "shared", "unused", "new"):
        with uploads.adding(name) as (upload_id, _):
            files[name] = {"id": upload_id, "name": name}
    kept = [client.submit(chat_lines(1)) for _ in range(2)]
    for batch, names in zip(kept, (["own", "shared"], ["shared"]), strict=True):
        job = Job(files=[files[name] for name in names], questions=QUESTIONS)
        uploads.path(f"{batch.id}.job").write_text(job.model_dump_json())
    for path in set(uploads.folder.iterdir()) - {uploads.path(files["new"]["id"])}:
        os.utime(path, (0, time.time() - UNUSED_SECONDS - 60))

    def left():
        return {name for name, file in files.items() if uploads.path(file["id"]).exists()}

    jobs, being_read = Jobs(batches, uploads, 60), FileStamp(uploads.path(files["own"]["id"]))
    jobs.sweep()
    assert left() == {"own", "shared", "new"} and not being_read.has_changed()
    jobs.forget(kept[0])
    assert left() == {"shared", "new"}


@pytest.mark.parametrize("questions", [["total"], ["total", "tax", "date"]])
def test_each_filter_pages_through_the_rows_of_the_sheet(page, client, questions):
    batch = client.status(answered_table(store_of(client), 330, questions))
    rows = list(rows_of(layout_of(batch), client.results(batch.id)))

    def confidences(row):
        return [field.evidence["confidence"] for field in row.fields if field.evidence]

    expected = {
        "all": rows,
        "failed": [row for row in rows if row.status == "error"],
        "flagged": [row for row in rows if row.status in ("flagged", "cut off")],
        "least_confident": sorted(filter(confidences, rows), key=lambda row: min(confidences(row))),
    }
    for only, wanted in expected.items():
        tables = [page.table(batch.id, only, number) for number in range(-(-len(wanted) // PAGE_ROWS))]
        shown = [(row["key"], row["status"]) for table in tables for row in table["rows"]]
        assert shown == [(row.key, row.status) for row in wanted] and tables[0]["counts"][only] == len(wanted)
    assert page.table(batch.id, page=10**9)["rows"][-1]["key"] == "330"


def test_a_row_s_quote_stands_in_its_cell(page, client):
    field = page("GET", f"batches/{answered_table(store_of(client), 1)}/rows/0")["fields"][0]
    around = [field[name] for name in ("before", "quote", "after")]
    assert around == [f"Order 🚢 {MARKUP}. ", "The total is 1.", " Thank you."]


def test_the_table_follows_results_as_they_come_and_as_a_retry_changes_them(page, client):
    batch_id = client.submit(chat_lines(3)).id

    def statuses():
        table = page.table(batch_id)
        return [row["status"] for row in table["rows"]], table["counts"]["failed"], table["counts"]["flagged"]

    assert statuses() == ([], 0, 0)
    answer(client, 1)
    answer(client, 1, finish_reason="length")
    assert statuses() == (["ok", "cut off"], 0, 1)
    page("POST", f"batches/{batch_id}/cancel")
    assert statuses() == (["ok", "cut off", "error"], 1, 1)
    page("POST", f"batches/{batch_id}/retry?max_tokens=99")
    answer(client, 2)
    assert statuses() == (["ok"] * 3, 0, 0)
    assert "nothing here can run again" in page("POST", f"batches/{batch_id}/retry", status=400)


def test_text_that_is_not_whole_unicode_is_shown_too(page, client):
    batch_id = client.submit(chat_lines(1), label="half \ud83d").id
    answer(client, 1, text="half \ud83d")
    assert page.table(batch_id)["rows"][0]["fields"][0]["text"] == "half \ud83d"
    assert page("GET", "overview")["batches"][0]["title"] == "half \ud83d"


def test_a_page_of_a_large_batch_reads_only_its_own_rows(page, client, redis_server):
    batch_id = answered_table(store_of(client), 3000)
    page.table(batch_id)
    redis_server.admin.config_resetstat()
    assert len(page.table(batch_id, "least_confident", 40)["rows"]) == PAGE_ROWS
    assert redis_server.admin.info("commandstats")["cmdstat_hget"]["calls"] < 5 * PAGE_ROWS
