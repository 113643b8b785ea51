import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from haloq.worker.engine.loading import workspace_bytes
from haloq.worker.errors import AdmissionError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.admission.planner import plan
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.models.families import needs_of, read_layout
from haloq.worker.settings import EngineSettings
from haloq.worker.units import parse_size
from support.machine import GIB, MIB
from support.models import real_header, v4_mixed_header
from support.simulation import needs_with_vision

TARGET = Reading(121 * GIB, gpu_bytes=124 * GIB, on_gpu=True)
REDIS_BYTES = 2 * GIB


@cache
def model(name):
    layout = read_layout(
        open_gguf(v4_mixed_header() if name == "v4-mixed" else real_header(name), header_only=True)
    )
    return layout, needs_of(layout, False)


def plan_for(name, reading, vision=False, **chosen):
    layout, needs = model(name)
    needs = needs_with_vision() if vision else needs
    settings = EngineSettings(None, threads=2, **chosen)
    return plan(layout, needs, reading, settings, workspace_bytes(reading, settings))


def size_in(error, pattern):
    return parse_size(re.search(pattern.replace("SIZE", r"([\d.]+[KMG]iB)"), str(error.value))[1])


def test_the_target_keeps_more_experts_than_ds4_with_room_for_long_batches():
    planned = plan_for("deepseek41", TARGET, vision=True, other_processes_bytes=REDIS_BYTES)
    assert (planned.context, planned.sweep_tokens, planned.headroom_bytes) == (262_144, 32_768, 8 * GIB)
    assert planned.expert_slots >= 9372
    assert planned.max_sequences >= 16
    assert planned.state_pages >= 16 * model("deepseek41")[1].state.pages(65_536 + 4096)
    assert 0 <= 113 * GIB - planned.total_bytes < 10 * MIB  # the cache has all that is admitted
    assert (planned.resident, planned.optional_state_pages, planned.limited_by) == (False, 0, "host")


def test_a_192_gb_box_holds_v41_and_vision_whole():
    planned = plan_for("deepseek41", Reading(184 * GIB, gpu_bytes=188 * GIB, on_gpu=True), vision=True)
    assert (planned.resident, planned.expert_slots, planned.context) == (True, 15_360, 262_144)
    assert planned.total_bytes <= 176 * GIB


def test_optional_memory_takes_nothing_from_the_context_of_a_resident_v4():
    planned = plan_for("v4-mixed", replace(TARGET, gpu_bytes=120 * GIB), context=32_768)
    assert (planned.resident, planned.limited_by, planned.headroom_bytes) == (True, "gpu", 8 * GIB)
    assert planned.optional_state_pages
    assert planned.state_pages >= model("v4-mixed")[1].state.pages(32_768)
    assert planned.total_bytes - planned.items["engine_process"] <= 112 * GIB


@pytest.mark.parametrize(
    ("changes", "limit", "remedy"),
    [
        ({"gpu_bytes": 62 * GIB}, "gpu", "ttm.pages_limit=31719424"),
        ({"cgroup_bytes": 64 * GIB}, "cgroup", "container"),
        ({"host_bytes": 64 * GIB, "cgroup_bytes": 100 * GIB}, "host", "close programs"),
    ],
)
def test_the_lowest_limit_binds_and_has_its_remedy(changes, limit, remedy):
    planned = plan_for("deepseek41", replace(TARGET, **changes))
    assert planned.limited_by == limit
    assert remedy in planned.remedy
    assert planned.expert_slots < 5000


def test_what_the_process_holds_already_is_not_counted_twice():
    fresh = plan_for("granitemoe", Reading(1300 * MIB))
    assert plan_for("granitemoe", Reading(1280 * MIB, own_bytes=20 * MIB)) == fresh


@pytest.mark.parametrize("name", ["deepseek41", "v4-mixed"])
def test_a_cache_that_is_too_large_is_refused_with_the_largest_that_fits(name):
    reading = Reading(64 * GIB)
    with pytest.raises(AdmissionError, match="does not fit") as error:
        plan_for(name, reading, expert_cache_bytes=60 * GIB)
    largest = size_in(error, "largest that fits is SIZE")
    assert (
        largest - 40 * MIB < plan_for(name, reading, expert_cache_bytes=largest).expert_cache_bytes <= largest
    )
    with pytest.raises(AdmissionError):
        plan_for(name, reading, expert_cache_bytes=largest + 64 * MIB)


@pytest.mark.parametrize("context", [None, 2**18])
def test_naming_a_cache_that_fits_does_not_shrink_the_sweeps(context):
    automatic = plan_for("deepseek41", TARGET, context=context)
    for cache_bytes in (88 * GIB, automatic.expert_cache_bytes):
        named = plan_for("deepseek41", TARGET, context=context, expert_cache_bytes=cache_bytes)
        assert (named.sweep_tokens, named.max_sequences, named.context) == (32768, 128, 2**18)
        assert named.total_bytes + named.headroom_bytes <= named.available_bytes


def test_a_cache_above_all_memory_is_refused_even_if_the_model_would_not_fill_it():
    reading = Reading(16 * GIB)
    assert plan_for("granitemoe", reading, expert_cache_bytes=8 * GIB).resident
    with pytest.raises(AdmissionError, match=r"does not fit.*holds every expert") as error:
        plan_for("granitemoe", reading, expert_cache_bytes=92 * GIB)
    largest = size_in(error, "largest that fits is SIZE")
    assert plan_for("granitemoe", reading, expert_cache_bytes=largest).resident


def test_a_cache_that_is_too_small_is_refused_with_the_least_that_works():
    with pytest.raises(AdmissionError, match="too small") as error:
        plan_for("deepseek41", TARGET, expert_cache_bytes=MIB)
    planned = plan_for("deepseek41", TARGET, expert_cache_bytes=size_in(error, "needs SIZE"))
    assert planned.expert_slots == 2
    assert planned.most_expert_cache_bytes == planned.expert_cache_bytes


