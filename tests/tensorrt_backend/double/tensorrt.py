"""A double of TensorRT, on any CUDA driver. Its plans are the JSON that plans.py writes.

Enums, Dims and the two base classes are the real ones. The rest has the real signatures, and
keeps the rules that TensorRT's manual states; no test here shows that TensorRT behaves so.
"""

import ctypes
import functools
import itertools
import json
import math
import os
import time
from pathlib import Path

import numpy as np
import tensorrt_bindings as real
from signatures import like
from tensorrt_bindings import (  # noqa: F401
    BuilderFlag,
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    ILogger,
    IOutputAllocator,
    Logger,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    __version__,
)

_cuda = ctypes.CDLL("libcuda.so.1")
_LOG = os.open(os.environ.get("STANDIN_LOG", os.devnull), os.O_WRONLY | os.O_APPEND)
_building = set()
_SCRATCH_BYTES = 1000
_POISON = 666


def _driver(function, *arguments):
    return getattr(_cuda, function)(*map(ctypes.c_size_t, arguments))


def _answer(function, *arguments):
    """The number that it gives through its last argument, or -1 if it fails."""
    result = ctypes.c_int()
    return -1 if _driver(function, *arguments, ctypes.addressof(result)) else result.value


@functools.cache
def _kernel(device, name):
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    source = Path(__file__).with_name("kernels.ptx").read_bytes()
    assert not _cuda.cuModuleLoadData(ctypes.byref(module), source)
    assert not _cuda.cuModuleGetFunction(ctypes.byref(kernel), module, name.encode())
    return kernel.value


def _launch(kernel, threads, stream, *arguments):
    values = (ctypes.c_uint64 * len(arguments))(*arguments)
    places = (ctypes.c_void_p * len(arguments))(
        *(ctypes.addressof(values) + 8 * index for index in range(len(arguments)))
    )
    grid = (threads // 256 + 1, 1, 1, 256, 1, 1)
    return _driver("cuLaunchKernel", kernel, *grid, 0, stream, ctypes.addressof(places), 0)


def _note(line):
    os.write(_LOG, f"{line}\n".encode())


def _require(condition, rule):
    if not condition:
        _note(f"violation TensorRT: {rule}")
    assert condition, rule


def _error(logger, message, result=None):
    # Through the real base class, which must be able to find the override.
    real.ILogger.log(logger, ILogger.Severity.ERROR, message)
    return result


class _OnDevice:
    def _claim(self):
        self._device = _answer("cuCtxGetDevice")
        _require(self._device >= 0, "no GPU is current")

    def _check(self):
        _require(_answer("cuCtxGetDevice") == self._device, "another GPU is current")


def init_libnvinfer_plugins(logger, namespace):
    return isinstance(logger, ILogger) and isinstance(namespace, str)


@like(real)
class IPluginRegistry:
    def __init__(self):
        self._libraries = set()

    def load_library(self, path):
        if Path(path).stem in self._libraries:
            return None
        self._libraries.add(Path(path).stem)
        return object()


_global_registry = IPluginRegistry()


def get_plugin_registry():
    return _global_registry


@like(real)
class Runtime(_OnDevice):
    engine_host_code_allowed = False

    def __init__(self, logger):
        self._claim()
        self._logger = logger
        self._registry = IPluginRegistry()

    def get_plugin_registry(self):
        return self._registry

    def deserialize_cuda_engine(self, blob):
        self._check()
        try:
            plan = json.loads(bytes(blob))
        except ValueError:
            return _error(self._logger, "magic tag does not match")
        if plan.get("version", __version__) != __version__:
            return _error(self._logger, f"expecting library version {plan['version']}")
        if plan.get("plugin") not in (
            None,
            *_global_registry._libraries,
            *self._registry._libraries,
        ):
            return _error(self._logger, f"cannot find the plugin {plan['plugin']}")
        if plan.get("host_code") and not self.engine_host_code_allowed:
            return _error(self._logger, "host code is not allowed")
        return ICudaEngine(plan, self._logger)


@like(real)
class ICudaEngine(_OnDevice):
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, plan, logger):
        self._claim()
        self._tensors = {**plan["inputs"], **plan["outputs"]}
        self._plan, self._logger = plan, logger
        self._weights = ctypes.c_size_t()
        _driver("cuMemAlloc_v2", ctypes.addressof(self._weights), 1024)
        self._twice, self._touch = (_kernel(self._device, name) for name in ("twice", "touch"))
        self._slots = itertools.cycle(range(128))
        _note(f"engine {self._device}")
        _note(f"plan {plan.get('label')} {self._device}")
        self.num_io_tensors = len(self._tensors)
        self.num_optimization_profiles = len(plan["profiles"])

    def __del__(self):
        _driver("cuMemFree_v2", self._weights.value)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._plan["inputs"] else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(DataType, self._tensors[name]["type"])

    def get_tensor_shape(self, name):
        return Dims(self._tensors[name]["shape"])

    def get_tensor_format(self, name, profile):
        return getattr(TensorFormat, self._tensors[name].get("format", "LINEAR"))

    def is_shape_inference_io(self, name):
        return self._tensors[name].get("shape_tensor", False)

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def get_tensor_profile_shape(self, name, profile):
        return [Dims(shape) for shape in self._plan["profiles"][profile][name]]

    def get_tensor_profile_values(self, profile, name):
        return self._plan["profiles"][profile][name]

    def create_execution_context(self, strategy):
        self._check()
        return IExecutionContext(self, strategy)


