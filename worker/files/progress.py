"""The progress of a download or a conversion, on standard error."""

import sys
from typing import Any

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[misc]
    """A tqdm bar, since that is what the hub's client drives. It also shows in a log, but rarely."""

    monitor_interval = 0  # no thread that outlives the bar

    def __init__(self, *arguments: Any, hidden: bool = False, **options: Any) -> None:
        options.pop("name", None)
        options |= {"disable": hidden, "unit_scale": True, "mininterval": 0.2 if sys.stderr.isatty() else 30}
        super().__init__(*arguments, **options)
