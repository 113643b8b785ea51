"""`haloq serve` with the stock OpenAI client. The tests play the workers."""

import http.client
import io
import json
import os
import random
from functools import partial
from urllib.parse import quote, urlsplit

import openai
import pytest

from haloq.api import Client
from haloq.api.store.files import Files
from haloq.api.store.leases import Leases
from support.flaky_link import FlakyLink
from support.service import Haloq, RedisServer, chat_line, chat_lines, made_up_answer, store_of, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    with RedisServer(folder / "redis") as redis_server, Haloq(folder) as haloq:
        yield redis_server, *haloq.server(redis_server.url, "--max-upload", "2MiB")


@pytest.fixture
def redis_server(shared):
    shared[0].admin.flushall()
    shared[0].admin.config_set("maxmemory", 0)
    return shared[0]


@pytest.fixture
def api(shared, redis_server):
    return openai.OpenAI(base_url=shared[2], api_key="unused", _strict_response_validation=True)


def content_of(lines):
    return "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()


def upload(api, lines, **options):
    return api.files.create(file=("in.jsonl", content_of(lines)), purpose="batch", **options)


def create(api, lines, window="24h", **options):
    batch = api.batches.create(
        input_file_id=upload(api, lines).id, endpoint=CHAT, completion_window=window, **options
    )
    return past(api, batch, "validating")


def past(api, batch, status):
    wait_until(lambda: api.batches.retrieve(batch.id).status != status)
    return api.batches.retrieve(batch.id)


def answer(client, count):
    leases = Leases(store_of(client).connection, "w", ["gpt-4o"], 60)
    leases.finish([made_up_answer(request) for request in leases.claim(1000, count, 10**6)])


def lines_of(api, file_id):
    content = api.files.content(file_id).content
    assert api.files.retrieve(file_id).bytes == len(content)
    return [json.loads(line) for line in content.splitlines()]


def send(base_url, method, path, body=None, headers=()):
    link = http.client.HTTPConnection(urlsplit(base_url).netloc, timeout=60)
    try:
        link.request(method, path, body, dict(headers))
        response = link.getresponse()
        return response.status, response.read()
    finally:
        link.close()


def test_a_batch_goes_from_upload_to_download(api, client):
    other_endpoint = chat_line("wrong") | {"url": "/v1/completions"}
    lines = [*chat_lines(2, model="gpt-4o"), "{", other_endpoint, chat_line("many", n=10**6)]
    batch = create(api, lines, metadata={"job": "ü"})
    assert (batch.status, batch.output_file_id, batch.expires_at) == ("in_progress", None, None)
    assert api.files.content(batch.input_file_id).content == content_of(lines)
    answer(client, 2)

    batch = api.batches.retrieve(batch.id)
    assert (batch.status, batch.metadata, batch.completion_window) == ("completed", {"job": "ü"}, "24h")
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 2, "failed": 3}
    assert (batch.usage.input_tokens, batch.usage.total_tokens) == (10, 14)
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at
    output = lines_of(api, batch.output_file_id)
    assert [(line["custom_id"], line["response"]["status_code"]) for line in output] == [
        ("r0", 200),
        ("r1", 200),
    ]
    not_json, wrong, many = lines_of(api, batch.error_file_id)
    assert not_json["error"]["message"].startswith("line 3: ") and wrong["error"]["code"] == "invalid_url"
    assert (many["response"]["status_code"], many["response"]["body"]["error"]["param"]) == (400, "n")
    with pytest.raises(openai.BadRequestError, match="completed"):
        api.batches.cancel(batch.id)


def test_cancel_keeps_results_and_each_file_can_be_deleted(api, client, redis_server):
    batch = create(api, chat_lines(3))
    answer(client, 1)
    batch = api.batches.cancel(batch.id)
    assert batch.status == "cancelled" and batch.cancelled_at
    assert [line["error"]["code"] for line in lines_of(api, batch.error_file_id)] == ["batch_cancelled"] * 2
    assert [file.purpose for file in api.files.list(order="asc")] == ["batch", "batch_output", "batch_output"]
    for file_id in (batch.error_file_id, batch.input_file_id, batch.output_file_id):
        assert len(lines_of(api, batch.output_file_id)) == 1
        assert api.files.delete(file_id).deleted
        with pytest.raises(openai.NotFoundError):
            api.files.content(file_id)
    assert list(api.files.list()) == [] and redis_server.admin.keys(f"haloq:batch:{batch.id}:re*") == []


