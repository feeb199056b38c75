"""Between a request's tensors and parameters and Python's values."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from tritoncore.backend import Array, Code, ServingError, Tensor, on_host

Kind = TypeVar("Kind")


def invalid(message: str) -> ServingError:
    return ServingError(message, Code.INVALID_ARGUMENT)


def strings(texts: Iterable[str]) -> Array:
    return np.array([text.encode() for text in texts], object)


def texts_of(tensors: Mapping[str, Tensor], name: str) -> list[str]:
    try:
        return [item.decode() for item in on_host(tensors[name]).flat]
    except UnicodeDecodeError as error:
        raise invalid(f"'{name}' is not UTF-8 text: {error}") from None


def convert(fields: Any, kind: type[Kind], what: str) -> Kind:
    """Numbers and switches may come as text, as they do from forms and forwarded headers."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(f"{what}: {error!s:.300}") from None


def parse_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"{what} is not valid JSON: {error}") from None
