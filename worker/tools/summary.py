"""What `haloq plan` says of the model itself."""

from collections import Counter
from dataclasses import dataclass

from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.layouts.deepseek_checkpoints import key_naming_1017
from haloq.worker.models.families import caveat_of


@dataclass(frozen=True)
class ModelSummary:
    architecture: str
    checkpoint: str | None  # where an architecture has several that compute differently
    checkpoint_reason: str | None
    type_bytes: dict[str, int]  # the largest first
    caveat: str | None

    def __str__(self) -> str:
        lines = [f"A {self.architecture} model that haloq can run, in {', '.join(self.type_bytes)}."]
        if self.checkpoint:
            lines.append(f"It is taken as the {self.checkpoint} checkpoint, since {self.checkpoint_reason}.")
        if self.caveat:
            lines.append(f"Warning: {self.caveat}.")
        return "\n".join(lines)


def summarise(gguf: GgufFile) -> ModelSummary:
    type_bytes: Counter[str] = Counter()
    for tensor in gguf.tensors.values():
        type_bytes[tensor.type] += tensor.nbytes
    checkpoint = reason = None
    if key := key_naming_1017(gguf):
        checkpoint, reason = "1017", f"its {key} says so"
    elif gguf.architecture == "deepseek41":
        checkpoint, reason = "September", "its header names no later one"
    caveat = caveat_of(gguf)
    return ModelSummary(
        gguf.architecture, checkpoint, reason, dict(type_bytes.most_common()), str(caveat) if caveat else None
    )
