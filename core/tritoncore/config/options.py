"""Per-model settings beyond Triton's: the parameters named `tritoncore.*`, as typed fields.

The server's own are `ModelOptions`. A backend declares its own in a class of the same form.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar, get_type_hints

from tritoncore.config.problems import config_error
from tritoncore.config.schema import ModelConfig
from tritoncore.settings import Settings

PREFIX = "tritoncore."
_SWITCHES = {"true": True, "1": True, "false": False, "0": False, "on": True, "off": False}
TRAFFIC = f"{PREFIX}traffic"

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """How a field is read from its parameter's text: `Annotated[int, Option.whole_number(1)]`."""

    takes: str
    """Completes "it takes ...", in the error for a bad value."""
    parse: Callable[[str], Any]
    """May raise ValueError or KeyError."""
    accepts: Callable[[Any], bool] = lambda value: True

    @staticmethod
    def whole_number(least: int) -> "Option":
        return Option(f"a whole number, {least} or more", int, lambda value: value >= least)

    @staticmethod
    def seconds() -> "Option":
        return Option("a number of seconds above 0", float, lambda value: 0 < value < math.inf)

    @staticmethod
    def switch() -> "Option":
        return Option("true or false", lambda text: _SWITCHES[text.lower()])

    def read(self, config: ModelConfig, key: str) -> Any:
        text = config.parameters[key].string_value
        try:
            if self.accepts(value := self.parse(text)):
                return value
        except (ValueError, KeyError):
            pass
        message = f"'{key}' cannot be {text!r}"
        raise config_error(("parameters", key), message, f"it takes {self.takes}")


def split_names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _split_pairs(text: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in split_names(text))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _split_shares(text: str) -> tuple[tuple[int, float], ...]:
    pairs = (each.split(":") for each in split_names(text))
    return tuple((int(version), float(share.removesuffix("%"))) for version, share in pairs)


def _are_percentages(shares: tuple[tuple[int, float], ...]) -> bool:
    values = dict(shares).values()
    # Thirds are written 33.33.
    return len(values) == len(shares) and abs(sum(values) - 100) < 0.11 and min(values) >= 0


_SHARES = Option(
    'VERSION:PERCENT pairs that add up to 100, such as "1:90,2:10"', _split_shares, _are_percentages
)
PROCESSES = ("shared", "own", "server")
_PROCESS = Option("shared, own or server", str.lower, PROCESSES.__contains__)
_MILLISECONDS = Option("a number of milliseconds above 0", float, lambda value: 0 < value < 1e9)
_PAD_VALUES = Option("INPUT=VALUE pairs, with commas between", _split_pairs, bool)
_CUT_OUTPUTS = Option("OUTPUT or OUTPUT=INPUT, with commas between", _split_pairs)
_TENSOR_NAMES = Option("tensor names, with commas between", split_names, bool)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    staged_batches: Annotated[int | None, Option.whole_number(0)] = None
    """None for twice the number of instances."""
    max_unfinished_requests: Annotated[int, Option.whole_number(1)] = 0
    """0 for no limit."""
    execute_timeout_secs: Annotated[float, Option.seconds()] = 0
    """0 for none."""
    unload_before_reload: Annotated[bool, Option.switch()] = False
    retry_singly: Annotated[bool, Option.switch()] = False
    tune: Annotated[bool, Option.switch()] = True
    latency_target_ms: Annotated[float, _MILLISECONDS] = 0
    """0 for none."""
    pad: Annotated[Mapping[str, str], _PAD_VALUES] = field(default_factory=dict)
    cut_back: Annotated[Mapping[str, str], _CUT_OUTPUTS] = field(default_factory=dict)
    """The input whose length each output follows; empty for the first that is padded."""
    split_requests: Annotated[bool, Option.switch()] = False
    traffic: Annotated[tuple[tuple[int, float], ...], _SHARES] = ()
    """Each version, with its percentage of the requests that name none."""
    any_rank: Annotated[tuple[str, ...], _TENSOR_NAMES] = ()
    process: Annotated[str, _PROCESS] = ""
    """Empty for the backend's default."""
    memory_limit_bytes: Annotated[int, Option.whole_number(1)] = 0
    """0 for none."""
    stop_timeout_secs: Annotated[float, Option.seconds()] = 10

    @staticmethod
    def read(config: ModelConfig, settings: Settings) -> "ModelOptions":
        """What the model does not set comes from the server's settings."""
        return read_options(
            ModelOptions,
            config,
            staged_batches=settings.staged_batches,
            execute_timeout_secs=settings.execute_timeout_secs,
        )


def is_tuned(config: ModelConfig, options: ModelOptions) -> bool:
    """A lone preferred size of `max_batch_size` is the default that Triton fills in."""
    batching = config.dynamic_batching
    return (
        options.tune
        and config.HasField("dynamic_batching")
        and config.max_batch_size > 1
        and not batching.max_queue_delay_microseconds
        and set(batching.preferred_batch_size) <= {config.max_batch_size}
        # Its `execute` may return long before its work is done.
        and not config.model_transaction_policy.decoupled
    )


def traffic_of(config: ModelConfig) -> dict[int, float]:
    return dict(_SHARES.read(config, TRAFFIC)) if TRAFFIC in config.parameters else {}


def declared_options(options: type) -> dict[str, Option]:
    """By the name of the field, which is its parameter's without the prefix."""
    return {
        name: note
        for name, hint in get_type_hints(options, include_extras=True).items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Option)
    }


def read_options(options: type[T], config: ModelConfig, /, **others: Any) -> T:
    """Makes the dataclass from the config's parameters. `others` fill fields that those do not."""
    given = {
        name: option.read(config, PREFIX + name)
        for name, option in declared_options(options).items()
        if PREFIX + name in config.parameters
    }
    return options(**(others | given))
