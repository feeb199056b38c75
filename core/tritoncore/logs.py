"""The server's log: Triton's line formats, and the settings that the logging extension changes.

Only the command installs a handler. A program that embeds the server keeps its own logging.
"""

import json
import logging
import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

from tritoncore.errors import invalid
from tritoncore.log_writer import LogWriter

_MODEL_LOGGERS = "tritoncore.model."
# What could end a line, drive a terminal, reverse the text or fail to encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class LogSettings:
    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    log_format: Literal["default", "ISO8601", "json"] = "default"


# One for the process, like the `logging` module's own state.
_settings = LogSettings()


def start_logging(settings: LogSettings) -> LogWriter:
    """Sends the server's records, and other libraries' warnings, to stderr or the log file."""
    try:
        handler = LogWriter(settings.log_file)
    except OSError as error:
        raise invalid(f"cannot open --log-file {settings.log_file}: {error.strerror}") from None
    handler.setFormatter(_Formatter())
    handler.addFilter(_is_enabled)
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    # Python's own hooks write to stderr on the thread at fault, which may be the loop.
    sys.unraisablehook = threading.excepthook = _log_stray_exception
    _apply(settings)
    return handler


def _log_stray_exception(report: Any) -> None:
    if report.exc_type is not SystemExit:
        details = report.exc_type, report.exc_value, report.exc_traceback
        logging.getLogger("tritoncore").error("nothing caught this exception", exc_info=details)


def get_log_settings() -> dict[str, Any]:
    return asdict(_settings)


def update_log_settings(changes: Mapping[str, Any]) -> dict[str, Any]:
    """All or nothing."""
    current = get_log_settings()
    for name in changes.keys() - current.keys():
        raise invalid(f"there is no log setting {name!r:.80}; use {', '.join(current)}")
    if changes.get("log_file", _settings.log_file) != _settings.log_file:
        raise invalid("log_file cannot be set over the network; use --log-file")
    try:
        _apply(msgspec.convert({**current, **changes}, LogSettings))
    except msgspec.ValidationError as error:
        raise invalid(f"a log setting has a bad value: {error}") from None
    return get_log_settings()


def as_text(text: str) -> str:
    """Escapes control characters, apart from tabs and line feeds."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _apply(settings: LogSettings) -> None:
    global _settings
    _settings = settings
    level = logging.DEBUG if settings.log_verbose_level else logging.INFO
    logging.getLogger("tritoncore").setLevel(level)


def _is_enabled(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR:
        return _settings.log_error
    if record.levelno >= logging.WARNING:
        return _settings.log_warning
    if record.levelno >= logging.INFO:
        return _settings.log_info
    return _settings.log_verbose_level > 0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        time = datetime.fromtimestamp(record.created, UTC)
        source = f"{record.filename}:{record.lineno}"
        is_model = record.name.startswith(_MODEL_LOGGERS)
        model = record.name.removeprefix(_MODEL_LOGGERS) if is_model else ""
        if _settings.log_format == "json":
            fields = {
                "time": time.isoformat(timespec="microseconds"),
                "level": record.levelname,
                "source": source,
                "model": model,
                "message": message,
            }
            return json.dumps({key: value for key, value in fields.items() if value})

        level = "E" if record.levelno >= logging.ERROR else "I"
        level = "W" if record.levelno == logging.WARNING else level
        if _settings.log_format == "ISO8601":
            head = f"{time:%Y-%m-%dT%H:%M:%SZ} {level}"
        else:
            head = f"{level}{time:%m%d %H:%M:%S.%f}"
        line = f"{head} {record.process} {source}] {f'[{model}] ' if model else ''}{message}"
        # Only a record's first line starts at the margin, so no text can pass for another record.
        return as_text(line).rstrip("\n").replace("\n", "\n    ")
