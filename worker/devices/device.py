"""What the kernel driver says about AMD's GPUs. Nothing here touches the HIP runtime."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from haloq.monitoring.sensors import GpuSensors, gpu_sensors

TARGET = "gfx1151"


def system_path(path: str) -> Path:
    """A path under /sys or /dev. HALOQ_GPU_ROOT names a tree that stands in for them."""
    return Path(os.environ.get("HALOQ_GPU_ROOT", "/")) / path.lstrip("/")


@dataclass(frozen=True)
class AmdGpu:
    target: str
    address: str
    render_minor: int
    firmware: int
    discrete = False  # its memory is the host's RAM

    @property
    def node(self) -> Path:
        return system_path(f"/dev/dri/renderD{self.render_minor}")

    @property
    def memory_limit_bytes(self) -> int | None:
        """The most that the driver gives out. It is system RAM, unless the BIOS set a larger part aside."""
        limits = [self._memory("gtt_total"), self._memory("vram_total")]
        return max((limit for limit in limits if limit), default=None)

    @property
    def memory_used_bytes(self) -> int:
        """What all processes hold now, of the pool that `memory_limit_bytes` describes."""
        pool = "gtt" if self._memory("gtt_total") == self.memory_limit_bytes else "vram"
        return self._memory(f"{pool}_used") or 0

    @property
    def carve_out_bytes(self) -> int:
        return self._memory("vram_total") or 0

    @property
    def driver(self) -> str:
        return f"Linux {platform.release()}, firmware {self.firmware}"

    def sensors(self) -> GpuSensors:
        return gpu_sensors(system_path(f"/sys/class/drm/renderD{self.render_minor}/device"))

    def _memory(self, name: str) -> int | None:
        path = system_path(f"/sys/class/drm/renderD{self.render_minor}/device/mem_info_{name}")
        try:
            return int(path.read_text())
        except (OSError, ValueError):
            return None


def list_gpus() -> list[AmdGpu]:
    """The AMD GPUs that this process may see, in the driver's order."""
    nodes = system_path("/sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    found = (_read_node(node) for node in sorted(nodes, key=lambda node: int(node.name)))
    return [gpu for gpu in found if gpu]


def _read_node(node: Path) -> AmdGpu | None:
    try:
        lines = (node / "properties").read_text().splitlines()
        properties = {key: int(value) for key, value in map(str.split, lines)}
    except (OSError, ValueError):  # a container may not read the nodes of devices that it was not given
        return None
    if not properties.get("simd_count"):
        return None
    version, location = properties.get("gfx_target_version", 0), properties.get("location_id", 0)
    bus, device, function = location >> 8 & 255, location >> 3 & 31, location & 7
    return AmdGpu(
        target=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}",
        address=f"{properties.get('domain', 0):04x}:{bus:02x}:{device:02x}.{function}",
        render_minor=properties.get("drm_render_minor", 128),
        firmware=properties.get("fw_version", 0),
    )
