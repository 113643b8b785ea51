"""Live calls and webhooks when things go wrong. The tests play the workers and the receiver."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from haloq.api import Client
from haloq.api.schedules.schedule import Outcome, Schedule
from haloq.api.schedules.store import Charge, Schedules
from haloq.api.schedules.timetable import Timetable
from haloq.api.sources.questions import Question
from haloq.api.sources.recipe import Recipe
from haloq.api.store.connection import Connection
from haloq.api.store.leases import Leases
from haloq.api.store.live import publish_deltas
from haloq.api.wire.deltas import Delta
from haloq.api.wire.status import Worker
from support.service import Haloq, RedisServer, chat_line, made_up_answer, wait_until

SECRET = "whsec_c2VjcmV0IG9mIHRoZSB0ZXN0cw=="
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
HEAD = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "system_fingerprint": "f"}
RECORD = Worker("w", ["m"], "idle", 0)


class Receiver(BaseHTTPRequestHandler):
    """Answers each event's first delivery with a redirect, which is no success."""

    posts, seen = queue.SimpleQueue(), set()

    def do_POST(self):
        name, body = self.headers["webhook-id"], self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200 if name in self.seen else 307)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        if name in self.seen:
            self.posts.put((self.path, body, dict(self.headers)))
        self.seen.add(name)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    with (
        RedisServer(folder / "redis") as redis,
        Haloq(folder) as haloq,
        HTTPServer(("127.0.0.1", 0), Receiver) as hook,
    ):
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        options = [
            "--webhook-url",
            f"http://127.0.0.1:{hook.server_port}/hook?a=1",
            "--webhook-secret",
            SECRET,
        ]
        yield redis, haloq.server(redis.url, "--max-live-calls", 1, *options)[1]
        hook.shutdown()


@pytest.fixture
def redis(shared):
    return shared[0]


@pytest.fixture
def api(shared):
    return openai.OpenAI(base_url=shared[1], api_key="unused", max_retries=0, webhook_secret=SECRET)


@pytest.fixture
def worker(redis):
    leases = Leases(Connection(redis.url), "w", ["m"], 600)
    leases.renew([], RECORD)
    yield leases
    leases.sign_off()
    wait_until(lambda: not redis.admin.keys("haloq:batch:live*"))


def taken(worker):
    return wait_until(lambda: worker.claim(1000, 1, 1000))[0]


def answer(worker, request, text):
    _, result = made_up_answer(request, text)
    worker.finish([(request, replace(result, body=result.body | HEAD))])


def test_a_call_that_no_worker_can_take_gets_503(api, worker):
    for changes in ({"state": "paused"}, {"state": "loading", "problem": "no GPU"}, {"note": "no memory"}):
        worker.renew([], replace(RECORD, **changes))
        with pytest.raises(openai.InternalServerError, match=[*changes.values()][-1]) as raised:
            api.chat.completions.create(**ASKED)
        assert raised.value.status_code == 503
    worker.sign_off()
    with pytest.raises(openai.InternalServerError, match="no worker is running"):
        api.chat.completions.create(**ASKED)
    assert not api.models.list().data


def test_the_prompts_of_one_call_share_the_limit_on_log_probabilities(api):
    body = {"model": "m", "prompt": ["Hi"] * 128, "max_tokens": 2048, "logprobs": 20}
    with pytest.raises(openai.BadRequestError, match="send fewer prompts"):
        api.post("/completions", body=body, cast_to=object)


def test_each_model_of_a_worker_has_its_own_context(api, worker):
    models = {"m": ["m"], "n": ["n", "other"], "unloaded": ["unloaded"]}
    names, contexts = ["m", "n", "other", "unloaded"], {"m": 100, "n": 200}
    worker.renew([], replace(RECORD, names=names, models=models, contexts=contexts, model="m", context=100))
    assert [model.max_model_len for model in api.models.list()] == [100, 200, 200, None]