def test_lists_page_to_their_end(api):
    batches = [create(api, chat_lines(1)) for _ in range(5)]
    assert [batch.id for batch in api.batches.list(limit=2)] == [batch.id for batch in batches[::-1]]
    files = api.files.list(limit=2, order="asc", purpose="batch")
    assert len(files.data) == 2 and [file.id for file in files] == [batch.input_file_id for batch in batches]
    for batch in batches:
        api.batches.cancel(batch.id)
    assert sum(api.files.delete(file.id).deleted for file in api.files.list(limit=2)) == 10


@pytest.mark.parametrize(
    ("lines", "code", "line"), [([""], "empty_batch", None), (["", "a,b"], "invalid_json_line", 2)]
)
def test_a_file_with_no_request_fails_its_batch(api, lines, code, line):
    batch = create(api, lines * 600)
    assert (batch.status, batch.error_file_id, batch.request_counts.total) == ("failed", None, 0)
    assert (batch.errors.data[0].code, batch.errors.data[0].line) == (code, line)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"endpoint": "/v1/embeddings"}, 400, "/v1/embeddings"),
        ({"completion_window": "soon"}, 400, "completion_window"),
        ({"metadata": {str(number): "" for number in range(17)}}, 400, "metadata"),
        ({"metadata": {"a": "x" * 200_000}}, 413, "at most"),
        ({"input_file_id": "file-" + "0" * 24}, 404, "no file"),
    ],
)
def test_a_batch_that_cannot_run_is_refused_at_creation(api, change, status, words):
    fields = {"input_file_id": upload(api, chat_lines(1)).id, "endpoint": CHAT, "completion_window": "7d"}
    with pytest.raises(openai.APIStatusError) as caught:
        api.batches.create(**fields | change)
    assert caught.value.status_code == status and words in caught.value.body["message"]
    assert list(api.batches.list()) == []


def test_a_creation_whose_answer_was_lost_is_retried_without_making_a_twin(api, shared):
    fields = {"input_file_id": upload(api, chat_lines(2)).id, "endpoint": CHAT, "completion_window": "24h"}
    earlier = api.batches.create(**fields)
    with FlakyLink(urlsplit(shared[2]).port) as link:
        link.replies_to_lose = 1
        retried = api.with_options(base_url=f"http://127.0.0.1:{link.port}/v1").batches.create(**fields)
    assert not link.replies_to_lose and [batch.id for batch in api.batches.list()] == [retried.id, earlier.id]
    assert past(api, retried, "validating").request_counts.total == 2

    api.batches.cancel(retried.id)
    never_arrived = api.batches.create(**fields, extra_headers={"x-stainless-retry-count": "1"})
    assert never_arrived.id not in (earlier.id, retried.id)


def test_an_idempotency_key_makes_one_batch(api):
    fields = {"input_file_id": upload(api, chat_lines(1)).id, "endpoint": CHAT, "completion_window": "24h"}
    keyed = partial(api.batches.create, **fields, extra_headers={"Idempotency-Key": "monday"})
    assert keyed().id == keyed().id
    with pytest.raises(openai.BadRequestError, match="other fields"):
        keyed(completion_window="7d")
    api.files.delete(fields["input_file_id"])
    assert past(api, keyed(), "validating").request_counts.total == 1
    assert len(list(api.batches.list())) == 1


def test_uploads_are_limited_and_expire(api, shared, redis_server):
    for size_bytes in (2 * 2**20 + 1, 20 * 2**20):
        with pytest.raises(openai.APIStatusError, match="2,097,152 bytes"):
            api.files.create(file=("big", bytes(size_bytes)), purpose="batch")
    endless = [
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n',
        *[bytes(2**20)] * 3,
    ]
    form = {"content-type": "multipart/form-data; boundary=b"}
    assert send(shared[2], "POST", "/v1/files", iter(endless), form)[0] == 413
    with pytest.raises(openai.BadRequestError, match="purpose"):
        api.files.create(file=("a", b"x"), purpose="fine-tune")

    file = upload(api, [], expires_after={"anchor": "created_at", "seconds": 7200})
    assert file.expires_at == file.created_at + 7200
    assert 7000 < redis_server.admin.ttl(f"haloq:file:{file.id}") <= 7200

    redis_server.admin.config_set("maxmemory", 2 * redis_server.admin.info()["used_memory"])
    with pytest.raises(openai.APIStatusError, match="no room"):
        api.files.create(file=("noise", os.urandom(2**21)), purpose="batch")
    assert redis_server.admin.keys("haloq:file:*") == [f"haloq:file:{file.id}".encode()]


