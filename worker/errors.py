"""Why an engine cannot start."""

from haloq.api.wire.errors import HaloqError


class ModelError(HaloqError):
    """The model cannot be found, is damaged, or is of a kind that haloq does not run."""


class AdmissionError(HaloqError):
    """The model and settings do not fit this machine's memory."""


class BackendError(HaloqError):
    """The back end that was asked for cannot be used."""
