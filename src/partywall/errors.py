"""The errors that are meant to be read by people.

Any other exception's message may quote a prompt, so it is never shown or logged.
"""

import traceback
from pathlib import Path

# The code of an upstream engine's refusal that no other code fits.
ENGINE_REFUSED = "engine_refused"
OVER_BUDGET = "insufficient_quota"


class SetupError(Exception):
    """A command cannot run. The message is one line for the operator."""


class InvalidFieldError(SetupError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


class NotFoundError(SetupError):
    """What it names does not exist."""


class ConflictError(SetupError):
    """It is well formed, but the present state does not allow it."""


class UnavailableError(SetupError):
    """It may work if it is tried again later."""


class RequestError(Exception):
    """A request is refused or has failed.

    The message goes to the caller alone, and holds only fixed text and the caller's own values.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.retry_after = retry_after


class EngineRefusalError(RequestError):
    """An upstream engine would not begin the request. Whatever its code, it is not charged."""


def describe_without_content(error: BaseException) -> str:
    """Name an error for a log. Its message is left out, because that may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[::-1])
    return f"{type(error).__name__} at {places}"


def first_line(error: BaseException) -> str:
    """A library's reason, cut to fit in a SetupError."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
