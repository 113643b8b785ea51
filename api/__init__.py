"""What a submitter needs. The names in `__all__` are public, and so is `haloq.api.tasks.run_batch`."""

import importlib
from typing import TYPE_CHECKING, Any

from haloq.api.wire.errors import HaloqError, NotFoundError, StoreError, StoreFullError

if TYPE_CHECKING:
    from haloq.api.client import Client
    from haloq.api.store.broker import celery_app
    from haloq.api.wire.results import Failure, Result
    from haloq.api.wire.status import Batch, Counts, Worker

__all__ = [
    "Batch",
    "Client",
    "Counts",
    "Failure",
    "HaloqError",
    "NotFoundError",
    "Result",
    "StoreError",
    "StoreFullError",
    "Worker",
    "celery_app",
]
# Everything imports this package for its errors, so the rest is imported when it is asked for.
_MODULES = {
    "Batch": "wire.status",
    "Client": "client",
    "Counts": "wire.status",
    "Failure": "wire.results",
    "Result": "wire.results",
    "Worker": "wire.status",
    "celery_app": "store.broker",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