@pytest.mark.parametrize("name", ["llama", "granitemoe", "deepseek41"])
def test_too_little_memory_is_refused_with_the_least_that_works(name):
    with pytest.raises(AdmissionError, match="lower --context") as error:
        plan_for(name, Reading(100 * MIB), context=8192)
    least = size_in(error, "needs SIZE")
    assert plan_for(name, Reading(least), context=8192).optional_state_pages == 0
    with pytest.raises(AdmissionError):
        plan_for(name, Reading(least * 99 // 100), context=8192)


def test_a_context_beyond_the_model_is_refused():
    with pytest.raises(AdmissionError, match="limit of 8192"):
        plan_for("llama", TARGET, context=8193)


@pytest.mark.parametrize("name", ["llama", "granitemoe", "deepseek41", "v4-mixed"])
def test_any_plan_fits_and_keeps_what_was_asked_for(name):
    random, (_, needs), admitted = np.random.default_rng(0), model(name), 0
    for _ in range(100):
        available = int(needs.dense_bytes * 2 ** random.uniform(0, 6))
        options = {"context": 8192, "max_sequences": 300, "sweep_tokens": 5000}
        chosen = {
            key: int(random.integers(2, most)) for key, most in options.items() if random.random() < 0.3
        }
        cache_bytes = int(random.integers(available // 2)) if random.random() < 0.3 else None
        try:
            planned = plan_for(name, Reading(available), expert_cache_bytes=cache_bytes, **chosen)
        except AdmissionError:
            continue
        admitted += 1
        assert planned.total_bytes + planned.headroom_bytes <= available
        assert planned.state_pages >= needs.state.pages(planned.context)
        assert planned.least_expert_cache_bytes <= planned.expert_cache_bytes <= (cache_bytes or available)
        assert {key: getattr(planned, key) for key in chosen} == chosen
        assert planned.resident or cache_bytes or not planned.optional_state_pages
    assert admitted > 50


def test_the_command_plans_from_a_header_for_another_machine():
    command = [
        Path(sys.executable).with_name("haloq"),
        "plan",
        "--model",
        real_header("deepseek41"),
        "--memory",
        "121GiB",
    ]
    planned = json.loads(subprocess.check_output([*command, "--json"]))
    assert planned["expert_slots"] >= 9372
    assert (planned["resident"], planned["headroom_bytes"], planned["limited_by"]) == (False, 8 * GIB, "host")
    assert sum(planned["items"].values()) <= 113 * GIB
    table = subprocess.check_output([*command, "--gpu-memory", "62GiB"], text=True)
    assert planned["model"]["checkpoint"] == "September"
    for words in (
        "the September checkpoint",
        "IQ2_XXS",
        "dense weights",
        "of 15,360 experts",
        "limited by the GPU",
        "ttm.pages_limit",
    ):
        assert words in table


def card(ram_gib, gpu_gib):
    return Reading(ram_gib * GIB, gpu_bytes=gpu_gib * GIB, on_gpu=True, discrete=True)


def test_a_card_is_planned_for_on_a_machine_without_one(tmp_path):
    command = [Path(sys.executable).with_name("haloq"), "plan", "--model", real_header("deepseek41")]
    command += ["--backend", "cuda", "--memory", "180GiB", "--gpu-memory", "94GiB", "--context", "66000"]
    variables = os.environ | {"HALOQ_GPU_ROOT": str(tmp_path)}
    planned = json.loads(subprocess.check_output([*command, "--json"], env=variables))
    assert planned["expert_slots"] > 7000
    assert planned["experts"] <= planned["expert_slots"] + planned["host_expert_slots"]
    assert planned["host_expert_slots"] < planned["experts"] and planned["host"]["holds_the_rest"]
    assert "none is read from the disk" in subprocess.check_output(command, env=variables, text=True)


@pytest.mark.parametrize("name", ["deepseek41", "v4-mixed"])
@pytest.mark.parametrize(("ram_gib", "gpu_gib"), [(16, 24), (64, 32), (125, 78), (512, 48), (64, 400)])
def test_each_pool_keeps_within_its_own_limit(name, ram_gib, gpu_gib):
    planned = plan_for(name, card(ram_gib, gpu_gib))
    assert planned.total_bytes + planned.headroom_bytes <= gpu_gib * GIB
    assert planned.in_ram().total_bytes + planned.host.headroom_bytes <= ram_gib * GIB
    assert planned.resident == (planned.host_expert_slots == 0) == (gpu_gib == 400)
    assert planned.host.holds_the_rest == (planned.remedy is None)
    if ram_gib >= 125:
        assert planned.host.holds_the_rest


@pytest.mark.parametrize(
    ("reading", "chosen", "words"),
    [
        (card(1, 94), {}, "of RAM, but the machine has 1024MiB"),
        (card(180, 4), {}, "the GPU has 4GiB .* more GPU memory"),
        (card(32, 94), {"host_expert_cache_bytes": 32 * GIB}, "--host-expert-cache must be from"),
        (TARGET, {"host_expert_cache_bytes": GIB}, "for a discrete GPU"),
    ],
)
def test_a_refusal_names_the_pool(reading, chosen, words):
    with pytest.raises(AdmissionError, match=words):
        plan_for("deepseek41", reading, **chosen)


def test_a_cap_lowers_a_reading_and_never_raises_it():
    assert card(64, 24).capped(32 * GIB, 48 * GIB) == card(32, 24)
    assert card(64, 24).capped(128 * GIB, 12 * GIB) == card(64, 12)
