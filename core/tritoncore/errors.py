"""The one exception that crosses the server's layers, and its status codes."""

from enum import Enum


class Code(Enum):
    """Why something failed. Each frontend maps these to its own statuses."""

    UNKNOWN = "UNKNOWN"
    INTERNAL = "INTERNAL"
    NOT_FOUND = "NOT_FOUND"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNAVAILABLE = "UNAVAILABLE"
    UNSUPPORTED = "UNSUPPORTED"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    CANCELLED = "CANCELLED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    TOO_LARGE = "TOO_LARGE"
    UNAUTHENTICATED = "UNAUTHENTICATED"


class ServingError(Exception):
    """A failure whose message is fit to show to a client or an operator."""

    def __init__(self, message: str, code: Code = Code.INTERNAL) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


def invalid(message: str) -> ServingError:
    """The error for a caller's mistake."""
    return ServingError(message, Code.INVALID_ARGUMENT)


def shutting_down() -> ServingError:
    return ServingError("the server is shutting down; try another", Code.UNAVAILABLE)


def as_serving_error(error: BaseException) -> ServingError:
    if isinstance(error, ServingError):
        return error
    return ServingError(f"{type(error).__name__}: {error}")
