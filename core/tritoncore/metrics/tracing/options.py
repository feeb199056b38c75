"""Trace settings, as `--trace-config` and the trace extension give them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tritoncore.errors import invalid

_LEVELS = {"TENSORS": "TENSORS"} | dict.fromkeys(["TIMESTAMPS", "MIN", "MAX"], "TIMESTAMPS")
_LOWEST = {"trace_rate": 0, "trace_count": -1, "log_frequency": 0}
_FLAG_SETTINGS = {
    "": ("level", "rate", "count", "mode"),
    "triton": ("file", "log-frequency"),
    "opentelemetry": (
        "url",
        "resource",
        "bsp_max_queue_size",
        "bsp_schedule_delay",
        "bsp_max_export_batch_size",
    ),
}


@dataclass(frozen=True, slots=True)
class Sampling:
    """The settings that can change while the server runs, under the extension's names."""

    trace_level: tuple[str, ...] = ()
    trace_rate: int = 1000
    trace_count: int = -1
    log_frequency: int = 0


@dataclass(frozen=True, slots=True)
class TraceOptions:
    mode: str
    file: str
    opentelemetry: Mapping[str, str]
    """A resource attribute's key here is "resource." and its name."""
    sampling: Sampling

    def check(self, sampling: Sampling) -> None:
        """Refuses settings that turn tracing on and yet could never give a trace."""
        if self.mode != "triton" or not sampling.trace_level:
            return
        if not self.file:
            raise invalid(
                "traces have nowhere to go: start the server with "
                "--trace-config triton,file=PATH or --trace-config mode=opentelemetry"
            )
        if not sampling.trace_rate:
            raise invalid("the trace rate must be at least 1, unless the mode is opentelemetry")


def parse_options(config: Mapping[str, Mapping[str, str]]) -> TraceOptions:
    common, triton = config.get("", {}), config.get("triton", {})
    chosen = common.get("mode", "").lower() or "triton"
    for mode in (chosen, *config):
        if mode not in _FLAG_SETTINGS:
            raise invalid(f"--trace-config has no mode {mode!r}; use triton or opentelemetry")
        for name in config.get(mode, ()):
            if name.partition(".")[0] not in _FLAG_SETTINGS[mode]:
                raise invalid(
                    f"--trace-config has no {mode or 'global'} setting {name!r}; "
                    f"it has {', '.join(_FLAG_SETTINGS[mode])}"
                )
    given = {
        "trace_level": common["level"].split(",") if "level" in common else None,
        "trace_rate": common.get("rate"),
        "trace_count": common.get("count"),
        "log_frequency": triton.get("log-frequency"),
    }
    sampling = Sampling(
        **{name: parse_setting(name, value) for name, value in given.items() if value is not None}
    )
    return TraceOptions(chosen, triton.get("file", ""), config.get("opentelemetry", {}), sampling)


def parse_setting(name: str, value: object) -> Any:
    """The value for the field of `Sampling` that has this name. None, which clears it, stays."""
    if name != "trace_level" and name not in _LOWEST:
        raise invalid(
            f"there is no trace setting {name!r:.80}; use trace_level, {', '.join(_LOWEST)}"
        )
    if value is None:
        return None
    if name == "trace_level":
        return _parse_levels(value if isinstance(value, list) else [value])
    try:
        if type(value) in (str, int) and _LOWEST[name] <= (number := int(str(value))) < 2**63:
            return number
    except ValueError:
        pass
    raise invalid(f"{name} must be a whole number of at least {_LOWEST[name]}, not {value!r:.80}")


def _parse_levels(values: list[object]) -> tuple[str, ...]:
    names = {str(value).upper() for value in values}
    if names == {"OFF"}:
        return ()
    if not names <= _LEVELS.keys():
        raise invalid(
            f"trace_level must be OFF alone, or TIMESTAMPS, TENSORS or both, not {values!r:.80}"
        )
    return tuple(sorted({_LEVELS[name] for name in names}, reverse=True))
