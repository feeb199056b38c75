"""Reads an ONNX file's inputs and outputs, stepping over its nodes and weights.

A session would be far slower to open, could need a GPU, and reports a scalar and a tensor of
unknown rank alike. The numbers below are the field numbers of onnx.proto.
"""

import mmap
from collections import defaultdict
from dataclasses import dataclass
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

# Those that the protocol has no datatype for.
_OTHER_ELEMENTS = {
    14: "complex64",
    15: "complex128",
    17: "FP8 (float8e4m3fn)",
    18: "FP8 (float8e4m3fnuz)",
    19: "FP8 (float8e5m2)",
    20: "FP8 (float8e5m2fnuz)",
    21: "uint4",
    22: "int4",
    23: "FP4 (float4e2m1)",
    24: "FP8 (float8e8m0)",
}
_UNTYPED = "of an unknown type"
_CONTAINERS = {4: "a sequence", 5: "a map", 8: "a sparse tensor"}

Content: TypeAlias = mmap.mmap | bytes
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
    kind: str = _UNTYPED
    """What it is, if it has no dtype: "a sequence"."""

    @property
    def is_untyped(self) -> bool:
        return self.kind == _UNTYPED


@dataclass(frozen=True)
class Graph:
    inputs: list[Value]
    initializers: list[Value]
    """Weights that are also listed as inputs, so that a caller may override them."""
    outputs: list[Value]


def parse_graph(content: Content) -> Graph:
    """Like all the functions here, it raises ValueError unless given an ONNX protobuf."""
    graph = _main_graph(content)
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


def has_external_weights(content: Content) -> bool:
    """Among the main graph's dense initializers."""
    return any(tensor.numbers.get(14) for tensor in _main_graph(content).children(5))


def nodes_mention(content: Content, *words: bytes) -> bool:
    """In the nodes, their subgraphs, the sparse initializers or the functions."""
    graph = _main_graph(content)
    spans = graph.spans[1], graph.spans[15], _Message(content, 0, len(content)).spans[25]
    return any(
        content.find(word, each[0][0], each[-1][1]) >= 0 for each in spans if each for word in words
    )


def _main_graph(content: Content) -> "_Message":
    graph = _Message(content, 0, len(content)).child(7)
    if graph is None:
        raise ValueError("it holds no graph")
    return graph


class _Message:
    """One protobuf message, as the places of its fields in the file."""

    def __init__(self, data: Content, start: int, end: int) -> None:
        self._data = data
        self._position, self._end = start, end
        self.spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.numbers: dict[int, int] = {}
        while self._position < end:
            field, wire_type = divmod(self._varint(), 8)
            if wire_type == 0:
                self.numbers[field] = self._varint()
            elif wire_type == 2:
                length = self._varint()
                self.spans[field].append((self._position, self._position + length))
                self._position += length
            elif wire_type in (1, 5):
                self._position += 8 if wire_type == 1 else 4
            else:
                raise ValueError("it is not a protobuf")
        if self._position > end:
            raise ValueError("it is cut short")

    def children(self, field: int) -> list["_Message"]:
        return [_Message(self._data, *span) for span in self.spans[field]]

    def child(self, field: int) -> "_Message | None":
        return next(iter(self.children(field)), None)

    def text(self, field: int) -> str:
        return "".join(self._data[start:end].decode() for start, end in self.spans[field][-1:])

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
        names = [name for field, name in _CONTAINERS.items() if kind and kind.spans[field]]
        return Value(info.text(1), None, None, optional is not None, (*names, _UNTYPED)[0])
    shape, element = tensor.child(2), tensor.numbers.get(1, 0)
    return Value(
        info.text(1),
        DTYPE_BY_NUMBER.get(element),
        None if shape is None else tuple(map(_dimension, shape.children(1))),
        optional is not None,
        f"a tensor of {_OTHER_ELEMENTS[element]}" if element in _OTHER_ELEMENTS else _UNTYPED,
    )


def _dimension(dimension: _Message) -> Dimension:
    size = dimension.numbers.get(1)
    # Some exporters write -1, which arrives here unsigned.
    return size if size is not None and size < 2**63 else dimension.text(2) or None
