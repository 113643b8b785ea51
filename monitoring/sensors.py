"""Readings that only the metrics need. Each is None where the machine does not have it."""

import re
from dataclasses import dataclass
from pathlib import Path

from haloq.monitoring import host

_SECTOR_BYTES = 512


class SwapOut:
    """Splits the kernel's one total by where the pages went. Neither part ever falls."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._zram_bytes = self._disk_bytes = 0

    def read(self) -> dict[str, int]:
        # The total is read first, so that no page of zram's is in it and missing from zram's own count.
        new_bytes = max(host.swap_out_bytes(self._root) - self._zram_bytes - self._disk_bytes, 0)
        areas = re.findall(r"^/\S+", host.file_text(self._root / "proc/swaps"), re.MULTILINE)
        zrams = [Path(area).name for area in areas if re.fullmatch(r"(/dev)?/zram\d+", area)]
        if zrams and len(zrams) == len(areas):
            to_zram = new_bytes
        else:
            written_bytes = sum(map(self._written_bytes, zrams))
            to_zram = min(max(written_bytes - self._zram_bytes, 0), new_bytes)
        self._zram_bytes += to_zram
        self._disk_bytes += new_bytes - to_zram
        return {"zram": self._zram_bytes, "disk": self._disk_bytes}

    def _written_bytes(self, device: str) -> int:
        sectors = _number(self._root / "sys/block" / device / "stat", r"(?:\s*\d+ ){6}\s*")
        return (sectors or 0) * _SECTOR_BYTES


def oom_kills(root: Path) -> dict[str, int | None]:
    """In the whole machine since it booted, and in this process's cgroup."""
    files = {"host": root / "proc/vmstat"}
    for own in host.memory_cgroups(root)[:1]:
        files["cgroup"] = own.folder / ("memory.oom_control" if own.version == 1 else "memory.events")
    return {scope: _number(path, "oom_kill ") for scope, path in files.items()}


@dataclass(frozen=True)
class GpuSensors:
    busy_share: float | None
    celsius: float | None
    watts: float | None  # on an APU, with the CPU's


def gpu_sensors(device_folder: Path) -> GpuSensors:
    def first(scale: float, *patterns: str) -> float | None:
        numbers = (_number(path) for pattern in patterns for path in sorted(device_folder.glob(pattern)))
        return next((number / scale for number in numbers if number is not None), None)

    return GpuSensors(
        busy_share=first(100, "gpu_busy_percent"),
        celsius=first(1e3, "hwmon/hwmon*/temp1_input"),
        watts=first(1e6, "hwmon/hwmon*/power1_average", "hwmon/hwmon*/power1_input"),
    )


def _number(path: Path, after: str = "") -> int | None:
    """The one that follows the pattern `after` at the start of a line."""
    match = re.search(rf"^{after}(-?\d+)", host.file_text(path), re.MULTILINE)
    return int(match[1]) if match else None
