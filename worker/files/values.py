"""Tensors as NumPy arrays, for small tables that the host needs and for tests."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import TensorInfo, read_tensor_bytes


def read_floats(tensor: TensorInfo) -> NDArray[np.float32]:
    """The values of a tensor of any weight type, with the axes in NumPy's order."""
    values = decode(read_tensor_bytes(tensor), tensor.type).reshape(tensor.shape[::-1])
    return values * read_scales(tensor).reshape(*tensor.shape[2:], 1, 1) if tensor.scale else values


def read_scales(tensor: TensorInfo) -> NDArray[np.float32]:
    """The factor of a matrix, or of each of a stack of them."""
    if not tensor.scale:
        return np.ones(math.prod(tensor.shape[2:]), np.float32)
    scales = read_floats(tensor.scale)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise ModelError(f"{tensor.scale.path}: the tensor {tensor.scale.name} must be finite and above 0.")
    return scales


def decode(data: bytes, type_name: str) -> NDArray[np.float32]:
    if type_name == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if type_name in ("F32", "F16"):
        return np.frombuffer(data, "<f4" if type_name == "F32" else "<f2").astype(np.float32)
    import gguf  # slow to import, and real files keep their small tables unquantised

    values: NDArray[Any] = gguf.dequantize(
        np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[type_name]
    )
    return values
