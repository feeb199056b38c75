"""Reads a client's JSON as people really send it: in UTF-16, say, or with a bare NaN."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from tritoncore.errors import invalid
from tritoncore_frontends.common.compression import Buffer

Document = TypeVar("Document")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_as(
    kind: type[Document],
    body: Buffer,
    max_depth: int,
    make_object: Callable[[list[tuple[str, Any]]], Any] | None = None,
) -> Document:
    """No body, or `null`, stands for an empty object."""
    raw = bytes(body)
    try:
        # C clients send their string's terminator too.
        text = raw.decode(json.detect_encoding(raw)).rstrip("\0")
        check_depth(text.encode(), max_depth)
        document = json.loads(text or "null", object_pairs_hook=make_object)
        if _SURROGATE.search(text):
            # Half of a surrogate pair is not text, and nothing further on could encode it.
            json.dumps(document, ensure_ascii=False).encode()
    except ValueError as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    try:
        return msgspec.convert({} if document is None else document, kind)
    except msgspec.ValidationError as error:
        raise invalid(f"the request's JSON has the wrong form: {error!s:.300}") from None


def check_depth(text: bytes, max_depth: int) -> None:
    if text.count(b"[") + text.count(b"{") <= max_depth:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    steps = _STEPS[marks]
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > max_depth:
        raise invalid(
            f"the request's JSON is nested deeper than the limit of {max_depth} levels "
            "(--http-max-json-depth)"
        )
