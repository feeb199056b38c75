"""One instance: its threads or its stream, and a batch's way through its program."""

import gc
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch

from tritoncore.backend import (
    CONFIG_DTYPES,
    Batch,
    Code,
    InstanceContext,
    ServingError,
    Tensor,
    on_host,
)
from tritoncore.backend.cuda import Pipeline
from tritoncore_pytorch.files import Format, locate
from tritoncore_pytorch.heap import keep_activations_mapped
from tritoncore_pytorch.model import TorchModel
from tritoncore_pytorch.tensors import GpuTransfers, HostTransfers, check_type, from_python
from tritoncore_pytorch.threads import use_threads
from tritoncore_pytorch.warmup import dims_of, warm_up

# How torch's operators say that their operands do not fit. They all raise RuntimeError.
_BAD_INPUT = re.compile(
    r"must match|cannot be multiplied|is invalid for input of size|out of (range|bounds)"
    r"|[Ee]xpected .*(input|size|shape|dim)|size is too small|can't be greater than actual input"
)


class TorchInstance:
    def __init__(self, instance: InstanceContext, pipeline: Pipeline | None) -> None:
        self._pipeline = pipeline
        model: TorchModel = instance.model.state
        config, self._parameters = instance.model.config, model.parameters
        device = {"CPU": torch.device("cpu"), "MODEL": None}.get(instance.kind)
        if instance.device_id is not None:
            device = torch.device("cuda", instance.device_id)
            torch.cuda.set_device(device)
        path, found = locate(instance.model, instance.model_file)
        self._program = model.open(path, found, device)
        backend = instance.model.backend
        on_cpu = instance.kind == "CPU"
        if on_cpu:
            keep_activations_mapped()
        threads = backend.cpu_budget if on_cpu and self._program.is_pure else instance.threads
        use_threads(threads := model.parameters.threads or threads)
        self._turn: Callable[[], AbstractContextManager[None]] = nullcontext
        if on_cpu and not model.parameters.threads:
            self._turn = partial(backend.state.turn, object(), threads)
        kind = GpuTransfers if instance.kind == "GPU" else HostTransfers
        self._transfers = kind(self._program.input_device)

        batch = [-1] if config.max_batch_size else []
        self._outputs = {
            tensor.name: (CONFIG_DTYPES[tensor.data_type], [*batch, *dims_of(tensor)])
            for tensor in config.output
        } | {
            state.output_name: (CONFIG_DTYPES[state.data_type], [*batch, *state.dims])
            for state in config.sequence_batching.state
        }
        if model.options.warm_up:
            run = partial(self._run, list(self._outputs))
            warm = partial(warm_up, instance.model, self._program, run)
            pipeline.compute(warm) if pipeline else warm()
        log = instance.model.logger
        place = device or "the devices that it was saved on"
        log.info(
            "%s runs %s on %s, with up to %d threads", instance.name, found.value, place, threads
        )
        if found is Format.AOTI and config.platform != "torch_aoti":
            log.warning('write platform: "torch_aoti", or its runs hold up the models in its host')

    def execute(self, requests: Batch) -> None:
        model = partial(self._run, requests.output_names())
        if self._pipeline:
            self._pipeline.run(requests, model)
        else:
            requests.run(model)
        if self._parameters.cleans_cache:
            torch.cuda.empty_cache()

    def close(self) -> None:
        program, module = ref(self._program), self._program.module
        weights = None if module is None else ref(module)
        del self._program, self._transfers, module
        if weights and weights() is not None and program() is None:
            gc.collect()  # Only a cycle is left to hold them. This is slow once torch is imported.
        torch.cuda.empty_cache()

    def _run(self, wanted: Sequence[str], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        transfers, parameters = self._transfers, self._parameters
        with (
            torch.inference_mode(parameters.inference_mode),
            torch.no_grad(),
            torch.jit.optimized_execution(not parameters.unoptimized),
            self._turn(),
            transfers.running(),
        ):
            given = {
                name: on_host(each).ravel().tolist()
                if each.dtype.hasobject
                else transfers.upload(each)
                for name, each in inputs.items()
            }
            try:
                results = self._program(given)
            except ServingError:
                raise
            except Exception as error:
                raise _explain(error, inputs) from None
            tensors = {n: results[n] for n in wanted if isinstance(results[n], torch.Tensor)}
            for name, tensor in tensors.items():
                check_type(name, tensor, self._outputs[name][0])
            outputs = transfers.download(tensors)
        for name in wanted:
            if name not in outputs or not outputs[name].shape:
                outputs[name] = self._shaped(name, outputs.get(name, results[name]))
        return outputs

    def _shaped(self, name: str, value: Any) -> Tensor:
        """Lists and lone values have no shape to speak of, so they take the config's."""
        dtype, dims = self._outputs[name]
        tensor: Tensor = value if hasattr(value, "shape") else from_python(name, value, dtype)
        try:
            return tensor.reshape(dims)
        except ValueError:
            return tensor  # The server says what is wrong with it.


def _explain(error: Exception, inputs: Mapping[str, Tensor]) -> ServingError:
    """TorchScript puts the cause after two tracebacks."""
    text = str(error).strip()
    cause = text.rpartition("\n")[2] if "TorchScript" in text else f"{type(error).__name__}: {text}"
    if not _BAD_INPUT.search(cause):
        return ServingError(f"PyTorch failed: {cause}")
    shapes = ", ".join(f"'{name}' {list(tensor.shape)}" for name, tensor in inputs.items())
    return ServingError(
        f"the model cannot take the inputs {shapes}: {cause}", Code.INVALID_ARGUMENT
    )
