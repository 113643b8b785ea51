"""Readings of the machine's memory. Each takes a `root`, under which /proc and /sys are looked for."""

import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path("/")
_UNLIMITED_BYTES = 2**60  # cgroup v1 writes "no limit" as a number near 2^63


@dataclass(frozen=True)
class MemoryInfo:
    total_bytes: int
    available_bytes: int  # what can be had without swapping


@dataclass(frozen=True)
class ProcessMemory:
    resident_bytes: int  # without mapped files, which the kernel can drop
    swapped_bytes: int


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    version: int


def host_memory(root: Path = ROOT) -> MemoryInfo:
    fields = _numbers(root / "proc/meminfo")
    total = fields["MemTotal"]
    # Pages that the GPU driver keeps for reuse are given up on demand, but MemAvailable leaves them out.
    pooled = min(fields.get("GPUReclaim", 0), max(total - fields["MemAvailable"] - _in_use(fields), 0))
    return MemoryInfo(total * 1024, (fields["MemAvailable"] + pooled) * 1024)


def _in_use(meminfo: dict[str, int]) -> int:
    """GPUReclaim has been seen above MemTotal, so it counts only as far as these leave room."""
    return sum(
        meminfo.get(name, 0) for name in ("AnonPages", "Shmem", "SUnreclaim", "PageTables", "GPUActive")
    )


def cgroup_memory(root: Path = ROOT) -> MemoryInfo | None:
    """Of the tightest among this process's cgroup and those above it. None if none has a limit."""
    readings = (_cgroup_reading(group) for group in memory_cgroups(root))
    return min(filter(None, readings), key=lambda memory: memory.available_bytes, default=None)


def process_memory(pid: int | str = "self", root: Path = ROOT) -> ProcessMemory:
    """Zeros for a process that has gone."""
    fields = _numbers(root / f"proc/{pid}/status")
    resident = sum(fields.get(name, 0) for name in ("RssAnon", "RssShmem", "VmPTE"))
    return ProcessMemory(resident * 1024, fields.get("VmSwap", 0) * 1024)


def swap_out_bytes(root: Path = ROOT) -> int:
    """Of the whole machine since it booted, zram included."""
    return _numbers(root / "proc/vmstat").get("pswpout", 0) * mmap.PAGESIZE


def pressure_seconds(resource: str = "memory", root: Path = ROOT) -> float | None:
    """For how long, since boot, some task has waited for the resource. None without PSI."""
    match = re.match(r"some .*total=(\d+)", file_text(root / "proc/pressure" / resource))
    return int(match[1]) / 1e6 if match else None


@cache
def memory_cgroups(root: Path = ROOT) -> tuple[Cgroup, ...]:
    """This process's own first, then those above it as far as they are mounted."""
    memberships = [line.split(":", 2) for line in file_text(root / "proc/self/cgroup").splitlines()]
    paths = {
        1 if names else 2: path
        for _, names, path in memberships
        if "memory" in (names or "memory").split(",")
    }
    for version, mounted, mount_point in sorted(_cgroup_mounts(root)):
        if version in paths:
            own = PurePosixPath(paths[version])
            below = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
            top = root / mount_point.lstrip("/")
            return tuple(Cgroup(top / part, version) for part in (below, *below.parents))
    return ()


def _cgroup_mounts(root: Path) -> Iterator[tuple[int, str, str]]:
    """The version, the cgroup that is mounted, and where."""
    for line in file_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options):
            yield 2 if kind == "cgroup2" else 1, _unescape(fields[3]), _unescape(fields[4])


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cgroup_reading(group: Cgroup) -> MemoryInfo | None:
    if group.version == 1:
        limits, usage = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
        cached, mapped, shared = (
            ["total_inactive_file", "total_active_file"],
            "total_mapped_file",
            "total_shmem",
        )
    else:
        limits, usage = ["memory.max", "memory.high"], "memory.current"
        cached, mapped, shared = ["inactive_file", "active_file"], "file_mapped", "shmem"
    texts = (file_text(group.folder / name).strip() for name in limits)
    limit = min((int(text) for text in texts if text.isdigit()), default=_UNLIMITED_BYTES)
    if limit >= _UNLIMITED_BYTES:
        return None
    stat = _numbers(group.folder / "memory.stat")
    # The page cache gives way, but mapped files are code that is running.
    running = max(stat.get(mapped, 0) - stat.get(shared, 0), 0)
    reclaimable = max(sum(stat.get(name, 0) for name in cached) - running, 0) + stat.get(
        "slab_reclaimable", 0
    )
    used = int(file_text(group.folder / usage) or 0) - reclaimable
    return MemoryInfo(limit, min(max(limit - used, 0), limit))


def _numbers(path: Path) -> dict[str, int]:
    """From lines such as `MemTotal: 1024 kB` and `pswpout 0`."""
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):?[ \t]+(\d+)", file_text(path), re.MULTILINE)
    }


def file_text(path: Path) -> str:
    """Empty if the file is missing, or refuses, as a GPU's sensor does while it sleeps."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
