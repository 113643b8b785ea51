import pytest

from haloq.monitoring import host, sensors
from haloq.monitoring.machine import LOW_WATER_SECONDS, GpuMetrics, HeadroomMetrics, MachineMetrics
from haloq.worker.devices.device import list_gpus
from support.machine import GIB, MIB, Machine
from support.monitoring import GPU_FOLDER, StrixHalo, values_of


@pytest.fixture
def box(tmp_path):
    return StrixHalo(tmp_path)


@pytest.mark.parametrize("nearest", ["host", "cgroup", "gpu"])
def test_headroom_is_to_the_nearest_limit(box, nearest):
    left = {"host": 30 * GIB, "cgroup": 20 * GIB, "gpu": 10 * GIB} | {nearest: 3 * GIB}
    box.memory(available=left["host"])
    box.limit("outer", 50 * GIB, used=50 * GIB - left["cgroup"])
    values = values_of(HeadroomMetrics(box.root, lambda: host.MemoryInfo(64 * GIB, left["gpu"])).read())
    assert values["haloq_memory_headroom_bytes"] == 3 * GIB
    assert {limit: values[f"haloq_memory_available_bytes:{limit}"] for limit in left} == left
    assert values["haloq_memory_limit_bytes:cgroup"] == 50 * GIB


def test_a_dip_between_scrapes_shows_to_every_scraper_and_then_passes(box):
    now = 0
    metrics = HeadroomMetrics(box.root, lambda: None, clock=lambda: now)
    lows = []
    for now, gibibytes in [(0, 9), (1, 1), (2, 5), (3, 8), (60, 8), (LOW_WATER_SECONDS + 1.5, 8), (200, 8)]:  # noqa: B007
        box.memory(available=gibibytes * GIB)
        metrics.sample()
        lows.append(values_of(metrics.collect())["haloq_memory_headroom_low_water_bytes"] / GIB)
    assert lows == [9, 1, 1, 1, 1, 5, 8]


@pytest.mark.parametrize(
    ("areas", "zram", "disk"),
    [(["/dev/zram0"], 10, 0), (["/swap.img"], 0, 10), (["/dev/zram0", "/dev/nvme0n1p3"], 3, 7)],
)
def test_swap_to_zram_is_told_from_swap_to_disk(box, areas, zram, disk):
    box.swap_areas(*areas, zram_written_bytes=3 * MIB)
    box.strain(swapped_bytes=10 * MIB)
    assert sensors.SwapOut(box.root).read() == {"zram": zram * MIB, "disk": disk * MIB}


def test_swap_counters_never_fall_when_zram_runs_ahead_or_is_removed(box):
    swap, readings = sensors.SwapOut(box.root), []
    both = ["/dev/zram0", "/swap.img"]
    for areas, total, written in [(both, 10, 4), (both, 10, 6), (both, 12, 6), (["/swap.img"], 13, 0)]:
        box.swap_areas(*areas, zram_written_bytes=written * MIB)
        box.strain(swapped_bytes=total * MIB)
        readings.append(tuple(size // MIB for size in swap.read().values()))
    assert readings == [(4, 6), (4, 6), (6, 6), (6, 7)]


@pytest.mark.parametrize(
    ("version", "file", "text"),
    [
        (2, "outer/own/memory.events", "low 0\noom 9\noom_kill 2\noom_group_kill 0"),
        (1, "memory/outer/own/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2"),
    ],
)
def test_oom_kills_are_read_for_the_host_and_the_cgroup(tmp_path, version, file, text):
    machine = Machine(tmp_path, version)
    machine.write("proc/vmstat", "pswpout 0\noom_kill 5")
    machine.write(f"sys/fs/cgroup/{file}", text)
    assert sensors.oom_kills(tmp_path) == {"host": 5, "cgroup": 2}


def test_the_engines_own_swap_is_told_from_the_hosts(box):
    box.strain(swapped_bytes=GIB, waited_seconds=2.5)
    box.write("proc/77/status", "RssAnon:\t4096 kB\nVmSwap:\t2048 kB")
    values = values_of(MachineMetrics(box.root, box.root / "not/made/yet", lambda: 77).read())
    assert values["haloq_swap_out_bytes_total:disk"] == GIB
    assert (values["haloq_engine_swapped_bytes"], values["haloq_engine_resident_bytes"]) == (2 * MIB, 4 * MIB)
    assert values["haloq_pressure_seconds_total:memory"] == 2.5
    assert "haloq_pressure_seconds_total:io" not in values


def test_gpu_sensors_have_base_units_and_each_is_optional(box, monkeypatch):
    monkeypatch.setenv("HALOQ_GPU_ROOT", str(box.root))
    metrics = GpuMetrics(list_gpus()[0])
    expected = {"haloq_gpu_busy_ratio": 0.97, "haloq_gpu_power_watts": 118}
    expected |= {"haloq_gpu_memory_size_bytes": 64 * GIB, "haloq_gpu_memory_used_bytes": 60 * GIB}
    assert values_of(metrics.read()) == expected | {"haloq_gpu_temperature_celsius": 71.5}
    box.write(f"{GPU_FOLDER}/hwmon/hwmon3/temp1_input", "")
    assert values_of(metrics.read()) == expected
