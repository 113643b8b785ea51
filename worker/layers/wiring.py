"""How a family's layers go together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from haloq.native import Tensor
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.layers.feed_forward import Experts
from haloq.worker.layers.layer import Connection, Layer, Reader, Residual, Transform
from haloq.worker.layers.ngram_tables import NgramTable
from haloq.worker.layers.ngrams import NgramLayer
from haloq.worker.layers.pruning import LastBlock, Pruning
from haloq.worker.layers.state_map import Paging
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class Block(Layer):
    """A mixer looks at other positions, and a feed-forward layer at its own."""

    around_mixer: Connection
    mixer: Transform
    around_feed_forward: Connection
    feed_forward: Transform
    ngrams: NgramLayer | None = None

    def parts(self) -> tuple[Layer | None, ...]:
        return self.ngrams, self.around_mixer, self.mixer, self.around_feed_forward, self.feed_forward

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None

    def all_tensors(self) -> Iterator[TensorSpec]:
        return (spec for layer in self.walk() for spec in layer.tensors())

    def recall(self, step: Step, streams: Tensor) -> None:
        """Comes first. A tile waits only for its own n-grams, so the disk reads on while others attend."""
        if self.ngrams:
            with step.scope():
                self.ngrams(step, streams)

    def begin(self, step: Step, residual: Residual, x: Tensor, y: Tensor) -> None:
        """Leaves the feed-forward layer's input in x, and its output, but for routed experts, in y."""
        with step.scope():
            self.around_mixer.read(step, x, residual)
        with step.scope():
            self.mixer(step, y, x)
        self.around_mixer.write(step, residual, y)
        with step.scope():
            self.around_feed_forward.read(step, x, residual)
        with step.scope():
            self.feed_forward(step, y, x)

    def end(self, step: Step, residual: Residual, y: Tensor) -> None:
        self.around_feed_forward.write(step, residual, y)

    def remember(self, step: Step, residual: Residual, x: Tensor) -> None:
        """For rows whose output nobody needs."""
        with step.scope():
            self.around_mixer.peek(step, x, residual)
        with step.scope():
            self.mixer.remember(step, x)


class CandidateBlocks(NamedTuple):
    """One indexer chooses so many blocks of entries, and later ones choose only among those."""

    blocks: int
    least_length: int  # in a shorter sequence no block would be left out


class Caveat(NamedTuple):
    """How a file differs from the model that it was made from, in sequences longer than `tokens`."""

    tokens: int
    reason: str

    def __str__(self) -> str:
        return (
            f"past {self.tokens:,} tokens this file's answers differ from the original model's: {self.reason}"
        )


@dataclass(frozen=True)
class Wiring:
    blocks: tuple[Block, ...]
    head: Reader  # makes the input of the output matrix
    streams: int = 1  # each starts as the token's embedding
    selection_width: int = 0  # if an indexer's selection serves later blocks too
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    caveat: Caveat | None = None
    candidates: CandidateBlocks | None = None
    carries_shares: bool = False  # from block to block. At first they read the first stream alone
    pruning: Pruning = field(default_factory=LastBlock)
    paging: Paging | None = None
    keeps_inputs: bool = True  # to the end of a scope. Otherwise a sweep uploads them at each use

    @property
    def shares(self) -> int:
        return max(
            each.shares for block in self.blocks for each in (block.around_mixer, block.around_feed_forward)
        )

    @property
    def experts(self) -> dict[int, Experts]:
        """By block. All have the same sizes and scoring."""
        return {layer: block.experts for layer, block in enumerate(self.blocks) if block.experts}

    @property
    def ngram_tables(self) -> dict[int, NgramTable]:
        """By block."""
        return {layer: block.ngrams.table for layer, block in enumerate(self.blocks) if block.ngrams}
