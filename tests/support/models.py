"""Model files for tests. Each function returns a path that tests must not change."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from haloq.worker.files.folders import cache_folder
from haloq.worker.files.hub import resolve_model
from haloq.worker.tools.synthetic.model import write_synthetic

ARCHITECTURES = ("llama", "granitemoe", "deepseek41", "deepseek4")
WIRED_ARCHITECTURES = ("qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp", "glm5-next")
# V4.1 at its real depth and widths. With 64 experts it takes 33 GiB, and with 128 it takes 57.
DEEP_V41 = {"expert_count": 64, "engram_least_prime": 10_000}
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "hf:ibm-granite/granite-3.1-1b-a400m-instruct"

_written = {}


def smollm():
    """SmolLM2-135M-Instruct in Q8_0, downloaded and converted once into $HALOQ_CACHE."""
    return resolve_model(SMOLLM)


def granite():
    """Granite 3.1 1B-A400M in Q8_0, likewise."""
    return resolve_model(GRANITE)


def tiny_model(architecture, **changes):
    """A few MiB of random weights. `changes` are those of `write_synthetic`: sizes, seed, types, dialect."""
    return _synthetic(architecture, "tiny", changes)


def real_header(architecture, **changes):
    """The header of the model at its real size, for `open_gguf(path, header_only=True)`."""
    return _synthetic(architecture, "real", {"contents": "header"} | changes)


def v4_mixed_header():
    """The header of V4 Flash's 90 GiB file: the last six of its 43 layers have Q4_K experts."""
    return real_header("deepseek4", tensor_types={f"blk.{n}.ffn_*_exps": "Q4_K" for n in range(37, 43)})


def real_sparse(architecture, **changes):
    """The real length and layout, with holes for most weights. DeepSeek's take 1.5 GiB of disk."""
    return _synthetic(architecture, "real", {"contents": "sparse"} | changes)


def kept_model(architecture, preset="real", **changes):
    """A large one that llama.cpp opens too, written once into $HALOQ_CACHE."""
    name = "-".join([architecture, preset, *(f"{key}={value}" for key, value in sorted(changes.items()))])
    path = cache_folder() / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_synthetic(path, architecture, preset, dialect="llama.cpp", **changes)
    return path


def _synthetic(architecture, preset, changes):
    key = repr((architecture, preset, sorted(changes.items())))
    if key not in _written:
        path = scratch_folder() / f"{preset}-{architecture}-{len(_written)}.gguf"
        _written[key] = write_synthetic(path, architecture, preset, **changes)
    return _written[key]


@cache
def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="haloq-models-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
