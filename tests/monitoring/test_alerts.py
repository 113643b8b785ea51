"""promtool runs each rule on made-up series, which have a sample a minute for an hour."""

import re
import subprocess

import pytest
import yaml

from support.monitoring import ALERTS
from support.shared import CHECKOUT, tool

GIB = 2**30
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def level(value):
    return f"{value}+0x60"


def rising(per_minute):
    return f"0+{per_minute}x60"


def steps(count):
    """A counter that goes up so often, in the last minutes."""
    return f"0+0x{57 - count} 1+1x{count - 1} {count}+0x2"


# A busy night that is going well, two hours into a prefill: no token has come out, and nothing is wrong.
WELL = {
    "up": level(1),
    "haloq_memory_headroom_low_water_bytes": level(6 * GIB),
    'haloq_memory_limit_bytes{limit="host"}': level(128 * GIB),
    'haloq_memory_limit_bytes{limit="gpu"}': level(120 * GIB),
    'haloq_oom_kills_total{scope="host"}': level(4),
    'haloq_swap_out_bytes_total{device="zram"}': rising(4096),
    'haloq_swap_out_bytes_total{device="disk"}': level(9 * GIB),
    'haloq_queue_requests{state="waiting"}': level(200),
    'haloq_queue_requests{state="running"}': level(2),
    "haloq_queue_blocked_batches": "0+0x55 1+0x4",  # a worker is being restarted
    "haloq_prefill_seconds_total": rising(60),
    "haloq_decode_seconds_total": level(0),
    "haloq_gpu_temperature_celsius": level(80),
    "haloq_worker_healthy": level(1),
    "haloq_worker_requests": level(2),
    "haloq_worker_start_time_seconds": steps(1),
    "haloq_engine_restarts_total": steps(1),
    'haloq_requests_total{outcome="succeeded"}': level(0),
    'haloq_requests_total{outcome="cut_off"}': steps(1),
    'haloq_requests_total{outcome="refused"}': steps(1),
    'haloq_requests_total{outcome="failed"}': level(0),
    "haloq_schedule_overdue_seconds": level(5),
    "haloq_schedule_missed_firings_total": level(3),
    "haloq_schedule_failed_firings_total": level(1),
    "haloq_redis_up": level(1),
    "haloq_redis_persisting": level(1),
    "haloq_redis_used_bytes": level(600),
    "haloq_redis_limit_bytes": level(1000),
    "haloq_disk_available_bytes": level(30 * GIB),
    "haloq_disk_size_bytes": level(500 * GIB),
}
STILL = {"haloq_prefill_seconds_total": level(9)}
EMPTY = {name: level(0) for name in WELL if re.match("haloq_(queue|worker)_requests", name)}
BUSY = {'haloq_requests_total{outcome="succeeded"}': rising(10)}
CUT_OFF = {'haloq_requests_total{outcome="cut_off"}': steps(5)}
REFUSED = {'haloq_requests_total{outcome="refused"}': steps(5)}
NO_WORKER = {name: None for name in WELL if re.match("haloq_(worker|prefill|decode)", name)}

# What differs from WELL, and all the alerts that must then fire.
NIGHTS = {
    "a long prefill": ({}, []),
    "nothing to do": (STILL | EMPTY, []),
    "a few bad answers among many": (BUSY | CUT_OFF | REFUSED, []),
    "a small disk with room": (
        {"haloq_disk_available_bytes": level(10 * GIB), "haloq_disk_size_bytes": level(32 * GIB)},
        [],
    ),
    "a small cgroup with room": (
        {
            "haloq_memory_headroom_low_water_bytes": level(GIB),
            'haloq_memory_limit_bytes{limit="cgroup"}': level(8 * GIB),
        },
        [],
    ),
    "a dip": ({"haloq_memory_headroom_low_water_bytes": f"{6 * GIB}+0x59 {GIB}"}, ["MemoryNearOom"]),
    "a hot GPU": ({"haloq_gpu_temperature_celsius": level(93)}, ["GpuHot"]),
    "a GPU off its bus": ({"haloq_gpu_temperature_celsius": "80+0x40 stale"}, ["GpuLost"]),
    "no GPU": ({"haloq_gpu_temperature_celsius": None}, []),
    "a kill": ({'haloq_oom_kills_total{scope="host"}': steps(1)}, ["OomKill"]),
    "swap to zram": ({'haloq_swap_out_bytes_total{device="zram"}': rising(GIB)}, ["SwappingOut"]),
    "swap to disk": ({'haloq_swap_out_bytes_total{device="disk"}': rising(GIB)}, ["SwappingOut"]),
    "a wait for memory without end": (STILL, ["NoProgress", "WorkerStuck"]),
    "no worker": (NO_WORKER, ["NoProgress"]),
    "a model that will not load": (EMPTY | {"haloq_worker_healthy": level(0)}, ["WorkerStuck"]),
    "a wrong model name": ({"haloq_queue_blocked_batches": level(1)}, ["BatchBlocked"]),
    "engine crashes": ({"haloq_engine_restarts_total": steps(3)}, ["RestartLoop"]),
    "worker crashes": ({"haloq_worker_start_time_seconds": steps(3)}, ["RestartLoop"]),
    "bad requests": (REFUSED, ["ManyFailures"]),
    "a low token limit": (CUT_OFF, ["ManyCutOff"]),
    "a dead scheduler": ({"haloq_schedule_overdue_seconds": rising(60)}, ["ScheduleMissed"]),
    "a missed firing": ({"haloq_schedule_missed_firings_total": steps(1)}, ["ScheduleMissed"]),
    "a failed firing": ({"haloq_schedule_failed_firings_total": steps(1)}, ["ScheduleMissed"]),
    "a dead process": ({"up": level(0)}, ["Down"]),
    "no Redis": ({"haloq_redis_up": level(0)}, ["RedisUnreachable"]),
    "a full Redis": ({"haloq_redis_used_bytes": level(900)}, ["RedisNearFull"]),
    "Redis's disk is full": ({"haloq_redis_persisting": level(0)}, ["RedisNotPersisting"]),
    "a full disk": ({"haloq_disk_available_bytes": level(5 * GIB)}, ["DiskNearFull"]),
}


def scraped(series):
    name, _, labels = series.rstrip("}").partition("{")
    return f'{name}{{job="haloq-worker",instance="box:9464",{labels}}}'


def promtool(*arguments):
    done = subprocess.run([tool("promtool"), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules():
    promtool("check", "rules", "--lint-fatal", ALERTS)


@pytest.mark.parametrize("night", NIGHTS)
def test_exactly_the_right_alerts_fire(tmp_path, night):
    changes, alerts = NIGHTS[night]
    series = [{"series": scraped(name), "values": text} for name, text in (WELL | changes).items() if text]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="Haloq{name}"}}', "value": 1} for name in alerts],
    }
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": [check]}]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_each_alert_has_a_night_on_which_it_fires_and_a_remedy():
    names = {rule["alert"] for rule in RULES}
    assert names == {f"Haloq{name}" for _, alerts in NIGHTS.values() for name in alerts}
    assert names == set(
        re.findall(r"^\| `(Haloq\w+)`", (CHECKOUT / "docs/reference/monitoring.md").read_text(), re.M)
    )
