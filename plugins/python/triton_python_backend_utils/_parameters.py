"""The parameters of a request or a response."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Union

import numpy as np

from ._errors import TritonModelException, printable

Parameters = dict[str, Union[bool, int, float, str]]


def checked(parameters: Mapping[str, object] | str) -> Parameters:
    """A copy that holds only the plain types that every frontend can write."""
    try:
        given = json.loads(parameters) if isinstance(parameters, str) else parameters
    except ValueError as error:
        raise TritonModelException(f"parameters that are text must be JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise TritonModelException(f"parameters must be a dict, not {type(given).__name__}")
    result: Parameters = {}
    for key, value in given.items():
        if not isinstance(key, str):
            raise TritonModelException(f"the parameter name {key!r} is not a string")
        result[printable(key)] = _plain(
            key, value.item() if isinstance(value, np.generic) else value
        )
    return result


def as_json(parameters: Parameters | None) -> str:
    return json.dumps(parameters, ensure_ascii=False, separators=(",", ":")) if parameters else "{}"


def _plain(key: str, value: object) -> bool | int | float | str:
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter '{key}' does not fit in 64 bits")
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return printable(value)
    raise TritonModelException(
        f"parameter '{key}' is {type(value).__name__}; use a bool, int, float or str"
    )