def test_a_batch_that_a_dead_server_left_half_read_is_completed(api, client):
    file = Files(store_of(client).connection).add(io.BytesIO(content_of(chat_lines(3))), "in", 3600)
    batch_id = store_of(client).create(origin={"input_file_id": file.id, "endpoint": CHAT})
    assert past(api, client.status(batch_id), "validating").request_counts.total == 3


def test_without_a_key_only_this_machine_s_programs_are_served(shared, haloq, redis_server):
    assert send(shared[2], "GET", "/v1/batches")[0] == 200
    assert send(shared[2], "GET", "/v1/batches", headers={"origin": "http://page.invalid"})[0] == 403
    assert send(shared[2], "GET", "/v1/batches", headers={"host": "page.invalid"})[0] == 403
    refused = haloq("serve", "--redis", redis_server.url, "--host", "0.0.0.0", "--port", 0, status=2)
    assert "needs an API key" in refused.stderr


def test_a_key_and_windows_are_enforced_when_asked_for(haloq, tmp_path):
    with RedisServer(tmp_path / "own") as server, Client(server.url) as client:
        command, base_url = haloq.server(server.url, "--enforce-windows", env={"HALOQ_API_KEY": "s3cret"})
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=base_url, api_key="s3cre").batches.list()
        api = openai.OpenAI(base_url=base_url, api_key="s3cret", max_retries=0)
        batch = past(api, create(api, chat_lines(1), window="2s"), "in_progress")
        assert batch.status == client.status(batch.id).status == "expired"
        assert lines_of(api, batch.error_file_id)[0]["error"]["code"] == "batch_expired"
        server.kill()
        with pytest.raises(openai.InternalServerError, match="cannot use Redis"):
            api.batches.list()
        assert "s3cre" not in command.stderr


@pytest.mark.parametrize("rounds", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_requests_get_an_error_body_and_never_a_crash(api, shared, rounds):
    _, command, base_url = shared
    batch = create(api, chat_lines(1))
    creation = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    form = (
        b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b\r\n'
        b'Content-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}\r\n--b--\r\n'
    )
    examples = [
        ("POST", b"/v1/files", form, b"multipart/form-data; boundary=b; charset=utf-8"),
        (
            "POST",
            b"/v1/batches",
            json.dumps(creation | {"metadata": {"a": "b"}}).encode(),
            b"application/json",
        ),
        ("POST", f"/v1/batches/{batch.id}/cancel".encode(), b"", b""),
        ("GET", f"/v1/batches?limit=2&after={batch.id}".encode(), b"", b""),
        ("GET", f"/v1/files?limit=2&order=asc&after={batch.input_file_id}".encode(), b"", b""),
        ("GET", f"/v1/files/{batch.input_file_id}/content".encode(), b"", b""),
        ("DELETE", f"/v1/files/file-{batch.id[6:]}-errors".encode(), b"", b""),
    ]
    splinters = [
        b"",
        b"\0",
        b"\xff",
        b'"',
        b"\\ud800",
        b"[" * 3000,
        b"9" * 5000,
        b"-",
        b"\r\n",
        b"=",
        b";",
        b"*",
    ]
    generator = random.Random(2)

    def damaged(original):
        if generator.random() < 0.5:
            return original
        at = generator.randrange(len(original) + 1)
        return original[:at] + generator.choice(splinters) + original[at + generator.choice([0, 1, 20]) :]

    statuses = set()
    for _ in range(rounds):
        method, path, body, kind = generator.choice(examples)
        target = "/" + quote(damaged(path[1:]), safe="/?=&")
        headers = {"content-type": damaged(kind).translate(None, b"\r\n\0").strip()}
        status, reply = send(base_url, method, target, damaged(damaged(body)), headers)
        statuses.add(status)
        assert status == 200 or (status < 500 and json.loads(reply)["error"]["message"]), command.stderr
    assert {200, 400, 404} <= statuses and "Traceback" not in command.stderr
