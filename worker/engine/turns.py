"""Live calls go first, but no stream of them may stop all other work."""

import time

# The others are paid in stretches of this length, since each change of work costs reads.
_STRETCH_SECONDS = 1.0


class Turns:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Nobody competes."""
        self._live_has_turn = True
        self._owed_seconds = 0.0
        self._asked_at: float | None = None

    def live_goes(self, others_share: float) -> bool:
        """To be asked whenever the engine could change from one kind of work to the other."""
        now = time.monotonic()
        seconds, self._asked_at = now - (self._asked_at or now), now
        if self._live_has_turn:
            self._owed_seconds += seconds * others_share / (1 - others_share)
            self._live_has_turn = self._owed_seconds < _STRETCH_SECONDS
        else:
            self._owed_seconds -= seconds
            self._live_has_turn = self._owed_seconds <= 0
        return self._live_has_turn
