"""Request parameters: the reserved ones, the model's own, and those forwarded from headers."""

import argparse
import re
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any

from tritoncore.errors import invalid
from tritoncore.messages import InferRequest

MAX_PARAMETERS = 1024
_UINT64_END = 1 << 64
_INT64_MIN = -(1 << 63)
# Each frontend reads these for itself; no model sees them.
_FRONTEND_SWITCHES = frozenset({"binary_data_output", "triton_enable_empty_final_response"})


def apply_parameters(request: InferRequest, parameters: Mapping[str, Any]) -> None:
    """Moves the reserved parameters into the request's fields, and keeps the rest for the model."""
    check_parameter_count(parameters)
    for name, value in parameters.items():
        if value is None:
            pass  # JSON's null stands for a parameter that is left out.
        elif name == "sequence_id":
            is_text = type(value) is str
            request.sequence_id = value if is_text else whole_number(name, value, or_string=True)
        elif name == "sequence_start":
            request.sequence_start = switch(name, value)
        elif name == "sequence_end":
            request.sequence_end = switch(name, value)
        elif name == "priority":
            request.priority = whole_number(name, value)
        elif name == "timeout":
            request.timeout_us = whole_number(name, value)
        elif name in _FRONTEND_SWITCHES:
            switch(name, value)
        elif name.startswith("triton_"):
            raise invalid(f"parameter {name!r:.80} uses the reserved prefix 'triton_'; rename it")
        else:
            request.parameters[name] = scalar(name, value)


def scalar(name: str, value: Any) -> Any:
    kind = type(value)
    if kind in (str, bool, float) or (kind is int and _INT64_MIN <= value < _UINT64_END):
        return value
    raise invalid(
        f"parameter {name!r:.80} must be a string, a boolean or a 64-bit number, not {brief(value)}"
    )


def check_parameter_count(parameters: Sized) -> None:
    if len(parameters) > MAX_PARAMETERS:
        raise invalid(
            f"the request has {len(parameters)} parameters; the limit is {MAX_PARAMETERS}"
        )


def switch(name: str, value: object) -> bool:
    if type(value) is not bool:
        raise invalid(f"parameter '{name}' must be true or false, not {brief(value)}")
    return value


def whole_number(name: str, value: object, or_string: bool = False) -> int:
    if type(value) is not int or not 0 <= value < _UINT64_END:
        kind = "a string or a whole number" if or_string else "a whole number"
        raise invalid(f"parameter '{name}' must be {kind}, 0 or more, not {brief(value)}")
    return value


def brief(value: object) -> str:
    """A client's value in a few words, however large it is."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "an array"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | bytes):
        return repr(value[:60])
    return "null" if value is None else f"{value!r:.60}"


def header_pattern(text: str) -> re.Pattern[str] | None:
    """The argparse type of `--*-header-forward-pattern`. As in Triton, `(?-i)` makes case count."""
    if not text:
        return None
    exact = text.removeprefix("(?-i)")
    try:
        return re.compile(exact, re.IGNORECASE if exact == text else 0)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def forward_headers(
    request: InferRequest,
    headers: Iterable[tuple[str, str]],
    pattern: re.Pattern[str],
    secret: Collection[str] = (),
) -> None:
    """Adds the matching headers to the model's parameters, except those that carry keys.

    Call it after `apply_parameters`, so that a header set by a gateway beats the client's value.
    """
    for name, value in headers:
        if pattern.search(name) and name.lower() not in secret:
            request.parameters[name] = value
