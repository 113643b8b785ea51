"""How one worker is set up."""

from dataclasses import dataclass, field
from functools import cached_property

from haloq.worker.service.hours import Hours
from haloq.worker.settings import EngineSettings

# What one of our other Python processes may still grow by once the engine has begun to load.
PROCESS_BYTES = 32 * 2**20


@dataclass(frozen=True)
class ServedModel:
    engine: EngineSettings
    names: tuple[str, ...]  # responses carry the first
    vision: bool = False  # known before the model has loaded, so that other workers leave it the images


@dataclass(frozen=True)
class WorkerSettings:
    """`engine`, `names` and `vision` are those of the first model."""

    redis_url: str = field(repr=False)
    engine: EngineSettings
    names: tuple[str, ...]
    vision: bool = False
    other_models: tuple[ServedModel, ...] = ()
    # The only worker there will be: a request that is too long for it fails, and waits for no other.
    alone: bool = False
    # Of the requests in hand, as stored. The worker holds them once, and the engine child once more.
    held_bytes: int = 64 * 2**20
    lease_seconds: float = 30.0
    stall_seconds: float = 600.0
    idle_unload_seconds: float | None = None
    swap_seconds: float = 60.0
    hours: Hours | None = None

    @cached_property
    def models(self) -> tuple[ServedModel, ...]:
        return (ServedModel(self.engine, self.names, self.vision), *self.other_models)
