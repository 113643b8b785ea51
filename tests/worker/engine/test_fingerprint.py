"""The fingerprint covers the code and the files that shape an answer."""

import os
import shutil
from pathlib import Path

import pytest

import haloq.api.wire
import haloq.worker
from haloq.worker.engine import fingerprint
from haloq.worker.files.gguf import WHOLE_DIGEST_BYTES
from haloq.worker.files.held import HeldFiles
from haloq.worker.settings import EngineSettings
from support.service import wait_until


@pytest.mark.parametrize(
    "name", ["worker/frontend/documents/rounds.py", "worker/frontend/new_table.json", "wire/bodies.py"]
)
def test_it_changes_with_a_prompt_a_table_or_a_default(tmp_path, monkeypatch, name):
    for package in (haloq.worker, haloq.api.wire):
        folder = Path(package.__file__).parent
        shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.setattr(package, "__file__", str(tmp_path / folder.name / "__init__.py"))
    before = fingerprint._source_digest.__wrapped__()
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    assert fingerprint._source_digest.__wrapped__() != before


def test_a_write_to_sampled_weights_is_noticed_even_if_it_hides_its_time(tmp_path):
    (path := tmp_path / "model.gguf").touch()
    os.truncate(path, WHOLE_DIGEST_BYTES + 1)
    settings, before = EngineSettings(path), path.stat()
    held, versions = HeldFiles([path]), fingerprint.file_versions(settings)

    def write():
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"x", WHOLE_DIGEST_BYTES // 3)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns != before.st_ctime_ns  # the kernel's clock moves in ticks

    wait_until(write, every=0.001)
    assert held.changed() == path and fingerprint.file_versions(settings) != versions


def test_it_finds_the_version_of_each_library():
    assert all(map(fingerprint._version, fingerprint._LIBRARIES))


def test_an_encoder_that_is_found_by_its_name_counts_among_the_weights(tmp_path):
    paths = [tmp_path / "model.gguf", tmp_path / "mmproj-model.gguf"]
    for path in paths:
        path.touch()
    assert fingerprint.weight_files(EngineSettings(paths[0])) == paths
