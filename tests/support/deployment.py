"""Starts what the files in deploy/ hold, as plain processes: with free ports, and folders for volumes."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from haloq.worker.service.local.redis_server import redis_binary
from support.monitoring import get
from support.service import free_port, wait_until
from support.shared import CHECKOUT, tool

PORTS = {"redis": 6379, "server": 8000, "worker": 9464, "prometheus": 9090}
PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(Path(redis_binary()).parent), os.environ["PATH"]]
)


class Deployment:
    """A copy of deploy/, in which a free port stands for each usual one."""

    def __init__(self, folder):
        self.folder, self.deploy, self.work = folder, folder / "deploy", folder / "my documents"
        shutil.copytree(CHECKOUT / "deploy", self.deploy, ignore=shutil.ignore_patterns("*.env"))
        (folder / "monitoring").symlink_to(CHECKOUT / "monitoring")
        self.work.mkdir()
        if os.getuid() == 0:
            os.chown(self.work, 1234, 1234)
        self.ports = {name: free_port() for name in PORTS}
        moved = {str(PORTS[name]): str(port) for name, port in self.ports.items()}
        for path in filter(Path.is_file, self.deploy.rglob("*")):
            path.write_text(re.sub(r"\b\d{4}\b", lambda port: moved.get(port[0], port[0]), path.read_text()))

    def url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def wait_until_ready(self, commands):
        def is_ready():
            for name, command in commands.items():
                assert command.process.poll() is None, f"{name}: {command.stdout}{command.stderr}"
            return all(get(f"{self.url(name)}/ready")[0] == 200 for name in ("worker", "server"))

        wait_until(is_ready)

    def configure(self, *arguments):
        return subprocess.run([self.deploy / "configure", *arguments], capture_output=True, text=True)

    @property
    def settings(self):
        return _assignments((self.deploy / ".env").read_text())

    def compose(self, *arguments):
        command = [tool("docker-compose"), *arguments]
        return subprocess.run(command, cwd=self.deploy, env={"PATH": PATH}, capture_output=True, text=True)

    def services(self):
        done = self.compose("config", "--format", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["services"]

    def start_service(self, haloq, name, service, environment):
        """What the container would see at a path is at that path under a folder of its own."""
        root, targets = self.folder / "containers" / name, []
        for volume in service.get("volumes", []):
            if volume["source"] != volume["target"]:
                targets.append(volume["target"])
                place = root / volume["target"].lstrip("/")
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(volume["source"]) if volume["type"] == "bind" else place.mkdir()
        for secret in service.get("secrets", []):
            (root / secret["target"].lstrip("/")).write_text(self.settings["HALOQ_API_KEY"])
        command = [_moved(word, targets, root) for word in service["command"]]
        program = [tool("prometheus")] if name == "prometheus" else []  # its image's entry point
        variables = {"PATH": PATH, "HALOQ_HOME": str(root / "var/lib/haloq")} | service.get("environment", {})
        return haloq.start(*command, program=program, env=variables | environment)

    def start_unit(self, haloq, name):
        root, targets = self.folder / "system", ["/etc/haloq", "/var/lib"]
        unit = read_unit(self.deploy / f"systemd/haloq-{name}.service")
        shutil.copytree(self.deploy, root / "etc/haloq", dirs_exist_ok=True)
        (root / "var/lib" / unit.get("StateDirectory", "")).mkdir(parents=True, exist_ok=True)
        variables = {
            key: _moved(text, targets, root) for key, text in _assignments(unit["Environment"]).items()
        }
        variables |= self.settings | {"PATH": PATH}
        words = (_moved(word, targets, root) for word in shlex.split(unit["ExecStart"]))
        command = [re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], word) for word in words]
        return haloq.start(*command, program=[], env=variables)


def read_unit(path):
    """Its [Service] section."""
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(path)
    return parser["Service"]


def _assignments(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


def _moved(word, targets, root):
    option, equals, path = word.rpartition("=")
    return f"{option}{equals}{root}{path}" if path.startswith(tuple(targets)) else word
