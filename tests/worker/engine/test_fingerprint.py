"""The fingerprint covers the code and the files that shape an answer."""

import shutil
from pathlib import Path

import pytest

import haloq.api.wire
import haloq.worker
from haloq.worker.engine import fingerprint
from haloq.worker.settings import EngineSettings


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


def test_it_finds_the_version_of_each_library():
    assert all(map(fingerprint._version, fingerprint._LIBRARIES))


def test_an_encoder_that_is_found_by_its_name_counts_among_the_weights(tmp_path):
    paths = [tmp_path / "model.gguf", tmp_path / "mmproj-model.gguf"]
    for path in paths:
        path.touch()
    assert fingerprint.weight_files(EngineSettings(paths[0])) == paths
