"""A worker's log entry for each result."""

import logging

from haloq.api.wire.results import Result
from haloq.monitoring.work import outcome_of
from haloq.worker.service.logs import RESULT_LOG

_log = logging.getLogger(RESULT_LOG)
_LONGEST_ID = 256


def log_result(batch_id: str, result: Result, seconds: float) -> None:
    """A failure's message may quote the request, so only its code is given."""
    outcome, tally = outcome_of(result), result.tally()
    fields = {
        "batch_id": batch_id,
        "custom_id": result.custom_id and result.custom_id[:_LONGEST_ID],
        "line": result.line,
        "outcome": outcome,
        "seconds": round(seconds, 3),
    }
    if result.failure:
        _log.warning("request %s", outcome, extra=fields | {"code": result.failure.code})
    else:
        tokens = {name: tally[name] for name in ("prompt_tokens", "cached_tokens", "completion_tokens")}
        _log.info("request answered", extra=fields | tokens)
