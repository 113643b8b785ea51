"""What can be said of the deployment files without starting them."""

import json
import re
import subprocess

import pytest

from support.deployment import Deployment, read_unit
from support.monitoring import DASHBOARD
from support.shared import CHECKOUT, tool

UNITS = sorted((CHECKOUT / "deploy/systemd").glob("*.service"))
SECRETS = ("REDIS_PASSWORD", "HALOQ_API_KEY", "GRAFANA_PASSWORD")


@pytest.fixture
def deployment(tmp_path):
    return Deployment(tmp_path)


@pytest.mark.parametrize(("variant", "backend"), [([], "hip"), (["--cpu"], "cpu"), (["--nvidia"], "cuda")])
def test_the_stack_has_no_root_and_listens_on_loopback(deployment, model, variant, backend):
    assert deployment.configure(*variant, model, deployment.work).returncode == 0
    services = deployment.services()
    assert services.keys() == {"redis", "worker", "server", "scheduler", "prometheus", "grafana"}
    for service in services.values():
        assert service["user"].partition(":")[0] not in ("", "0", "root")
        assert "ports" not in service and not service.get("privileged")
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (deployment.deploy / volume["source"]).exists()
    assert services["server"]["environment"]["HALOQ_HOST"] == "127.0.0.1"
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    worker = services["worker"]
    devices = [device["source"] for device in worker.get("devices", [])]
    assert devices == ([] if variant else ["/dev/kfd", "/dev/dri"])
    assert worker["environment"]["HALOQ_BACKEND"] == backend
    reserved = worker.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
    assert [device["driver"] for device in reserved] == ["nvidia"] * (backend == "cuda")
    assert worker["ulimits"]["memlock"] == -1


@pytest.mark.parametrize("secret", SECRETS)
def test_no_password_has_a_default(deployment, model, secret):
    deployment.configure(model, deployment.work)
    path = deployment.deploy / ".env"
    path.write_text(re.sub(f"(?m)^{secret}=.*", f"{secret}=", path.read_text()))
    refusal = deployment.compose("config")
    assert refusal.returncode != 0 and secret in refusal.stderr


def test_configure_makes_private_new_passwords_and_never_replaces_them(deployment, model):
    path = deployment.deploy / ".env"
    deployment.configure(model, deployment.work)
    first = deployment.settings
    assert path.stat().st_mode & 0o777 == 0o600
    assert "exists" in deployment.configure(model, deployment.work).stderr and deployment.settings == first
    path.unlink()
    deployment.configure("hf:owner/repository", deployment.work)
    assert len({settings[name] for settings in (first, deployment.settings) for name in SECRETS}) == 6


def test_configure_keeps_a_path_as_it_is_or_refuses_it(deployment):
    odd, quoted = deployment.work / "$HOME #1: é.gguf", deployment.work / "it's.gguf"
    odd.touch()
    quoted.touch()
    for arguments, complaint in [
        ([quoted, deployment.work], "may hold no quote"),
        ([deployment.work / "absent", deployment.work], "is not a file"),
        ([odd, odd], "is not a folder"),
        ([odd, "/"], "root owns"),
        ([odd], "usage"),
    ]:
        refusal = deployment.configure(*arguments)
        assert refusal.returncode == 2 and complaint in refusal.stderr
        assert not (deployment.deploy / ".env").exists()
    deployment.configure(odd, deployment.work)
    # `config` prints a compose file, in which a dollar is doubled.
    assert deployment.services()["worker"]["environment"]["HALOQ_MODEL"] == str(odd).replace("$", "$$")


def test_systemd_accepts_the_units():
    command = [tool("systemd-analyze"), "verify", *UNITS, CHECKOUT / "deploy/systemd/haloq.target"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "haloq" not in done.stderr, done.stderr  # an unknown key only warns
    for unit in map(read_unit, UNITS):
        assert (unit["User"], unit["Restart"]) == ("haloq", "always") and int(unit["TimeoutStopSec"]) >= 20
    worker = read_unit(CHECKOUT / "deploy/systemd/haloq-worker.service")
    assert (worker["LimitMEMLOCK"], worker["OOMPolicy"]) == ("infinity", "continue")


def test_the_dashboard_leads_with_the_essentials_and_fits_any_grafana():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    top_row = [panel["title"] for panel in panels if panel["gridPos"]["y"] == 0]
    assert top_row[:5] == ["Decode rate", "Backlog", "Time left", "Headroom", "Swap-out"]
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {"${datasource}"}
    assert len({panel["id"] for panel in panels}) == len(panels)
    places = [panel["gridPos"] for panel in panels]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24
