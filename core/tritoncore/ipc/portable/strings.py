"""BYTES tensors of many elements, which would hold up the server's loop if they were in a message.

They cross as one array of bytes instead, which the server converts on a thread. That is done in
slices, between which the loop can have the GIL.
"""

from __future__ import annotations

import marshal
import time
from typing import Any

import numpy as np
import numpy.typing as npt

from . import wire

MOST_INLINE = 16_384
"""Elements."""
_SLICE = 4096


def join(strings: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    frames = []
    for first in range(0, strings.size, _SLICE):
        frames.append(wire.frame(strings.flat[first : first + _SLICE].tolist()))
        time.sleep(0)
    return np.frombuffer(b"".join(frames), np.uint8)


def split(joined: npt.NDArray[np.uint8], shape: tuple[int, ...]) -> npt.NDArray[Any]:
    strings = np.empty(shape, object)
    flat, data, position = strings.reshape(-1), joined.data, 0
    for first in range(0, flat.size, _SLICE):
        start = position + wire.HEADER.size
        position = start + wire.HEADER.unpack_from(data, position)[0]
        flat[first : first + _SLICE] = np.array(marshal.loads(data[start:position]), object)
        time.sleep(0)
    return strings
