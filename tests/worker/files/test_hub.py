import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.hub import resolve_model
from haloq.worker.models.families import read_layout
from support.checkpoints import write_checkpoint
from support.gguf_edits import edited, in_pieces, split, with_shared_engram
from support.hub_server import HubServer
from support.models import granite, smollm, tiny_model
from support.vision import tiny_vision

# The hub's client reads its settings when it is imported, so each call gets a process.
_RESOLVE = """
import sys
from haloq.worker.errors import ModelError
from haloq.worker.cli.options import model_path
try:
    print(model_path(sys.argv[1], weights=sys.argv[2] == "True"))
except ModelError as error:
    sys.exit(f"refused: {error}")
"""


class Hub(HubServer):
    def __init__(self, folder):
        super().__init__(folder / "hub")
        self.repository = self.root / "owner" / "model"
        self.repository.mkdir(parents=True)
        self.cache, self.client_home = folder / "cache", folder / "hf"

    def start(self, name="hf:owner/model", weights=True):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": self.client_home, "HALOQ_CACHE": self.cache}
        command = [sys.executable, "-c", _RESOLVE, name, str(weights)]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def resolve(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def finish(self, process):
        output, self.messages = process.communicate()
        if "refused: " in self.messages:
            raise ModelError(self.messages)
        assert process.returncode == 0, self.messages
        return Path(output.rstrip("\n"))

    def publish(self):
        return Path(shutil.copy(tiny_model("deepseek41"), self.repository / "model.gguf"))

    def kill_a_download_at_nine_tenths(self, file):
        self.stalling_file, process = file.name, self.start()
        assert self.stalled.wait(120)
        while sum(path.stat().st_size for path in self.partials()) < 0.88 * file.stat().st_size:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        process.communicate()
        self.stalling_file, self.sent_bytes = None, 0

    def partials(self):
        return list(self.client_home.rglob("*.incomplete"))


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path)
    yield server
    server.close()


def test_safetensors_are_converted_once_with_progress_and_then_need_no_network(hub):
    write_checkpoint(hub.repository, granite=True, shards=2)
    path = hub.resolve()
    assert read_layout(open_gguf(path)).expert_count == 4
    assert "safetensors: 100%" in hub.messages
    assert "Converting model to Q8_0: 100%" in hub.messages
    hub.requests.clear()
    shutil.rmtree(hub.client_home)
    assert hub.resolve() == hub.resolve(weights=False) == path
    assert (hub.requests, hub.messages) == ([], "")


def test_a_header_is_made_without_asking_for_safetensors(hub):
    write_checkpoint(hub.repository)
    assert read_layout(open_gguf(hub.resolve(weights=False), header_only=True)).layers == 2
    assert not [file for _, file in hub.requests if file.endswith(".safetensors")]
    assert read_layout(open_gguf(hub.resolve())).layers == 2


def test_a_split_gguf_in_a_subfolder_is_found_and_fetched_again_if_a_part_is_lost(hub):
    (hub.repository / "Q2").mkdir()
    parts = split(tiny_model("llama"), hub.repository / "Q2", 3)
    (hub.repository / "mmproj-f16.gguf").write_bytes(b"")
    path = hub.resolve()
    assert open_gguf(path).digest() == open_gguf(parts[0]).digest()
    path.with_name(parts[2].name).unlink()
    assert open_gguf(hub.resolve()).digest() == open_gguf(parts[0]).digest()
    assert hub.resolve(f"hf:owner/model/Q2/{parts[1].name}") == path


def test_the_header_of_a_gguf_arrives_although_its_weights_never_do(hub):
    shutil.copy(tiny_model("deepseek41"), hub.repository / "model.gguf")
    hub.stalling_file = "model.gguf"
    header = hub.resolve("hf:owner/model/model.gguf", weights=False)
    assert header.stat().st_size < 2**16
    assert read_layout(open_gguf(header, header_only=True)).layers == 8


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(hub):
    edited(
        tiny_model("llama"), hub.repository / "model.gguf", tensors={"output.weight": ("Q8_K", (256, 512))}
    )
    hub.stalling_file = "model.gguf"
    with pytest.raises(ModelError, match="Q8_K"):
        hub.resolve()


def test_a_model_with_a_foreign_tokenizer_is_refused_before_its_weights_are_downloaded(hub):
    edited(tiny_model("llama"), hub.repository / "model.gguf", {"tokenizer.ggml.pre": "falcon"})
    hub.stalling_file = "model.gguf"
    with pytest.raises(ModelError, match="'falcon'"):
        hub.resolve()


def test_a_second_caller_waits_and_takes_over_from_one_that_is_killed(hub):
    write_checkpoint(hub.repository)
    hub.stalling_file = "model.safetensors"
    first = hub.start()
    assert hub.stalled.wait(120)
    others = [hub.start(), hub.start()]
    for process in others:
        assert process.stderr.readline().startswith("Waiting for another process")
    first.kill()
    first.communicate()
    hub.released.set()
    (path,) = {hub.finish(process) for process in others}
    assert read_layout(open_gguf(path)).layers == 2
    assert hub.requests.count(("GET", "model.safetensors")) == 2