@like(real)
class IExecutionContext(_OnDevice):
    def __init__(self, engine, strategy):
        self._claim()
        self._engine, self._plan, self._logger = engine, engine._plan, engine._logger
        self._profile = 0
        self._slot = next(engine._slots)
        self._has_scratch = strategy != ExecutionContextAllocationStrategy.USER_MANAGED
        inputs = self._plan["inputs"].items()
        self._shapes = {name: tuple(t["shape"]) for name, t in inputs if -1 not in t["shape"]}
        self._addresses, self._allocators = {}, {}
        self._warm = self._captured = False
        _note(f"strategy {strategy.name}")

    def __del__(self):
        self._check()

    def set_device_memory(self, memory, size):
        self._has_scratch = bool(memory) and size >= _SCRATCH_BYTES

    def set_optimization_profile_async(self, profile, stream):
        if profile >= len(self._plan["profiles"]) or profile == self._plan.get("broken_profile"):
            _error(self._logger, "the profile cannot be selected")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = profile
        return True

    def set_input_shape(self, name, shape):
        _require(not self._captured, "a captured context was changed")
        low, _, high = self._plan["profiles"][self._profile].get(name) or [self._shapes[name]] * 3
        if not all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
            return _error(self._logger, "outside the profile", False)
        self._shapes[name], self._warm = tuple(shape), False
        return True

    def set_tensor_address(self, name, address):
        _require(address and address % 256 == 0, "an address is null or unaligned")
        self._addresses[name] = address
        return name in self._engine._tensors

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def infer_shapes(self):
        missing = [name for name in self._plan["inputs"] if name not in self._shapes]
        for name, output in self._plan["outputs"].items():
            if not missing and output["op"] == "shape" and name in self._addresses:
                self._host_values(name)[:] = self._shapes[output["of"]]
            if not missing and output["op"] == "reshape":
                wanted = math.prod(self.get_tensor_shape(name))
                if wanted != math.prod(self._shapes[output["of"]]):
                    _error(self._logger, "reshape changes the volume")
                    raise RuntimeError("infer_shapes failed")
        return missing

    def get_tensor_shape(self, name):
        output = self._plan["outputs"][name]
        if output["op"] == "reshape":
            return Dims(self._host_values(output["to"]).tolist())
        is_fixed = output["op"] in ("positives", "shape")
        return Dims(output["shape"] if is_fixed else self._shapes[output["of"]])

    def execute_async_v3(self, stream):
        self._check()
        _require(stream > 2, "the default stream was used")
        _require(self._has_scratch, "the context has no working memory")
        if _answer("cuStreamIsCapturing", stream) > 0:
            _require(self._warm, "a capture came before the first run with these shapes")
            self._captured = True
            if self._plan.get("uncapturable"):
                _driver("cuStreamSynchronize", stream)
                return _error(self._logger, "not permitted while capturing", False)
        self._warm = True
        _note(f"profile {self._profile}")
        # A run writes to its context's working memory, so two that overlap are a race.
        if not self._captured:
            _launch(self._engine._touch, 1, stream, self._engine._weights.value + 8 * self._slot)
        return not any(self._run(name, stream) for name in self._plan["outputs"])

    def _host_values(self, name):
        (count,) = self._engine._tensors[name]["shape"]
        return np.ctypeslib.as_array((ctypes.c_int64 * count).from_address(self._addresses[name]))

    def _run(self, name, stream):
        output = self._plan["outputs"][name]
        source, shape = self._addresses[output["of"]], self._shapes[output["of"]]
        size = math.prod(shape) * self._engine.get_tensor_dtype(output["of"]).itemsize
        if output["op"] == "shape":
            self._host_values(name)[:] = shape
            return 0
        if output["op"] == "double":
            count = size // 4
            return _launch(self._engine._twice, count, stream, self._addresses[name], source, count)
        if output["op"] == "same":  # A copy, and a kernel for the stand-in to time.
            _launch(self._engine._twice, 1, stream, self._addresses[name], source, 1)
        if output["op"] != "positives":
            return _driver("cuMemcpyDtoDAsync_v2", self._addresses[name], source, size, stream)

        values = np.empty(shape, np.float32)
        _driver("cuMemcpyDtoHAsync_v2", values.ctypes.data, source, size, stream)
        _driver("cuStreamSynchronize", stream)
        if _POISON in values:
            _launch(self._engine._touch, 1, stream, 0)
            return _error(self._logger, "an illegal memory access was encountered", 700)
        self._kept = kept = values[values > 0]
        allocator = self._allocators[name]
        target = allocator.reallocate_output_async(name, 0, size, 1024, stream)
        _require(target % 1024 == 0, "an allocator ignored the alignment")
        allocator.notify_shape(name, Dims(kept.shape))
        return _driver("cuMemcpyHtoDAsync_v2", target, kept.ctypes.data, kept.nbytes, stream)


