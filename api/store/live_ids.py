"""Tells live calls by their ids. The engine's process does so too, and has no use for a Redis client."""

import secrets

_PREFIX = "live_"
_STREAMED_PREFIX = "live_stream_"


def new_live_id(streamed: bool) -> str:
    return (_STREAMED_PREFIX if streamed else _PREFIX) + secrets.token_hex(12)


def is_live(name: str) -> bool:
    """Takes a batch's id, a lease or a ticket."""
    return name.startswith(_PREFIX)


def is_streamed(name: str) -> bool:
    return name.startswith(_STREAMED_PREFIX)
