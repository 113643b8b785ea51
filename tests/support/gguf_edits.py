"""Makes changed copies of a GGUF file."""

import numpy as np

from haloq.worker.files.gguf import open_gguf, read_tensor_bytes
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
