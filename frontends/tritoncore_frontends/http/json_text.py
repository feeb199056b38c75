"""Reads a client's JSON: by orjson, and by the standard library for what orjson refuses."""

import json
import re
from typing import Any

import numpy as np
import orjson

from tritoncore.errors import invalid
from tritoncore_frontends.common.parameters import brief

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


def read_object(text: bytes, max_depth: int) -> dict[str, Any]:
    if text.count(b"[") + text.count(b"{") > max_depth:
        _check_depth(text, max_depth)
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        # The error holds a copy of the whole text.
        problem = str(error)
    else:
        return _as_object(document)

    try:
        if (encoding := json.detect_encoding(text)) != "utf-8":
            # Windows tools write a byte order mark, or UTF-16.
            text = text.decode(encoding).encode()
            _check_depth(text, max_depth)
        elif b"NaN" not in text and b"Infinity" not in text:
            raise ValueError(problem)
        document = json.loads(text.decode())
        if _SURROGATE_ESCAPE.search(text):
            # Half of a surrogate pair is not text, and nothing further on could encode it.
            json.dumps(document, ensure_ascii=False).encode()
    except ValueError as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    return _as_object(document)


def _as_object(document: object) -> dict[str, Any]:
    if type(document) is not dict:
        raise invalid(f"the request must be a JSON object, not {brief(document)}")
    return document


def _check_depth(text: bytes, max_depth: int) -> None:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    steps = _STEPS[marks]
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > max_depth:
        raise invalid(
            f"the request's JSON is nested deeper than the limit of {max_depth} levels "
            "(--http-max-json-depth)"
        )
