"""Scrapes, a real Prometheus, and the sensors of a made-up Strix Halo."""

import json
import urllib.error
import urllib.parse
import urllib.request
from importlib import resources

from prometheus_client.parser import text_string_to_metric_families

from support.machine import GIB, Machine

ALERTS = resources.files("haloq.monitoring") / "prometheus/alerts.yml"
DASHBOARD = resources.files("haloq.monitoring") / "grafana/haloq.json"
GPU_FOLDER = "sys/class/drm/renderD128/device"
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url, key=None):
    """The status and the text. The status is None while nothing listens."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with _WITHOUT_PROXY.open(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError:
        return None, ""


def values_of(families):
    """By the name and the label's value, as in `haloq_requests_total:failed`."""
    samples = (sample for family in families for sample in family.samples)
    return {":".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def scrape(base_url, key=None):
    status, text = get(f"{base_url}/metrics", key)
    assert status == 200, text
    return values_of(text_string_to_metric_families(text))


def query(prometheus_url, expression):
    """The values of an instant query."""
    status, text = get(f"{prometheus_url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
    assert status == 200, (expression, text)
    return [float(series["value"][1]) for series in json.loads(text)["data"]["result"]]


def dashboard_queries(instance=".*"):
    """With the variables filled in, as Grafana would."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    expressions = (target["expr"] for panel in panels for target in panel.get("targets", []))
    return [each.replace("$instance", instance).replace("$__rate_interval", "10m") for each in expressions]


class StrixHalo(Machine):
    """For HALOQ_METRICS_ROOT and HALOQ_GPU_ROOT."""

    def __init__(self, root):
        super().__init__(root)
        self.strain()
        self.write(
            "sys/class/kfd/kfd/topology/nodes/1/properties", "simd_count 80\ngfx_target_version 110501"
        )
        sensors = {
            "gpu_busy_percent": 97,
            "mem_info_gtt_total": 64 * GIB,
            "mem_info_gtt_used": 60 * GIB,
            "hwmon/hwmon3/temp1_input": 71_500,
            "hwmon/hwmon3/power1_input": 118_000_000,
        }
        for name, value in sensors.items():
            self.write(f"{GPU_FOLDER}/{name}", value)

    @property
    def environment(self):
        return {"HALOQ_METRICS_ROOT": str(self.root), "HALOQ_GPU_ROOT": str(self.root)}

    def strain(self, swapped_bytes=0, waited_seconds=0.0, oom_kills=0):
        super().strain(swapped_bytes, waited_seconds)
        self.write("proc/vmstat", (self.root / "proc/vmstat").read_text() + f"oom_kill {oom_kills}")

    def swap_areas(self, *names, zram_written_bytes=0):
        lines = [f"{name}  partition\t8388604\t\t0\t\t100" for name in names]
        self.write("proc/swaps", "\n".join(["Filename\t\tType\t\tSize\t\tUsed\t\tPriority", *lines]))
        counts = [91, 0, 2208, 4, 17, 0, zram_written_bytes // 512, 8, 0, 12, 12]
        self.write("sys/block/zram0/stat", " ".join(f"{count:8}" for count in counts))
