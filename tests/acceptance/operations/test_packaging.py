"""haloq as users get it: built, and installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support.service import chat_lines, read_jsonl, write_jsonl
from support.shared import CHECKOUT, tool

PACKAGES = ("api", "monitoring", "native", "worker")
NATIVE_SOURCES = (".cpp", ".h", ".hip", "CMakeLists.txt", "compile_kernels.py")


def run(*command, env=None, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source, folder, **options):
    run(sys.executable, "-m", "build", "--no-isolation", "-x", f"--{kind}", "-o", folder, source, **options)
    [artifact] = folder.iterdir()
    return artifact


def install(requirement, folder, *options):
    """Into a new environment. Returns the `haloq` command."""
    venv.create(folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *options, requirement)
    return [folder / "bin/haloq"]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the files as they are now, with settings in it that must never ship."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("deploy", "tests", *PACKAGES):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, CHECKOUT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, folder)
    (folder / "deploy/.env").write_text("REDIS_PASSWORD=secret\n")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run(tool("git"), *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def image_source(clone, tmp_path_factory):
    """Only what the container file copies."""
    folder = tmp_path_factory.mktemp("image")
    for line in re.findall(r"^COPY (?!--)(.*) \S+$", (clone / "deploy/Dockerfile").read_text(), re.M):
        for name in line.split():
            (shutil.copytree if (clone / name).is_dir() else shutil.copy)(clone / name, folder / name)
    return folder


def test_the_sdist_holds_all_that_a_build_needs_and_no_settings(clone, tmp_path):
    with tarfile.open(build("sdist", clone, tmp_path)) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    needed = run("git", "ls-files", "CMakeLists.txt", "pyproject.toml", *PACKAGES, cwd=clone).splitlines()
    assert set(needed) <= names and "deploy/.env" not in names


def test_a_client_needs_no_compiler_and_has_the_data_files(
    image_source, haloq, redis_server, model, tmp_path
):
    wheel = build("wheel", image_source, tmp_path / "dist", env={"HALOQ_CLIENT_ONLY": "1", "CXX": "false"})
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for name in PACKAGES for path in (image_source / name).rglob("*") if path.is_file())
    assert shipped == {
        f"haloq/{path.relative_to(image_source)}" for path in files if not path.name.endswith(NATIVE_SOURCES)
    }
    data = [
        "monitoring/grafana/haloq.json",
        "monitoring/prometheus/alerts.yml",
        "api/store/scripts/claim.lua",
        "api/http/page/static/main.js",
    ]
    assert {f"haloq/{name}" for name in data} <= shipped

    client = install(wheel, tmp_path / "client", "--no-deps", "--no-compile")
    # It borrows the libraries of this environment, and __init__.py keeps that one's haloq from merging in.
    [libraries] = (tmp_path / "client").glob("lib/*/site-packages")
    (libraries / "borrowed.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("-packages"))
    )
    (libraries / "haloq/__init__.py").touch()
    source = write_jsonl(tmp_path / "in.jsonl", chat_lines(2))
    haloq.worker(redis_server.url, model)
    haloq("submit", source, "--redis", redis_server.url, "--output", tmp_path / "out.jsonl", program=client)
    assert [line["response"]["status_code"] for line in read_jsonl(tmp_path / "out.jsonl")] == [200, 200]
    refusal = haloq(
        "run", source, "--model", model, "--output", tmp_path / "no.jsonl", program=client, status=2
    )
    assert "installed here as a client" in refusal.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_install_with_its_own_dependencies_runs_a_batch(clone, image_source, haloq, model, tmp_path, way):
    if way == "git":
        requirement = f"git+{clone.as_uri()}"
    else:
        requirement = build(way, image_source if way == "wheel" else clone, tmp_path / "dist")
    installed = install(requirement, tmp_path / "environment", "--no-compile")
    [package] = (tmp_path / "environment").glob("lib/*/site-packages/haloq")
    assert {"gfx1151.hsaco", "sm_80.ptx", "sm_90a.ptx"} <= {path.name for path in package.glob("native/*")}
    assert not list(package.parent.glob("**/fake_gpu"))
    source, output = write_jsonl(tmp_path / "in.jsonl", chat_lines(3)), tmp_path / "out.jsonl"
    haloq("run", source, "--model", model, "--output", output, program=installed, cwd=tmp_path)
    assert [line["response"]["status_code"] for line in read_jsonl(output)] == [200] * 3
    shutil.rmtree(tmp_path / "environment")
