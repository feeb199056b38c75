"""What a session is opened from. No session may depend on a file once it is open.

ONNX Runtime would map external weights, so that writing to them changes or crashes a loaded model,
and it refuses those behind some links. So it is handed their content, which it copies.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from tritoncore_onnx import edits
from tritoncore_onnx.graph import Content, Graph, has_external_weights, nodes_mention, parse_graph
from tritoncore_onnx.options import invalid

Stamp: TypeAlias = tuple[tuple[int, int], ...]

_LARGEST_PROTOBUF = 2**31 - 1


@dataclass
class ModelFile:
    path: Path
    edited: bytes | None = None
    weights: dict[str, Path] = field(default_factory=dict)
    """External files, by the location that the graph gives."""
    maps_weights: bool = False
    """Whether subgraphs have more external weights than a model's own bytes can hold."""

    def graph(self) -> Graph:
        """Raises ValueError if the file is not an ONNX protobuf."""
        if self.edited:
            return parse_graph(self.edited)
        with _mapped(self.path) as content:
            return parse_graph(content)

    def stamp(self) -> Stamp:
        """The size and the time of each file."""
        statuses = (path.stat() for path in (self.path, *self.weights.values()))
        return tuple((status.st_size, status.st_mtime_ns) for status in statuses)

    @contextmanager
    def source(self, session_options: Any) -> Iterator[Path | bytes]:
        """Valid while the session is being opened."""
        with ExitStack() as stack:
            if self.weights:
                contents = [stack.enter_context(_mapped(path)) for path in self.weights.values()]
                session_options.add_external_initializers_from_files_in_memory(
                    list(self.weights), contents, list(map(len, contents))
                )
            yield self.edited or self.path


def read_model_file(path: Path) -> ModelFile:
    file = ModelFile(path)
    # Whatever is not an ONNX protobuf is left for ONNX Runtime to read or to refuse.
    with suppress(ValueError, edits.DecodeError), _mapped(path) as content:
        if has_external_weights(content) or nodes_mention(content, *edits.MARKS, b"location"):
            _prepare(file, edits.Model.FromString(content[:]))
    return file


def _prepare(file: ModelFile, model: Any) -> None:
    is_edited = edits.serve_probabilities(model) | edits.use_built_in_locale(model)
    nested = [tensor for tensor in edits.nested_tensors(model) if tensor.data_location]
    for tensor in [*model.graph.initializer, *nested]:
        if tensor.data_location:
            location = _details(tensor).get("location", "")
            file.weights[location] = _locate_weights(file.path, location)
    spans = [_span(file, tensor) for tensor in nested]
    file.maps_weights = model.ByteSize() + sum(each[2] + 16 for each in spans) > _LARGEST_PROTOBUF
    if file.maps_weights:
        return
    # ONNX Runtime takes from memory only the main graph's initializers.
    for tensor, (path, offset, length) in zip(nested, spans, strict=True):
        with _mapped(path) as content:
            tensor.raw_data = content[offset : offset + length]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    if is_edited or nested:
        file.edited = model.SerializeToString()


def _details(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _span(file: ModelFile, tensor: Any) -> tuple[Path, int, int]:
    details = _details(tensor)
    path, offset = file.weights[details.get("location", "")], int(details.get("offset", 0))
    return path, offset, int(details.get("length", path.stat().st_size - offset))


def _locate_weights(model: Path, location: str) -> Path:
    """The graph may not name a file outside its folder. A link in the folder may lead anywhere."""
    relative = PurePosixPath(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        raise invalid(f"{model.name} names the weights {location!r}, which are outside its folder")
    path = model.parent / relative
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise invalid(f"{model.name} needs the weights file {path}, which cannot be read")
    return path


@contextmanager
def _mapped(path: Path) -> Iterator[Content]:
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
