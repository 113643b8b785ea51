"""Names all that haloq lacks for a file in one error, so that nobody finds it out one download at a time."""

from collections.abc import Callable, Iterator

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.tensor_types import WEIGHT_TYPES
from haloq.worker.files.vocabulary import read_pre_tokenizer

_INTEGER_TYPES = ("I8", "I32")  # of the few tables whose layouts ask for them


def refusal(gguf: GgufFile, read_layout: Callable[[GgufFile], object]) -> ModelError:
    """For a file that `read_layout` has refused."""
    lacking: dict[str, list[str]] = {}
    for tensor in gguf.tensors.values():
        if tensor.type not in WEIGHT_TYPES + _INTEGER_TYPES:
            lacking.setdefault(tensor.type, []).append(tensor.name)
    reasons = list(_reason(read_layout, gguf.with_types(dict.fromkeys(lacking, "F32"))))
    for type_name, (name, *others) in lacking.items():
        tensors = f"the tensor {name} and {len(others)} more have" if others else f"the tensor {name} has"
        reasons.append(f"{tensors} the type {type_name}, which haloq does not run")
    if "tokenizer.ggml.model" in gguf.metadata:  # logits need no tokenizer
        reasons += _reason(read_pre_tokenizer, gguf)
    if len(reasons) == 1:
        return gguf.error(reasons[0])
    return gguf.error("\n- ".join([f"haloq cannot run this file, for {len(reasons)} reasons:", *reasons]))


def _reason(check: Callable[[GgufFile], object], gguf: GgufFile) -> Iterator[str]:
    try:
        check(gguf)
    except ModelError as error:
        yield str(error).removeprefix(f"{gguf.path}: ").removesuffix(".")
