"""The commands, as the owner of a GPU runs them."""

import re
import sys
import time
from pathlib import Path

from fake_gpu import bench

from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.admission.watch import CALM_SECONDS
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.models import tiny_model
from support.panels import write_panel
from support.service import HALOQ, chat_lines, choices, read_jsonl, wait_until, write_jsonl


def arena_bytes(process):
    """An arena's mappings are those that are not copied on a fork."""
    mappings = re.findall(
        r"^Size: +(\d+) kB.*?^VmFlags:([^\n]*)", Path(f"/proc/{process.pid}/smaps").read_text(), re.M | re.S
    )
    return 1024 * sum(int(size) for size, flags in mappings if "dc" in flags.split())


def test_a_run_gives_the_same_bits_when_its_arena_shrinks_and_regrows(haloq, gpu, tmp_path, model):
    geometry = Geometry(read_layout(open_gguf(model)))
    assert geometry.least_bytes < geometry.resident_bytes / 2
    lines = chat_lines(4, max_tokens=40, ignore_eos=True, logprobs=True, seed=1)
    source, root = write_jsonl(tmp_path / "in.jsonl", lines), Path(gpu["HALOQ_GPU_ROOT"])
    bench.write_driver_files(root, 2 * 2**30)  # the tightest limit, and one that other programs do not move

    def start(output, *more, **how):
        options = ("--model", model, "--backend", "hip", "--output", tmp_path / output, *more)
        return haloq.start("run", source, *options, env=gpu, **how)

    command = start("squeezed.jsonl", "--max-sequences", 1)
    used = root / "sys/class/drm/renderD128/device/mem_info_gtt_used"
    wait_until(lambda: any("ready" in log.read_text() for log in haloq.home.rglob("worker.log")), every=0.01)
    engine = command.engine()
    whole = arena_bytes(engine)
    used.write_text(str(2 * 2**30))
    wait_until(lambda: arena_bytes(engine) <= whole - geometry.resident_bytes / 2, every=0.01)
    engine.suspend()  # so that the batch outlasts the calm after which memory is taken back
    used.write_text("0")
    time.sleep(CALM_SECONDS)
    engine.resume()
    wait_until(lambda: arena_bytes(engine) >= whole, every=0.01)
    command.finish()
    start("calm.jsonl", program=[sys.executable, bench.HERE / "run", "--root", root, *HALOQ]).finish()
    assert choices(read_jsonl(tmp_path / "squeezed.jsonl")) == choices(read_jsonl(tmp_path / "calm.jsonl"))


def test_a_worker_outlives_each_kind_of_failure_and_shares_its_gpu_with_nobody(
    haloq, gpu, redis_server, client, tmp_path, model
):
    fault_file = tmp_path / "fault"
    variables = gpu | {"FAKE_GPU_FAULT_FILE": str(fault_file), "HALOQ_GPU_STALL_SECONDS": "1"}
    worker = haloq.worker(redis_server.url, model, "--backend", "hip", env=variables)
    worker.wait_for("ready")
    second = haloq("bench", "--model", model, env=gpu, status=2)
    assert "in use by another haloq engine" in second.stderr

    def answers():
        batch = client.submit(chat_lines(2, logprobs=True, seed=1))
        client.wait(batch.id, timeout_seconds=200)
        return [result.body["choices"] for result in client.results(batch.id)]

    found = []
    reports = {
        "allocation": "did not give",
        "abort": "signal 6",
        "error": "launch failure",
        "hang": "stalled",
    }
    for fault, report in reports.items():
        fault_file.write_text(fault)
        found.append(answers())
        assert report in worker.stderr and not fault_file.exists()
    assert found == [answers()] * len(reports)


def test_doctor_gives_an_owner_the_full_report(haloq, gpu, tmp_path):
    panel = write_panel(tmp_path, [("Say something.", "Something.", None)])
    options = ("--full", "--model", tiny_model("llama"), "--panel", panel, "--prompt-tokens", 20)
    report = haloq("doctor", *options, env=gpu).stdout
    for part in ("GB/s in large reads", "100GiB allowed", "locked memory", "swap", "cases match the CPU"):
        assert part in report
    for part in ("read in place", "T ops/s", "1 x 20 tokens: backend hip", "8 x 20 tokens", "mean_nll"):
        assert part in report


def test_doctor_reports_a_wrong_kernel_and_a_fault(haloq, gpu, tmp_path):
    variables = gpu | {"HALOQ_CACHE": str(tmp_path / "cache"), "FAKE_GPU_FAULT": "skip:engram_gate"}
    bench.write_driver_files(Path(gpu["HALOQ_GPU_ROOT"]), 2**28)
    report = haloq("doctor", env=variables, status=1).stdout
    assert "FAIL kernel          engram_gate" in report and "ttm.pages_limit=" in report
    report = haloq("doctor", env=variables | {"FAKE_GPU_FAULT": "abort"}, status=1).stdout
    assert "a GPU fault ended the process" in report


def test_doctor_finds_a_machine_without_the_gpu_sound(haloq, tmp_path):
    assert "the CPU will be used" in haloq("doctor", env={"HALOQ_GPU_ROOT": str(tmp_path)}).stdout
    assert "give --model" in haloq("doctor", "--full", status=2).stderr
