"""Errors whose message is written for the user: it names the input, the limit and the remedy."""


class HaloqError(Exception):
    """The base of every error that haloq raises on purpose."""


class RequestError(HaloqError):
    """One request cannot be answered. It fails alone, with OpenAI's error fields."""

    def __init__(self, message: str, code: str = "invalid_request", param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param


class NotFoundError(HaloqError):
    """There is no such batch, file or schedule."""


class IncompleteError(HaloqError):
    """Some results of a batch could not be read, so what was read is not the whole."""


class FileChangedError(HaloqError):
    """A file was written to while it was in use."""

    def __init__(self, path: object) -> None:
        super().__init__(f"{path} changed while it was being read: run this again once it is as you want it")


class StoreError(HaloqError):
    """Redis cannot be reached, or refuses. The same call may work later."""


class StoreFullError(StoreError):
    """Redis has no room for more."""


class NewerFormatError(HaloqError):
    """Stored data is left alone, since a later release wrote it."""

    def __init__(self, subject: str, found: object, known: int, remedy: str = "upgrade haloq") -> None:
        super().__init__(f"{subject} is in format {found}, and this haloq reads format {known}: {remedy}")
