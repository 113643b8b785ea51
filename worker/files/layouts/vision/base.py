"""What the layouts of image encoders share, and how one is matched with a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from haloq.worker.files.gguf import GgufFile, TensorInfo
from haloq.worker.files.layouts.base import Layout, matching_tensor, refuse_tensors
from haloq.worker.files.layouts.keys import MOST_LAYERS, Keys
from haloq.worker.files.tensor_types import FLOAT_TYPES, WEIGHT_TYPES

CHANNELS = 3
_MOST_FRAME_PATCHES = 2**16

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class VisionLayout(ABC):
    """A transformer over the patches of one frame, whose outputs are merged into the text model's inputs."""

    architecture: ClassVar[str]
    text_architecture: ClassVar[str]
    patch_weight: ClassVar[str]
    float_matrices: ClassVar[tuple[str, ...]] = ()  # those that may not be quantised

    layers: int
    width: int
    heads: int
    feed_forward_width: int
    norm_epsilon: float
    patch_pixels: int  # along a side
    merge: int  # a token stands for a square with this many patches along a side
    text_width: int
    # By their names in the file. Empty in a layout that only describes a file to be written.
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict, repr=False)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch_pixels**2

    @property
    @abstractmethod
    def frame_tokens(self) -> int:
        """The most prompt positions that a frame takes."""

    @property
    def frame_patches(self) -> int:
        return self.frame_tokens * self.merge**2

    @property
    def image_frames(self) -> int:
        """The most frames that an image is cut into."""
        return 1

    @abstractmethod
    def shapes(self) -> Shapes:
        """Every tensor of the file."""

    @abstractmethod
    def keys(self) -> dict[str, Any]:
        """The keys, without their prefix, from which this layout is read."""

    def faults(self) -> Iterator[str]:
        if self.width % (16 * self.heads):
            yield f"{self.heads} heads do not cut the width {self.width} into multiples of 16"
        if self.frame_patches > _MOST_FRAME_PATCHES:
            yield f"a frame has {self.frame_patches:,} patches, past the limit of {_MOST_FRAME_PATCHES:,}"

    def misfits(self, text: Layout) -> Iterator[str]:
        """Why this encoder is not that of the text model."""
        if text.architecture != self.text_architecture:
            yield f"it is for the architecture {self.text_architecture}, not {text.architecture}"
        if text.width != self.text_width:
            yield f"its vectors have {self.text_width} values, and the model's have {text.width}"

    def with_tensors_of(self, gguf: GgufFile) -> Self:
        """Checks the sizes, and that the file holds this layout's tensors and no others."""
        for fault in self.faults():
            raise gguf.error(fault)
        shapes = self.shapes()
        refuse_tensors(gguf, sorted(gguf.tensors.keys() - shapes.keys()))
        tensors = {}
        for name, shape in shapes.items():
            types = WEIGHT_TYPES if len(shape) == 2 and name not in self.float_matrices else FLOAT_TYPES
            tensors[name] = matching_tensor(gguf, gguf.tensors.get(name), name, shape, types)
        patches = replace(tensors[self.patch_weight], shape=(self.patch_values, self.width))
        return replace(self, tensors=tensors | {self.patch_weight: patches})


def read_sizes(keys: Keys, names: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: keys.size(key, most=MOST_LAYERS) if name.endswith("layers") else keys.size(key)
        for name, key in names.items()
    }


def linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
