"""Checkpoints of a twin, changed as publishers change them, through llama.cpp's converter."""

import json
import re
import subprocess
import sys

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from haloq.worker.files.gguf import open_gguf
from support.peer import peer_path

# The converter knows only real vocabularies, and a name that transformers has since changed.
_CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import ModelBase, TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"
def load_hparams(*arguments, load=ModelBase.load_hparams, **options):
    loaded = load(*arguments, **options)
    if "indexer_budget" in loaded:
        loaded["layer_types"] = [each.replace("indexed", "full") for each in loaded["layer_types"]]
    return loaded
ModelBase.load_hparams = staticmethod(load_hparams)
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def save_checkpoint(twin, model, folder):
    twin.save_pretrained(folder)
    gguf = open_gguf(model)
    spellings = gguf.texts("tokenizer.ggml.tokens")
    merges = [tuple(merge.split(" ")) for merge in gguf.texts("tokenizer.ggml.merges")]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([each for each in spellings if each[0] in "<[" and len(each) > 1])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": spellings[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(folder, *options):
    command = [sys.executable, "-c", _CONVERT, peer_path("src"), folder, "--outfile", folder / "out.gguf"]
    subprocess.run([*command, *options], check=True)
    return min(folder.glob("out*.gguf"))


def add_prediction_layer(folder):
    """A copy of the first layer that attends."""
    config, tensors = _read(folder)
    text = config.get("text_config", config)
    layer = next(index for index, kind in enumerate(text["layer_types"]) if kind != "linear_attention")
    own = {name: values.clone() for name, values in tensors.items() if f".layers.{layer}." in name}
    if "text_config" in config:
        text["num_nextn_predict_layers"], last = 1, text["num_hidden_layers"]
        tensors |= {name.replace(f".layers.{layer}.", f".layers.{last}."): own[name] for name in own}
    else:
        text["mtp_num_hidden_layers"] = 1
        tensors |= {
            re.sub(r".*?layers\.\d+", "mtp.layers.0", name): own[name] for name in own if ".ple." not in name
        }
    _write(folder, config, tensors)


def quantise_as_nvidia(folder, target):
    """Rounds the projections to NVFP4 as ModelOpt stores them. `folder` gets their values."""
    import torch

    config, tensors = _read(folder)
    packed = dict(tensors)
    for name, values in tensors.items():
        if not re.search(r"(_proj(_qkv|_z)?|lm_head)\.weight", name) or values.shape[1] % 64:
            continue
        blocks, whole = values.reshape(len(values), -1, 16), values.abs().max() / (6 * 448)
        scales = (blocks.abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
        steps, levels = scales.float()[..., None] * whole, torch.from_numpy(_E2M1)
        codes = ((blocks / steps)[..., None] - levels).abs().argmin(-1)
        tensors[name] = (levels[codes] * steps).reshape(values.shape)
        codes = codes.reshape(values.shape).to(torch.uint8)
        packed |= {
            name: codes[:, ::2] | codes[:, 1::2] << 4,
            f"{name}_scale": scales,
            f"{name}_scale_2": whole,
        }
        packed[name.replace(".weight", ".input_scale")] = torch.tensor(0.01)
    _write(folder, config, tensors)
    _write(
        target, config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, packed
    )


def _read(folder):
    from safetensors.torch import load

    return json.loads((folder / "config.json").read_text()), load((folder / "model.safetensors").read_bytes())


def _write(folder, config, tensors):
    from safetensors.torch import save_file

    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
