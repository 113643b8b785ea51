"""The due times of a cron expression in a time zone, as Unix seconds."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from haloq.api.wire.errors import HaloqError

_NAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise HaloqError(
            f"the time zone {name[:60]!r} is unknown: name one such as Europe/Berlin or UTC"
        ) from None


@dataclass(frozen=True)
class Timetable:
    cron: str
    timezone: str

    @property
    def zone(self) -> ZoneInfo:
        return time_zone(self.timezone)

    def after(self, moment: float) -> Iterator[int]:
        """Strictly increasing, also through the hour that a zone skips or repeats."""
        try:
            for due in CronSim(_NAMES.get(self.cron, self.cron), datetime.fromtimestamp(moment, self.zone)):
                if due.timestamp() > moment:
                    moment = due.timestamp()
                    yield int(moment)
            problem = "it is never due"
        except CronSimError as error:
            problem = str(error).lower()
        raise HaloqError(
            f"--cron {self.cron[:100]!r}: {problem}. Give minute, hour, day, month and weekday, "
            'as in "0 2 * * *"'
        )

    def show(self, moment: float) -> str:
        return datetime.fromtimestamp(moment, self.zone).strftime("%Y-%m-%d %H:%M:%S %Z")
