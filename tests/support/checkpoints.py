"""Hugging Face checkpoints: real ones, and tiny ones with random weights."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from haloq.worker.tools.synthetic.vocabulary import chatml_tokenizer_keys

WIDTH, INNER, EXPERTS, TOKENS = 128, 96, 4, 300


def real_checkpoint(name):
    """The folder of an hf: model's own files."""
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    paths = [hf_hub_download(name.removeprefix("hf:"), file) for file in files]
    return Path(paths[0]).parent


def round_to_q8_0(weight):
    """Gives a torch tensor the values that its conversion has, by other means."""
    for blocks in weight.view(-1, 32).split(2048):
        scale = blocks.abs().amax(1, keepdim=True) / 127
        scaled = (blocks * (1 / scale).nan_to_num(posinf=0)).double()
        blocks.copy_((scaled + 0.5 * scaled.sign()).trunc().float() * scale.half().float())


def write_checkpoint(folder, granite=False, shards=1, **changes):
    """`changes` go into config.json. Returns the tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["GraniteMoeForCausalLM" if granite else "LlamaForCausalLM"],
        "model_type": "granitemoe" if granite else "llama",
        "vocab_size": TOKENS + 4,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": granite,
    }
    if granite:
        config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "attention_multiplier": 0.1}
        config |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
    (folder / "config.json").write_text(json.dumps(config | changes))
    _write_tokenizer(folder)
    tensors = _random_tensors(granite)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return tensors
    files = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tensors


def _random_tensors(granite):
    block = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    block |= {f"self_attn.{name}_proj": (WIDTH if name in "qo" else WIDTH // 2, WIDTH) for name in "qkvo"}
    shapes = {"model.embed_tokens": (TOKENS + 4, WIDTH), "model.norm": (WIDTH,)}
    if granite:
        block["block_sparse_moe.router.layer"] = (EXPERTS, WIDTH)
        block["block_sparse_moe.input_linear"] = (EXPERTS, 2 * INNER, WIDTH)
        block["block_sparse_moe.output_linear"] = (EXPERTS, WIDTH, INNER)
    else:
        block |= {
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }
        shapes["lm_head"] = (TOKENS + 4, WIDTH)
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(np.float16)
        for name, shape in shapes.items()
    }


def _write_tokenizer(folder):
    keys = chatml_tokenizer_keys(TOKENS)
    tokens = keys["tokenizer.ggml.tokens"]
    added = [{"id": index, "content": tokens[index], "special": True} for index in range(3)]
    tokenizer = {
        "added_tokens": [*added, {"id": TOKENS, "content": "<tool>", "special": False}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [merge.split() for merge in keys["tokenizer.ggml.merges"]],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": tokens[1]}}))
    (folder / "chat_template.jinja").write_text(keys["tokenizer.chat_template"])
