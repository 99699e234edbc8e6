"""Errors that a user can act on. The CLI prints them without a traceback."""


class AffectError(Exception):
    """A failure whose message names the cause."""


class InvalidRequestError(AffectError):
    """A request that no retry can fix."""


class OverloadedError(AffectError):
    """The queue is full; the same request may succeed later."""


class NotServedError(AffectError):
    """The service was started without the models that a call needs."""


class BackendError(AffectError):
    """Triton could not be reached, or failed a call."""
