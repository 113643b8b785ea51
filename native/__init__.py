"""Operations on the CPU or the GPU, and disk reads. Knows no model and no queue."""

from haloq.native._core import (
    BUILD,
    DELTA_CHUNK,
    KEY_TILE,
    Backend,
    Candidates,
    CpuBackend,
    Graph,
    Pages,
    Scoring,
    Tensor,
    Type,
    delta_state_width,
    rotary_angles,
    row_bytes,
)

__all__ = [
    "BUILD",
    "DELTA_CHUNK",
    "KEY_TILE",
    "Backend",
    "Candidates",
    "CpuBackend",
    "Graph",
    "Pages",
    "Scoring",
    "Tensor",
    "Type",
    "delta_state_width",
    "rotary_angles",
    "row_bytes",
]
