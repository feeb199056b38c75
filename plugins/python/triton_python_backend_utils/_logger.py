"""Logging to the server's log, under the model's name."""

from __future__ import annotations

from enum import IntEnum

from . import _host
from ._errors import printable


class LogLevel(IntEnum):
    """The values are the `logging` module's."""

    VERBOSE = 10
    INFO = 20
    WARNING = 30
    ERROR = 40


class Logger:
    LogLevel = LogLevel
    VERBOSE = LogLevel.VERBOSE
    INFO = LogLevel.INFO
    WARNING = LogLevel.WARNING
    ERROR = LogLevel.ERROR

    @staticmethod
    def log(message: object, level: int = LogLevel.INFO) -> None:
        _host.current.log(int(level), printable(message))

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, LogLevel.VERBOSE)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, LogLevel.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, LogLevel.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, LogLevel.ERROR)