def test_a_route_that_is_not_served_is_refused_by_name(api):
    with pytest.raises(openai.NotFoundError, match=r"GET /v1/responses/r is not served: .* stores no"):
        api.responses.retrieve("r")
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings is not served"):
        api.embeddings.create(model="m", input="x")
    with pytest.raises(openai.NotFoundError, match="under /v1"):
        api.with_options(base_url=str(api.base_url).removesuffix("/v1/")).models.list()


def test_too_many_calls_get_429_and_a_client_that_leaves_makes_room(api, worker, redis):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(api.chat.completions.create, **ASKED, stream=True)
        request = taken(worker)
        with pytest.raises(openai.RateLimitError):
            api.chat.completions.create(**ASKED)
        publish_deltas(Connection(redis.url), [(request.ticket, [Delta(0, "head", 0, json.dumps(HEAD))])])
        first.result().close()
        wait_until(lambda: worker.renew([request.lease], RECORD))
        azure = openai.AzureOpenAI(azure_endpoint=str(api.base_url)[:-4], api_key="k", api_version="1")
        second = pool.submit(azure.chat.completions.create, **ASKED)
        answer(worker, taken(worker), "Yes")
        assert second.result().choices[0].message.content == "Yes"
    assert not api.batches.list().data


@pytest.mark.parametrize("again", ["abcd", "aXcd"])
def test_a_stream_that_moves_to_another_worker_goes_on_or_fails_but_never_mixes(api, worker, redis, again):
    def stream(request, *texts):
        deltas = [Delta(0, "head", 0, json.dumps(HEAD)), *(Delta(0, "content", *each) for each in texts)]
        publish_deltas(Connection(redis.url), [(request.ticket, deltas)])

    def read():
        return "".join(
            each.choices[0].delta.content or "" for each in api.chat.completions.create(**ASKED, stream=True)
        )

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        stream(first := taken(worker), (0, "ab"))
        worker.release([(first, None)])
        stream(first, (2, "late"))
        stream(second := taken(worker), (0, again[:3]), (9, "after a gap"))
        answer(worker, second, again)
        if again == "abcd":
            assert reading.result() == "abcd"
        else:
            with pytest.raises(openai.APIError, match="answers differently"):
                reading.result()


@pytest.mark.parametrize("content", [b"{", b"[]", b"[" * 10**5, b"\xff", b'{"stream": 1}', b'{"model": 5}'])
def test_a_bad_body_gets_400(api, content):
    with pytest.raises(openai.BadRequestError):
        api.post("/responses", cast_to=object, content=content)


def next_event(api):
    path, body, headers = Receiver.posts.get(timeout=120)
    assert path == "/hook?a=1"
    with pytest.raises(openai.InvalidWebhookSignatureError):
        api.webhooks.unwrap(body + b" ", headers)
    return api.webhooks.unwrap(body, headers)


def test_a_batch_says_that_nobody_serves_its_model_and_its_end_is_posted_until_it_is_taken(
    api, redis, worker
):
    with Client(redis.url) as client:
        unserved, served = (client.submit([chat_line("a", model=model)]) for model in ("absent", "m"))
    assert "'absent'" in api.batches.retrieve(unserved.id).obstacles[0]
    assert api.batches.retrieve(served.id).obstacles == []
    api.batches.cancel(unserved.id)
    answer(worker, taken(worker), "Yes")
    events = {(event.type, event.data.id) for event in (next_event(api), next_event(api))}
    assert events == {("batch.cancelled", unserved.id), ("batch.completed", served.id)}
    wait_until(lambda: not redis.admin.exists("haloq:events"))


def test_the_end_of_a_firing_is_posted(api, redis, tmp_path):
    schedules = Schedules(Connection(redis.url))
    schedules.save(
        Schedule(
            "n",
            Recipe([str(tmp_path)], [Question("a", "What?")]),
            Timetable("0 2 * * *", "UTC"),
            str(tmp_path / "out"),
        )
    )
    schedules.run_now("n")
    assert schedules.lock("n", "s")
    Charge(schedules, schedules.state("n"), "s").finish(Outcome("failed", "no folder"))
    event = next_event(api)
    assert (event.type, event.data.id, event.data.outcome["error"]) == ("firing.failed", "n/1", "no folder")
