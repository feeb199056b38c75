"""Reads an ONNX file's inputs and outputs, stepping over its nodes and weights.

A session would be far slower to open, could need a GPU, and reports a scalar and a tensor of
unknown rank alike. The numbers below are the field numbers of onnx.proto.
"""

import mmap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tritoncore.backend import DTYPES

# By the name that a session gives the type: its number in TensorProto.DataType, and its dtype.
ELEMENT_TYPES = {
    "float": (1, DTYPES["FP32"]),
    "uint8": (2, DTYPES["UINT8"]),
    "int8": (3, DTYPES["INT8"]),
    "uint16": (4, DTYPES["UINT16"]),
    "int16": (5, DTYPES["INT16"]),
    "int32": (6, DTYPES["INT32"]),
    "int64": (7, DTYPES["INT64"]),
    "string": (8, DTYPES["BYTES"]),
    "bool": (9, DTYPES["BOOL"]),
    "float16": (10, DTYPES["FP16"]),
    "double": (11, DTYPES["FP64"]),
    "uint32": (12, DTYPES["UINT32"]),
    "uint64": (13, DTYPES["UINT64"]),
    "bfloat16": (16, DTYPES["BF16"]),
}
DTYPE_BY_NUMBER = dict(ELEMENT_TYPES.values())
NUMBER_BY_DTYPE = {dtype: number for number, dtype in ELEMENT_TYPES.values()}

Dimension: TypeAlias = int | str | None
"""A size, a name for a size that varies, or None for one that varies and has no name."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype[np.generic] | None
    """None for what the protocol cannot carry: sequences, maps, complex numbers and the like."""
    shape: tuple[Dimension, ...] | None
    """None when even the rank is unknown."""
    optional: bool = False


@dataclass(frozen=True)
class Graph:
    inputs: list[Value]
    initializers: list[Value]
    """Weights that are also listed as inputs, so that a caller may override them."""
    outputs: list[Value]


def read_graph(path: Path) -> Graph:
    """Raises ValueError if the file is not an ONNX protobuf."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        graph = _Message(data, 0, len(data)).child(7)
        if graph is None:
            raise ValueError("it holds no graph")
        tensors = graph.children(5) + [
            values for sparse in graph.children(15) for values in sparse.children(1)
        ]
        weights = {tensor.text(8) for tensor in tensors}
        inputs = [_value(info) for info in graph.children(11)]
        return Graph(
            inputs=[value for value in inputs if value.name not in weights],
            initializers=[value for value in inputs if value.name in weights],
            outputs=[_value(info) for info in graph.children(12)],
        )


class _Message:
    """One protobuf message, as the places of its fields in the file."""

    def __init__(self, data: mmap.mmap, start: int, end: int) -> None:
        self._data = data
        self._position, self._end = start, end
        self._spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.numbers: dict[int, int] = {}
        while self._position < end:
            field, wire_type = divmod(self._varint(), 8)
            if wire_type == 0:
                self.numbers[field] = self._varint()
            elif wire_type == 2:
                length = self._varint()
                self._spans[field].append((self._position, self._position + length))
                self._position += length
            elif wire_type in (1, 5):
                self._position += 8 if wire_type == 1 else 4
            else:
                raise ValueError("it is not a protobuf")
        if self._position > end:
            raise ValueError("it is cut short")

    def children(self, field: int) -> list["_Message"]:
        return [_Message(self._data, *span) for span in self._spans[field]]

    def child(self, field: int) -> "_Message | None":
        return next(iter(self.children(field)), None)

    def text(self, field: int) -> str:
        return "".join(self._data[start:end].decode() for start, end in self._spans[field][-1:])

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if self._position >= self._end:
                break
            byte = self._data[self._position]
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("it is cut short")


def _value(info: _Message) -> Value:
    kind = info.child(2)
    optional = kind and kind.child(9)
    if optional:
        kind = optional.child(1)
    tensor = kind and kind.child(1)
    if tensor is None:
        return Value(info.text(1), None, None, optional is not None)
    shape = tensor.child(2)
    return Value(
        info.text(1),
        DTYPE_BY_NUMBER.get(tensor.numbers.get(1, 0)),
        None if shape is None else tuple(map(_dimension, shape.children(1))),
        optional is not None,
    )


def _dimension(dimension: _Message) -> Dimension:
    size = dimension.numbers.get(1)
    # Some exporters write -1, which arrives here unsigned.
    return size if size is not None and size < 2**63 else dimension.text(2) or None