def test_without_the_hub_a_download_from_before_is_converted(hub):
    write_checkpoint(hub.repository)
    converted = hub.resolve().read_bytes()
    shutil.rmtree(hub.cache)
    hub.down = True
    assert hub.resolve().read_bytes() == converted
    with pytest.raises(ModelError, match="Cannot download hf:owner/other"):
        hub.resolve("hf:owner/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:owner/typo", "no repository owner/typo"),
        ("hf:owner/model", "holds 2 models.*hf:owner/model/a.gguf, hf:owner/model/b.gguf"),
        ("hf:owner/model/c.gguf", "has no GGUF file c.gguf.*a.gguf"),
        ("hf:model", "not of the form"),
    ],
)
def test_a_name_that_leads_to_no_single_model_says_what_would(hub, name, message):
    for file in ("a.gguf", "b.gguf"):
        (hub.repository / file).write_bytes(b"")
    with pytest.raises(ModelError, match=message):
        hub.resolve(name)


def test_a_path_or_a_folder_with_one_model_stands_for_that_file(tmp_path):
    with pytest.raises(ModelError, match="holds neither"):
        resolve_model(tmp_path)
    parts = split(tiny_model("llama"), tmp_path, 2)
    assert resolve_model(tmp_path) == resolve_model(str(parts[0])) == parts[0]
    with pytest.raises(ModelError, match=r"does not exist.*hf:OWNER/REPO"):
        resolve_model("ibm-granite/granite-3.1-1b-a400m-instruct")


def test_the_real_models_come_from_the_real_hub():
    small, experts = (read_layout(open_gguf(path)) for path in (smollm(), granite()))
    assert (small.layers, small.width, small.heads, small.key_value_heads) == (30, 576, 9, 3)
    assert (experts.expert_count, experts.experts_used, experts.attention_scale) == (32, 8, 1 / 64)


def test_an_image_encoder_is_no_second_model_and_comes_by_its_name(hub):
    model, vision = tiny_vision("deepseek41")
    shutil.copy(model, hub.repository / "Flash-Q2.gguf")
    shutil.copy(vision, hub.repository / "Flash-1017-vision-BF16.gguf")
    assert hub.resolve(weights=False).name == "Flash-Q2.gguf"
    assert hub.resolve("hf:owner/model/Flash-1017-vision-BF16.gguf").read_bytes() == vision.read_bytes()


def test_a_killed_download_goes_on_and_leaves_no_orphans(hub):
    file = hub.publish()
    hub.kill_a_download_at_nine_tenths(file)
    (partial,) = hub.partials()
    partial.with_name(partial.name.partition(".")[0] + ".0badcafe.incomplete").write_bytes(
        b"the hub client's"
    )
    hub.hang_ups = 3
    assert hub.resolve().read_bytes() == file.read_bytes()
    assert hub.sent_bytes < 0.12 * file.stat().st_size + 2**20  # the header's range comes again
    assert not hub.partials()


def test_what_was_begun_of_an_earlier_version_is_removed(hub):
    hub.kill_a_download_at_nine_tenths(file := hub.publish())
    shutil.copy(tiny_model("llama"), file)
    hub.commit = "f" * 40
    assert hub.resolve().read_bytes() == file.read_bytes()
    assert not hub.partials()


def test_a_mirror_that_ignores_ranges_still_completes_a_download(hub):
    hub.kill_a_download_at_nine_tenths(file := hub.publish())
    hub.takes_ranges = False
    assert hub.resolve().read_bytes() == file.read_bytes()


def test_a_damaged_download_is_refused_and_not_kept(hub):
    file, hub.damaged = hub.publish(), True
    with pytest.raises(ModelError, match=r"model\.gguf does not match the hub's checksum"):
        hub.resolve()
    assert not hub.partials()
    hub.damaged = False
    assert hub.resolve().read_bytes() == file.read_bytes()


def test_a_disk_without_room_is_refused_before_the_download(hub):
    hub.publish()
    hub.claimed_bytes = 2**50
    with pytest.raises(ModelError, match=r"needs 1048576GiB more.*HF_HOME"):
        hub.resolve()
    assert hub.sent_bytes <= 2**20


def test_a_model_comes_with_its_other_pieces_or_its_engram_file(hub):
    model = tiny_model("deepseek41", dialect="llama.cpp")
    in_pieces(model, hub.repository, 2**21)
    parts = with_shared_engram(model, hub.repository, "IQ2")
    assert open_gguf(hub.resolve("hf:owner/model/model.gguf")).digest() == open_gguf(model).digest()
    assert open_gguf(hub.resolve(f"hf:owner/model/{parts[0].name}")).digest() == open_gguf(parts[0]).digest()
