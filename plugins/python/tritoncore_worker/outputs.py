"""Packs a model's responses, and warns about outputs that contradict its config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton_python_backend_utils import InferenceResponse, Logger, Tensor
from triton_python_backend_utils._datatypes import NAMES

from .arena import Outbound
from .codec import failure, pack_tensors
from .wire import Message

_REMEMBERED_SHAPES = 4096


class OutputPacker:
    def __init__(self, config: dict[str, Any], arena: Outbound) -> None:
        self._arena = arena
        batch = [-1] if config.get("max_batch_size") else []
        # With `reshape`, the config's dims are the client's view and these are the model's.
        self._declared = {
            output["name"]: (
                output["data_type"],
                batch
                + (output["reshape"].get("shape", []) if "reshape" in output else output["dims"]),
            )
            for output in config.get("output", [])
        }
        self._states = {
            state["output_name"] for state in config.get("sequence_batching", {}).get("state", [])
        }
        self._checked: set[tuple[str, int, tuple[int, ...]]] = set()
        self._warned: set[str] = set()

    def pack(
        self, response: InferenceResponse, wanted: Sequence[str], stay_on_gpu: bool
    ) -> Message:
        if response._error is not None:
            return failure(response._error.message(), response._error.code())
        tensors = []
        for tensor in response._tensors:
            if (tensor._name, tensor._type, tensor._data.shape) not in self._checked:
                self._check(tensor)
            if tensor._name in wanted or not wanted:
                tensors.append(tensor)
        return pack_tensors(tensors, self._arena, stay_on_gpu), response._parameters, None

    def _check(self, tensor: Tensor) -> None:
        if len(self._checked) >= _REMEMBERED_SHAPES:
            self._checked.clear()
        name = tensor._name
        self._checked.add((name, tensor._type, tensor._data.shape))
        if name in self._warned or len(self._warned) >= _REMEMBERED_SHAPES:
            return
        if problem := self._contradiction(tensor):
            self._warned.add(name)
            Logger.log_warn(f"output '{name}' {problem}")

    def _contradiction(self, tensor: Tensor) -> str:
        if tensor._name not in self._declared:
            known = tensor._name in self._states or not self._declared
            return "" if known else "is not in the config, so it is dropped"
        datatype, dims = self._declared[tensor._name]
        shape = tensor.shape()
        fits = len(shape) == len(dims) and all(d in (-1, size) for d, size in zip(dims, shape))
        if fits and NAMES[tensor._type] == datatype:
            return ""
        return f"is {NAMES[tensor._type]} {shape}, but the config says {datatype} {dims}"
