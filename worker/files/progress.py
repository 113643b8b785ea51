"""A progress bar on standard error."""

import sys
import threading
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[misc]
    """A tqdm bar, since that is what the hub's client drives. It also shows in a log, but rarely."""

    monitor_interval = 0  # no thread that outlives the bar

    def __init__(self, *arguments: Any, hidden: bool = False, **options: Any) -> None:
        options.pop("name", None)
        options |= {"disable": hidden, "unit_scale": True, "mininterval": 0.2 if sys.stderr.isatty() else 30}
        super().__init__(*arguments, **options)


ProgressBar.set_lock(threading.RLock())  # its own lock spans processes, and may start one to track it
