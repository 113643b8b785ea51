import os

import pytest

from haloq.monitoring import host
from support.machine import GIB, MIB, Machine


def test_this_machine_can_be_read():
    memory = host.host_memory()
    assert 0 < memory.available_bytes <= memory.total_bytes
    before = host.process_memory().resident_bytes
    ballast = b"\1" * (64 * MIB)
    assert host.process_memory(os.getpid()).resident_bytes - before == pytest.approx(len(ballast), rel=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_cgroup_binds_and_its_page_cache_gives_way(tmp_path, version):
    machine = Machine(tmp_path, cgroup_version=version)
    assert host.cgroup_memory(tmp_path) is None
    machine.limit("outer/own", 4 * GIB, used=GIB)
    machine.limit("outer", 8 * GIB, used=7 * GIB, cached=GIB, mapped=100 * MIB)
    assert host.cgroup_memory(tmp_path) == host.MemoryInfo(8 * GIB, 2 * GIB - 100 * MIB)


@pytest.mark.parametrize("version", [1, 2])
def test_a_container_sees_its_own_cgroup_at_the_top(tmp_path, version):
    Machine(tmp_path, cgroup_version=version, mounted="/outer/own").limit("", 2 * GIB, used=GIB)
    assert host.cgroup_memory(tmp_path) == host.MemoryInfo(2 * GIB, GIB)


def test_a_soft_limit_of_cgroup_v2_counts(tmp_path):
    machine = Machine(tmp_path, cgroup_version=2)
    machine.limit("outer", 8 * GIB, used=GIB)
    machine.write("sys/fs/cgroup/outer/memory.high", 3 * GIB)
    assert host.cgroup_memory(tmp_path) == host.MemoryInfo(3 * GIB, 2 * GIB)


@pytest.mark.parametrize(("pooled_gib", "available_gib"), [(20, 30), (500, 100)])
def test_pages_pooled_by_the_gpu_driver_are_available_within_reason(tmp_path, pooled_gib, available_gib):
    gibs = {"MemTotal": 128, "MemAvailable": 10, "AnonPages": 8, "GPUActive": 20, "GPUReclaim": pooled_gib}
    Machine(tmp_path).write(
        "proc/meminfo", "".join(f"{name}: {gib << 20} kB\n" for name, gib in gibs.items())
    )
    assert host.host_memory(tmp_path).available_bytes == available_gib * GIB


def test_swap_and_pressure_are_read_where_the_kernel_has_them(tmp_path):
    assert (host.swap_out_bytes(tmp_path), host.pressure_seconds(root=tmp_path)) == (0, None)
    Machine(tmp_path).strain(swapped_bytes=8 * MIB, waited_seconds=1.5)
    assert (host.swap_out_bytes(tmp_path), host.pressure_seconds(root=tmp_path)) == (8 * MIB, 1.5)
