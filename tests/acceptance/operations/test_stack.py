"""The commands of the compose files and of the systemd units, started as they are written."""

import json
import math
import re
import subprocess

import openai
import psutil
import pytest
import redis
from fake_gpu import bench

from haloq.api import Client
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.deployment import PATH, Deployment
from support.machine import GIB, MIB
from support.models import tiny_model
from support.monitoring import ALERTS, DASHBOARD, StrixHalo, dashboard_queries, get, query, scrape
from support.service import chat_line, chat_lines, store_of, wait_until
from support.shared import CHECKOUT, tool

DOCUMENT = "A document that every question is about. " * 12


def run_over_http(deployment, lines):
    """Returns the usage of each answer."""
    api = openai.OpenAI(
        base_url=f"{deployment.url('server')}/v1", api_key=deployment.settings["HALOQ_API_KEY"]
    )
    file = api.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = api.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    output_id = wait_until(lambda: api.batches.retrieve(batch.id).output_file_id, every=0.2)
    results = map(json.loads, api.files.content(output_id).text.splitlines())
    return [result["response"]["body"]["usage"] for result in results]


def assert_private_and_durable(deployment, commands):
    sockets = [
        each
        for command in commands.values()
        for each in psutil.Process(command.process.pid).net_connections()
    ]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", deployment.ports["redis"], protocol=2, retry=None).ping()
    with Client(deployment.settings["HALOQ_REDIS"]) as client:
        assert store_of(client).connection.warnings() == []


def assert_clean_stop(commands):
    for command in reversed(commands.values()):
        command.process.terminate()
        assert command.process.wait(30) in (0, -15), command.stderr


@pytest.mark.parametrize("backend", ["cpu", pytest.param("hip", marks=pytest.mark.slow)])
def test_prometheus_sees_a_streamed_batch_go_through_the_compose_stack(haloq, tmp_path, backend):
    deployment, box, model = Deployment(tmp_path), StrixHalo(tmp_path / "box"), tiny_model("deepseek41")
    deployment.configure(*["--cpu"] * (backend == "cpu"), model, deployment.work)
    cache_bytes = Geometry(read_layout(open_gguf(model))).least_bytes
    (deployment.deploy / "worker.env").write_text(f"HALOQ_EXPERT_CACHE={cache_bytes}\nHALOQ_THREADS=1\n")
    config = deployment.deploy / "prometheus.yml"
    config.write_text(config.read_text().replace("15s", "1s"))
    environment = box.environment | (
        bench.environment("shim", box.root, 64 * GIB) if backend == "hip" else {}
    )
    services = deployment.services()
    names = ["redis", "prometheus", "worker", "server", "scheduler"]
    commands = {name: deployment.start_service(haloq, name, services[name], environment) for name in names}
    deployment.wait_until_ready(commands)
    prometheus, worker = deployment.url("prometheus"), deployment.url("worker")
    wait_until(
        lambda: get(f"{prometheus}/-/ready")[0] == 200 and query(prometheus, "up") == [1, 1], every=0.2
    )
    for service in (services[name] for name in names if "healthcheck" in services[name]):
        kind, *words = service["healthcheck"]["test"]
        variables = {"PATH": PATH} | service["environment"]
        assert subprocess.run(words, shell=kind == "CMD-SHELL", env=variables).returncode == 0
    assert_private_and_durable(deployment, commands)

    box.swap_areas("/dev/zram0")
    box.strain(swapped_bytes=8 * MIB, waited_seconds=1)
    lines = [
        chat_line(number, f"{DOCUMENT} Question {number}?", max_tokens=12, n=1 + number % 2)
        for number in range(4)
    ]
    usages = run_over_http(deployment, [*lines, chat_line("refused", "long " * 9000)])

    def one(expression):
        [value] = query(prometheus, expression)
        return value

    wait_until(lambda: query(prometheus, "sum(haloq_requests_total)") == [5], every=0.2)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert one("haloq_decode_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
    assert one("haloq_prefill_tokens_total") == sum(usage["prompt_tokens"] for usage in usages) - cached
    assert one("haloq_cached_tokens_total") == cached > 0
    assert one('haloq_requests_total{outcome="refused"}') == 1
    assert (
        one("haloq_expert_misses_total") > one("haloq_expert_slots") and one("haloq_engram_reads_total") > 0
    )
    assert one("haloq_memory_headroom_bytes") == (100 if backend == "cpu" else 64) * GIB
    wait_until(lambda: one('haloq_swap_out_bytes_total{device="zram"}') == 8 * MIB, every=0.2)
    wait_until(lambda: query(prometheus, "max(haloq_queue_time_left_seconds)") == [0], every=0.2)
    for expression in [*dashboard_queries(), *dashboard_queries(worker.removeprefix("http://"))]:
        values = query(prometheus, expression)
        assert values and all(map(math.isfinite, values)), expression

    key = deployment.settings["HALOQ_API_KEY"]
    exported = {
        name.partition(":")[0] for url in (worker, deployment.url("server")) for name in scrape(url, key)
    }
    assert set(re.findall(r"haloq_\w+", ALERTS.read_text() + DASHBOARD.read_text())) <= exported
    documented = set(re.findall(r"`(haloq_\w+)", (CHECKOUT / "docs/reference/monitoring.md").read_text()))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in exported} == documented
    for url in (worker, deployment.url("server")):
        text = get(f"{url}/metrics", key)[1]
        lint = subprocess.run(
            [tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert lint.returncode == 0, lint.stderr
    assert_clean_stop(commands)


def test_the_systemd_units_commands_run_a_batch(haloq, tmp_path, model):
    deployment = Deployment(tmp_path)
    deployment.configure(model, deployment.work)
    commands = {
        name: deployment.start_unit(haloq, name) for name in ("redis", "worker", "server", "scheduler")
    }
    deployment.wait_until_ready(commands)
    assert len(run_over_http(deployment, chat_lines(2))) == 2
    assert_private_and_durable(deployment, commands)
    assert_clean_stop(commands)
