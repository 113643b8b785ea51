"""Makes changed copies of a GGUF file."""

from itertools import pairwise

import numpy as np

from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
from haloq.worker.files.random_blocks import generator_for
from haloq.worker.files.values import decode
from haloq.worker.files.writer import NewTensor, write_gguf


def copied(tensor):
    data = np.frombuffer(read_tensor_bytes(tensor), np.uint8)
    return NewTensor(tensor.name, tensor.type, tensor.shape, [data])


def edited(source, target, keys=None, tensors=None):
    """`keys` maps whole keys to values, and `tensors` names to (type, shape), all zeros. None removes."""
    gguf, tensors = open_gguf(source), tensors or {}
    metadata = {key: value for key, value in {**gguf.metadata, **(keys or {})}.items() if value is not None}
    kept = [copied(tensor) for name, tensor in gguf.tensors.items() if name not in tensors]
    write_gguf(
        target, metadata, kept + [NewTensor(name, *form, None) for name, form in tensors.items() if form]
    )
    return target


def split(source, folder, count):
    """Splits as llama-gguf-split does: the keys are in the first part alone."""
    gguf = open_gguf(source)
    tensors = list(gguf.tensors.values())
    paths = [folder / f"model-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]
    for number, path in enumerate(paths):
        keys = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(tensors)),
        }
        write_gguf(
            path, keys if number else {**gguf.metadata, **keys}, [*map(copied, tensors[number::count])]
        )
    return paths


def in_pieces(source, folder, *cuts, suffix=""):
    """Cuts the bytes at these offsets, as publishers do with `split`."""
    data, paths = source.read_bytes(), []
    for number, (start, end) in enumerate(pairwise((0, *cuts, len(data))), 1):
        paths.append(folder / f"model.gguf.part{number}{suffix}")
        paths[-1].write_bytes(data[start:end])
    return paths


def with_shared_engram(source, folder, name="model"):
    """As ISTA-DASLab publishes V4.1: the keys, the weights, and a last part that has a name of its own."""
    gguf = open_gguf(source)
    tensors = dict(gguf.tensors)
    table = tensors.pop("per_layer_token_embd.weight")
    paths = [folder / f"{name}-{number:05}-of-00003.gguf" for number in (1, 2)] + [
        folder / "Flash-Engram-Q.gguf"
    ]
    for number, own in enumerate(([], tensors.values(), [table])):
        keys = {"split.no": number, "split.count": 3, "split.tensors.count": len(gguf.tensors)}
        write_gguf(paths[number], keys if number else {**gguf.metadata, **keys}, [*map(copied, own)])
    return paths


def with_scales(source, folder, same_gate_and_up=False):
    """A copy whose NVFP4 matrices have scales, as from NVIDIA's checkpoints, and one with their products."""
    gguf, scaled, plain = open_gguf(source), [], []
    for tensor in gguf.tensors.values():
        if tensor.type != "NVFP4" or (len(tensor.shape) > 2 and "_exps" not in tensor.name):
            scaled.append(copied(tensor))
            plain.append(copied(tensor))
            continue
        stem = tensor.name.removesuffix(".weight")
        random = generator_for(0, stem.replace("ffn_up", "ffn_gate") if same_gate_and_up else stem)
        shape = tensor.shape[2:] or (1,)
        # Blocks have their scales' whole range, and the matrix's scale makes up for it.
        blocks = np.frombuffer(read_tensor_bytes(tensor), np.uint8).reshape(-1, 36).copy()
        blocks[:, :4] = random.integers(0x70, 0x7F, (len(blocks), 4))
        values = decode(blocks.tobytes(), "NVFP4").reshape(*shape, -1)
        scales = (random.uniform(0.3, 1.5, shape) / (800 * tensor.shape[0] ** 0.5)).astype(np.float32)
        scaled += [
            NewTensor(tensor.name, tensor.type, tensor.shape, [blocks]),
            NewTensor(f"{stem}.scale", "F32", shape, [scales]),
            NewTensor(f"{stem}.input_scale", "F32", shape, [7 * scales]),
        ]
        plain.append(NewTensor(tensor.name, "F32", tensor.shape, [values * scales[:, None]]))
    paths = folder / "scaled.gguf", folder / "plain.gguf"
    for path, tensors in zip(paths, (scaled, plain), strict=True):
        write_gguf(path, gguf.metadata, tensors)
    return paths
