"""Turns the parsed flags into the core's settings, refusing those that contradict each other."""

import argparse
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from tritoncore.errors import invalid
from tritoncore.logs import LogSettings
from tritoncore.messages import Window
from tritoncore.repository.manager import check_control_settings
from tritoncore.settings import ResourceLimit, Settings

_SCOPED_SETTING = re.compile(r"(?:([^,=]+),)?([^,=]+)=(.*)", re.DOTALL)
_RESOURCE = re.compile(r"([^:]+):([0-9]{1,18})(?::([0-9]{1,9}))?")


def log_settings(options: argparse.Namespace) -> LogSettings:
    values = vars(options) | {"log_verbose_level": options.log_verbose}
    return LogSettings(**{field.name: values[field.name] for field in fields(LogSettings)})


def core_settings(options: argparse.Namespace) -> Settings:
    values: dict[str, Any] = vars(options) | {
        "model_repository": [*options.model_repository, *options.sources],
        "disable_auto_complete_config": (
            options.disable_auto_complete_config or options.strict_model_config
        ),
        "stream_window": Window(options.stream_window_count, options.stream_window_bytes),
        "rate_limit_resource": [_resource(text) for text in options.rate_limit_resource],
        "response_cache_bytes": _cache_size(options.cache_config),
        "backend_config": _backend_config(options.backend_config),
        "metrics_config": _metrics_config(options.metrics_config),
        "trace_config": _trace_config(options.trace_config),
    }
    settings = Settings(**{field.name: values[field.name] for field in fields(Settings)})
    _check(settings)
    return settings


def idle_flag_warnings(settings: Settings) -> Iterator[str]:
    """For flags that work, but not beside the others that were given."""
    polls = settings.model_control_mode == "poll"
    if not polls and settings.repository_poll_secs != Settings().repository_poll_secs:
        yield "--repository-poll-secs has no effect without --model-control-mode=poll"
    if settings.rate_limit_resource and settings.rate_limit == "off":
        yield "--rate-limit-resource has no effect without --rate-limit=execution_count"
    if settings.metrics_config and not settings.allow_metrics:
        yield "--metrics-config has no effect with --allow-metrics=false"
    mode = settings.trace_config.get("", {}).get("mode", "triton").lower()
    for other in settings.trace_config.keys() - {"", mode}:
        yield f"--trace-config {other},... has no effect without --trace-config mode={other}"
    levels = settings.trace_config.get("", {}).get("level", "")
    if mode == "opentelemetry" and "TENSORS" in levels.upper():
        yield "--trace-config level=TENSORS adds nothing to OpenTelemetry spans"


def _check(settings: Settings) -> None:
    if not settings.model_repository:
        raise invalid("a SOURCE or --model-repository is required: give your models' folder")
    check_control_settings(settings)
    if "*" in settings.load_model and len(settings.load_model) > 1:
        raise invalid("--load-model=* loads every model, so it must be the only --load-model")
    if settings.model_control_mode == "poll" and not settings.repository_poll_secs:
        raise invalid("--repository-poll-secs must be more than 0")
    if settings.exit_delay_secs and settings.exit_delay_secs >= settings.exit_timeout_secs:
        raise invalid("--exit-delay-secs must be less than --exit-timeout-secs, which includes it")


def _scoped(flag: str, form: str, texts: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    for text in texts:
        if not (match := _SCOPED_SETTING.fullmatch(text)):
            raise invalid(f"{flag} takes {form}, not {text!r}")
        yield match[1] or "", match[2], match[3]


def _backend_config(texts: Iterable[str]) -> dict[str, dict[str, str]]:
    config: dict[str, dict[str, str]] = {}
    for backend, key, value in _scoped("--backend-config", "[BACKEND,]KEY=VALUE", texts):
        config.setdefault(backend, {})[key] = value
    return config


def _metrics_config(texts: Iterable[str]) -> dict[str, str]:
    return {
        f"{scope},{key}" if scope else key: value
        for scope, key, value in _scoped("--metrics-config", "KEY=VALUE", texts)
    }


def _trace_config(texts: Iterable[str]) -> dict[str, dict[str, str]]:
    config: dict[str, dict[str, str]] = {}
    for mode, key, value in _scoped("--trace-config", "[MODE,]KEY=VALUE", texts):
        settings = config.setdefault(mode.lower(), {})
        if key == "resource":
            name, equals, value = value.partition("=")
            if not (name and equals):
                raise invalid("--trace-config takes a resource as opentelemetry,resource=KEY=VALUE")
            key = f"resource.{name}"
        elif key == "level" and key in settings:
            value = f"{settings[key]},{value}"
        settings[key] = value
    return config


def _cache_size(texts: Iterable[str]) -> int:
    size = 0
    for cache, key, value in _scoped("--cache-config", "local,size=BYTES", texts):
        if cache not in ("local", ""):
            raise invalid(f"--cache-config: there is no {cache!r} cache; use local,size=BYTES")
        if not (cache and key == "size" and value.isdecimal()):
            raise invalid(f"--cache-config takes local,size=BYTES, not {cache},{key}={value}")
        size = int(value)
    return size


def _resource(text: str) -> ResourceLimit:
    if not (match := _RESOURCE.fullmatch(text)):
        raise invalid(f"--rate-limit-resource takes NAME:COUNT or NAME:COUNT:DEVICE, not {text!r}")
    return ResourceLimit(match[1], int(match[2]), int(match[3]) if match[3] else None)
