"""A thread for each task. The engine's room and the intake bound their number, so none waits for another."""

import threading
from collections.abc import Callable
from typing import Any

from celery.concurrency.base import BasePool, apply_target

from haloq.api.wire.errors import HaloqError


class TaskThreads(BasePool):  # type: ignore[misc]
    body_can_be_buffer = True
    signal_safe = False

    def on_apply(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        callback: Callable[..., Any],
        accept_callback: Callable[..., Any],
        **_: Any,
    ) -> None:
        arguments = [target, args, kwargs, callback, accept_callback]
        threading.Thread(target=apply_target, args=arguments, daemon=True).start()

    def grow(self, n: int = 1) -> None:
        raise HaloqError("the pool has a thread for each task: set the worker's --max-sequences instead")

    shrink = grow

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """A thread cannot be killed. The task hears `task_revoked`, which follows, and ends by itself."""
