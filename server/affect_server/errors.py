"""Errors that a user can act on. The CLI prints them without a traceback."""


class AffectError(Exception):
    """A failure whose message names the cause."""


class InvalidRequestError(AffectError):
    """A request that no retry can fix."""


class OverloadedError(AffectError):
    """The queue is full; the same request may succeed later."""

    def __init__(self, cause: str, retry_after_s: float) -> None:
        self.retry_after_ms = round(1000 * retry_after_s)
        super().__init__(f"{cause}; retry in {self.retry_after_ms} ms")


class NotLiveError(AffectError):
    """A request pins a version that takes no calls."""


class RefusedError(AffectError):
    """A change of versions was not made, and what served before serves on."""


class NotServedError(AffectError):
    """The service was started without the models that a call needs."""


class BackendError(AffectError):
    """Triton could not be reached, or failed a call."""


class DeadModelError(BackendError):
    """A model's process in Triton has died."""


class ElsewhereError(BackendError):
    """One Triton has lost a model that another has, so the work should move."""


class UnauthenticatedError(AffectError):
    """A call lacks the key or secret that it needs."""
