"""Options of the commands that run a worker or talk to a shared Redis."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.worker.cli.options import setting
from haloq.worker.cli.terminal import say
from haloq.worker.files.folders import home_folder
from haloq.worker.settings import EngineSettings
from haloq.worker.units import parse_duration, parse_size

if TYPE_CHECKING:
    from haloq.api.http.webhooks import Webhook
    from haloq.api.store.connection import Connection

_log = logging.getLogger(__name__)
_URLS = "The shared Redis: redis://:PASSWORD@HOST:PORT/DB, rediss://... or unix:///PATH."
# --help would show a password from the settings file as the default.
RedisUrl = Annotated[str, setting("redis", _URLS, metavar="URL", show_default=False)]
Keep = Annotated[str, setting("keep", "How long a finished batch stays in Redis.", metavar="TIME")]
Priority = Annotated[int, typer.Option(min=-100, max=100, help="A higher priority runs first.")]


@dataclass(frozen=True)
class CheckpointOptions:
    """An option group: see `with_option_groups`."""

    checkpoint_size: Annotated[
        str, setting("checkpoint-size", "Disk for checkpoints and prefixes. 0 for none.", metavar="SIZE")
    ] = "16GiB"
    checkpoint_every: Annotated[
        str, setting("checkpoint-every", "How often running work is saved.", metavar="TIME")
    ] = "60s"

    def applied_to(self, settings: EngineSettings) -> EngineSettings:
        size_bytes = parse_size(self.checkpoint_size)
        return replace(
            settings,
            checkpoint_folder=home_folder() / "checkpoints" if size_bytes else None,
            checkpoint_bytes=size_bytes,
            checkpoint_seconds=parse_duration(self.checkpoint_every),
        )


@dataclass(frozen=True)
class WebhookOptions:
    """An option group: see `with_option_groups`."""

    webhook_url: Annotated[
        str | None,
        setting(
            "webhook-url", "Where to post when a batch or a firing ends.", metavar="URL", show_default=False
        ),
    ] = None
    webhook_secret: Annotated[
        str | None,
        setting("webhook-secret", "The secret that signs webhooks.", metavar="SECRET", show_default=False),
    ] = None

    def sender(self) -> "Webhook | None":
        from haloq.api.http.webhooks import Webhook

        return Webhook(self.webhook_url, self.webhook_secret or "") if self.webhook_url else None


def model_names(model: str) -> tuple[str, ...]:
    """What a request may call the model that `--model` names. Responses carry the first."""
    if model.startswith("hf:"):
        repository = model.removeprefix("hf:")
        names = [repository, model, repository.rpartition("/")[2].removesuffix(".gguf")]
    else:
        names = [Path(model).name.removesuffix(".gguf"), Path(model).name, model]
    return tuple(dict.fromkeys(name.encode(errors="replace").decode() for name in names))


def warn_about(connection: "Connection") -> None:
    """In the log of a process that keeps one, and else on standard error."""
    for warning in connection.warnings():
        if _log.hasHandlers():
            _log.warning("%s", warning)
        else:
            say(f"warning: {warning}")
