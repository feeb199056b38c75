"""Packs a model's responses, and warns about outputs that contradict its config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton_python_backend_utils import InferenceResponse, Logger, Tensor
from triton_python_backend_utils._datatypes import NAMES
from tritoncore.ipc.portable.arena import Outbound
from tritoncore.ipc.portable.wire import Message

from .codec import failure, pack_tensors
from .devices import Staying

_MOST_WARNINGS = 4096


class _Declared:
    """An output's datatype and dims in the config."""

    def __init__(self, datatype: str, dims: list[int]) -> None:
        self._text = f"{datatype} {dims}"
        self._type = next((number for number, name in NAMES.items() if name == datatype), None)
        self._rank = len(dims)
        self._fixed = [(axis, size) for axis, size in enumerate(dims) if size != -1]

    def contradiction(self, tensor: Tensor) -> str:
        shape = tensor._data.shape
        if tensor._type == self._type and len(shape) == self._rank:
            for axis, size in self._fixed:
                if shape[axis] != size:
                    break
            else:
                return ""
        return f"is {NAMES[tensor._type]} {list(shape)}, but the config says {self._text}"


class OutputPacker:
    def __init__(self, config: dict[str, Any], arena: Outbound) -> None:
        self._arena = arena
        batch = [-1] if config.get("max_batch_size") else []
        # With `reshape`, the config's dims are the client's view and these are the model's.
        self._declared = {
            output["name"]: _Declared(
                output["data_type"],
                batch
                + (output["reshape"].get("shape", []) if "reshape" in output else output["dims"]),
            )
            for output in config.get("output", [])
        }
        self._states = {
            state["output_name"] for state in config.get("sequence_batching", {}).get("state", [])
        }
        self._warned: set[str] = set()

    def pack(
        self, response: InferenceResponse, wanted: Sequence[str], stay_on_gpu: Staying
    ) -> Message:
        if response._error is not None:
            return failure(response._error.message(), response._error.code())
        tensors = []
        for tensor in response._tensors:
            name = tensor._name
            if declared := self._declared.get(name):
                if problem := declared.contradiction(tensor):
                    self._warn_once(name, problem)
            elif self._declared and name not in self._states:
                self._warn_once(name, "is not in the config, so it is dropped")
            if name in wanted or not wanted:
                tensors.append(tensor)
        return pack_tensors(tensors, self._arena, stay_on_gpu), response._parameters, None

    def _warn_once(self, name: str, problem: str) -> None:
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            Logger.log_warn(f"output '{name}' {problem}")
