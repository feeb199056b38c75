"""Triton's trace files: a JSON array of records, which share an "id" within one trace."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritoncore.errors import invalid
from tritoncore.metrics.tracing.trace import Trace
from tritoncore.tensors import DATATYPES, Array, on_host

# Formatting holds the GIL, so a large tensor is done in pieces that let the loop run between them.
_ELEMENTS_AT_ONCE = 2048


def _extend(path: Path, trace: Trace, fresh: bool) -> None:
    """The JSON array is complete after each addition, so that a crash loses nothing."""
    text = ",\n".join([json.dumps(record, separators=(",", ":")) for record in _records(trace)])
    # Someone may have collected the file, and taken it away, since the last trace.
    fresh = fresh or not path.exists() or not path.stat().st_size
    with path.open("wb" if fresh else "r+b") as file:
        if not fresh:
            file.seek(-len("]\n"), os.SEEK_END)
        file.write(f"{'[' if fresh else ','}{text}]\n".encode())


class FileSink:
    """With a log frequency or a trace count the files are numbered, and each appears when full."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).absolute()
        if self._path.is_dir() or not os.access(self._path.parent, os.W_OK):
            raise invalid(f"the trace file '{path}' is not a file in a folder that can be written")
        self._part = self._path.with_name(f".{self._path.name}.part")
        self._begun: set[Path] = set()
        self._requests_in_part = self._index = 0

    def write(self, trace: Trace, last: bool) -> None:
        frequency = trace.sampling.log_frequency
        path = self._part if frequency or trace.sampling.trace_count >= 0 else self._path
        _extend(path, trace, fresh=path not in self._begun)
        self._begun.add(path)
        if path is self._part:
            self._requests_in_part += not trace.parent_id
            if last or 0 < frequency <= self._requests_in_part:
                self.close()

    def close(self) -> None:
        if self._part in self._begun:
            self._begun.remove(self._part)
            self._requests_in_part = 0
            self._part.replace(f"{self._path}.{self._index}")
            self._index += 1


def _records(trace: Trace) -> Iterator[dict[str, Any]]:
    head = {
        "id": trace.id,
        "model_name": trace.model_name,
        "model_version": int(trace.model_version),
        "request_id": trace.request_id,
        "parent_id": trace.parent_id,
        "error": trace.error and trace.error.message,
    }
    yield {key: value for key, value in head.items() if value or key == "model_version"}
    if "TIMESTAMPS" in trace.sampling.trace_level:
        timestamps = [{"name": name, "ns": ns} for name, ns in trace.timestamps.items()]
        yield {"id": trace.id, "timestamps": timestamps}
    for activity, name, tensor in trace.tensors:
        described = {
            "name": name,
            "data": _format_values(on_host(tensor)),
            "shape": ",".join(map(str, tensor.shape)),
            "dtype": DATATYPES[tensor.dtype],
        }
        yield {"id": trace.id, "activity": activity, "tensor": described}


def _format_values(array: Array) -> str:
    flat = array.reshape(-1)
    pieces = []
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        values = flat[start : start + _ELEMENTS_AT_ONCE]
        if flat.dtype.hasobject:
            texts = [json.dumps(item.decode(errors="backslashreplace")) for item in values]
        elif flat.dtype.kind == "b":
            texts = [str(int(value)) for value in values]
        else:
            texts = [str(value).removesuffix(".0") for value in values]
        pieces.append(",".join(texts))
    return ",".join(pieces)
