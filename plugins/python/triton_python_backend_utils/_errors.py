"""Errors as values and as exceptions."""

from __future__ import annotations

from enum import IntEnum
from typing import TypeVar

E = TypeVar("E", bound=IntEnum)


class ErrorCode(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """The error of one response. Its code decides the HTTP or gRPC status."""

    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str, code: int = ErrorCode.INTERNAL) -> None:
        self._message = printable(message)
        self._code = member(ErrorCode, code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, TritonError.{self._code.name})"


class TritonModelException(Exception):
    """Raised from `execute`, it fails the whole batch. Given a `TritonError`, it keeps the code."""

    def __init__(self, *args: object, code: int = ErrorCode.INTERNAL) -> None:
        super().__init__(*args)
        self.code = args[0].code() if args and isinstance(args[0], TritonError) else ErrorCode(code)

    def message(self) -> str:
        return str(self)


class ArgumentError(TritonModelException, TypeError):
    """Triton raises `TypeError` for some such mistakes, and `TritonModelException` for others."""


def member(kind: type[E], value: int) -> E:
    try:
        return kind(value)
    except ValueError:
        raise ArgumentError(f"{value!r} is none of {', '.join(kind.__members__)}") from None


def printable(text: object) -> str:
    """A plain `str` that encodes as UTF-8, which one with lone surrogates does not."""
    if isinstance(text, bytes):
        return text.decode(errors="backslashreplace")
    return str(text).encode(errors="backslashreplace").decode()
