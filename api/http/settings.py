"""How a server is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from haloq.api.store.batches import KEEP_SECONDS


@dataclass(frozen=True)
class ServerSettings:
    redis_url: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    upload_bytes: int = 256 * 2**20
    keep_seconds: int = KEEP_SECONDS
    # Scripts hard-code `24h`, and our batches take days. So a window ends nothing unless this is set.
    enforce_windows: bool = False
    most_live_calls: int = 64  # on all the servers of one Redis together
    upload_folder: Path = field(kw_only=True)  # for the files that are dropped on the page
    spool_folder: Path | None = None  # for results that outgrow Redis