@like(real)
class ITensor:
    is_shape_tensor = False

    def __init__(self, name, shape):
        self.name, self.shape = name, Dims(shape)


@like(real)
class INetworkDefinition:
    num_inputs = 1

    def get_input(self, index):
        return self._input


@like(real)
class OnnxParser:
    """It reads one graph: an input added to itself."""

    num_errors = 0

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        import onnx

        graph = onnx.load(path).graph
        (node,), (given,) = graph.node, graph.input
        shape = [size.dim_value or -1 for size in given.type.tensor_type.shape.dim]
        self._network._input = ITensor(given.name, shape)
        self._network._output = node.output[0]
        self._operator = node.op_type
        self.num_errors = int(node.op_type != "Add")
        return not self.num_errors

    def get_error(self, index):
        return f"no importer for {self._operator}"


@like(real)
class IOptimizationProfile:
    def set_shape(self, name, low, best, high):
        self._bounds = {name: [list(low), list(best), list(high)]}

    def set_shape_input(self, name, low, best, high):
        self._bounds = {name: [low, best, high]}


@like(real)
class IBuilderConfig:
    def __init__(self):
        self._profiles = []

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._bounds)
        return len(self._profiles) - 1

    def set_flag(self, flag):
        _note(f"flag {flag.name}")

    def set_memory_pool_limit(self, pool, size):
        _note(f"limit {pool.name} {size}")


@like(real)
class Builder(_OnDevice):
    def __init__(self, logger):
        self._claim()

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        self._check()
        _note(f"build {self._device}")
        _require(self._device not in _building, "two builders timed their kernels on one GPU")
        _building.add(self._device)
        time.sleep(0.05)
        _building.remove(self._device)
        name = network._input.name
        tensor = {"type": "FLOAT", "shape": list(network._input.shape)}
        plan = {
            "version": __version__,
            "inputs": {name: tensor},
            "outputs": {network._output: {**tensor, "op": "double", "of": name}},
            "profiles": config._profiles or [{}],
        }
        return memoryview(json.dumps(plan).encode())
