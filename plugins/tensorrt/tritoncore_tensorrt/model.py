"""One version of a model: its engines, one for each GPU, and its config."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tritoncore.backend import (
    CONFIG_DTYPES,
    Code,
    InstanceContext,
    ModelConfig,
    ModelContext,
    ServingError,
    TensorSpec,
    complete_config,
)
from tritoncore.backend.cuda import Stream, first_gpu, gpu_info, on_device
from tritoncore_tensorrt.builder import engine_from_onnx
from tritoncore_tensorrt.context import Context
from tritoncore_tensorrt.engine import Binding, Engine
from tritoncore_tensorrt.library import Library
from tritoncore_tensorrt.options import build_options, check_supported, invalid
from tritoncore_tensorrt.profiles import select

PLAN_FILENAME = "model.plan"
_CONFIG_TYPES = {dtype: number for number, dtype in CONFIG_DTYPES.items()}


class _EngineKey(NamedTuple):
    """Instances on one GPU with one file share an engine."""

    device_id: int
    file: Path


class Model:
    def __init__(self, model: ModelContext) -> None:
        check_supported(model)
        self._model = model
        self._library: Library = model.backend.state
        # Read before the config is completed, so that every GPU builds the same network.
        self._build_options = build_options(model)
        self._lock = threading.Lock()
        self._engines: dict[_EngineKey, Engine] = {}
        self._users: Counter[_EngineKey] = Counter()

    def complete_config(self) -> None:
        """Reads the plan where the first instance will run, which then need not load it again."""
        model, config = self._model, self._model.config
        gpu = first_gpu(model)
        filename = config.cc_model_filenames.get(gpu.compute_capability)
        file = model.directory / (filename or config.default_model_filename or PLAN_FILENAME)
        engine = self._load(_EngineKey(gpu.ordinal, file))

        _mark_shape_tensors(config.input, engine.inputs, "input", model.auto_complete)
        _mark_shape_tensors(config.output, engine.outputs, "output", model.auto_complete)
        limit = min(
            max(
                engine.batch_limit(profile, unbatched_inputs(config)) or 0
                for profile in select(engine.profiles, names)
            )
            for names in [list(group.profile) for group in config.instance_group] or [[]]
        )
        rows = fixed_rows(engine)
        if model.auto_complete and not config.HasField("max_batch_size"):
            ranks = {each.name: len(each.shape) for each in engine.inputs}
            if rows and any(0 < len(t.dims) == ranks.get(t.name, 0) - 1 for t in config.input):
                config.max_batch_size = rows
        batches = bool(rows and config.max_batch_size)
        listed = {tensor.name: tensor for tensor in config.input}
        complete_config(
            config,
            inputs=[_spec(each, batches, listed.get(each.name)) for each in engine.inputs],
            outputs=[_spec(each, batches) for each in engine.outputs],
            can_batch=model.auto_complete and not config.max_batch_size and _can_batch(engine),
            default_max_batch_size=limit,
            auto_complete=model.auto_complete,
        )
        # Triton does so even for a config that is complete, with this backend alone.
        has_scheduler = config.WhichOneof("scheduling_choice")
        if model.auto_complete and config.max_batch_size > 1 and not has_scheduler:
            config.dynamic_batching.SetInParent()

    @contextmanager
    def engine_for(self, instance: InstanceContext) -> Iterator[Engine]:
        assert instance.device_id is not None
        key = _EngineKey(instance.device_id, instance.model_file)
        with self._lock:
            engine = self._engines.get(key) or self._load(key)
            self._users[key] += 1
        try:
            yield engine
        finally:
            with self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    self._engines.pop(key).close()

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()

    def _load(self, key: _EngineKey) -> Engine:
        file = key.file
        if file.name == PLAN_FILENAME and not file.exists():
            file = file.with_name("model.onnx")
        if not file.is_file():
            raise ServingError(
                f"there is no file {key.file}; a TensorRT model needs a plan, or a model.onnx "
                "to build one from",
                Code.NOT_FOUND,
            )
        with on_device(key.device_id):
            self._library.start()
            if file.suffix != ".onnx":
                engine = Engine(self._library, file.read_bytes(), file, key.device_id)
            else:
                gpu = gpu_info(key.device_id)
                engine = engine_from_onnx(
                    self._library, file, gpu, self._build_options, self._model.logger
                )
        self._engines[key] = engine
        return engine


def unbatched_inputs(config: ModelConfig) -> set[str]:
    """The inputs whose first axis is not the batch, even in a model that batches."""
    ragged = {tensor.name for tensor in config.input if tensor.allow_ragged_batch}
    return ragged.union(*(rule.target_name for rule in config.batch_input))


def fixed_rows(engine: Engine) -> int:
    """The first size that all of a plan's tensors have, if it is fixed; otherwise 0."""
    tensors = engine.inputs + engine.outputs
    sizes = {each.shape[0] if each.shape and not each.is_shape_tensor else 0 for each in tensors}
    return max(sizes.pop(), 0) if len(sizes) == 1 else 0


def _can_batch(engine: Engine) -> bool:
    """Whether all tensors share a variable first size. One that depends on the data does not."""
    if any(each.shape[:1] != (-1,) for each in engine.inputs + engine.outputs):
        return False
    profile = engine.profiles[0]
    rows = engine.batch_limit(profile, ()) or 1
    shapes = {name: (rows, *bounds.max[1:]) for name, bounds in profile.bounds.items()}
    with (
        on_device(engine.device_id),
        Stream(engine.device_id) as stream,
        # It is never run, so it needs no working memory.
        closing(Context(engine, profile, stream)) as context,
    ):
        try:
            outputs = context.resolve(shapes)
        except ServingError:
            return False
    return all(shape and shape[0] == rows for shape in outputs.values())


def _spec(binding: Binding, has_fixed_batch: bool, listed: Any = None) -> TensorSpec:
    """A config may say -1 for a fixed size, as in Triton. The profile then checks each request."""
    shape = [-1, *binding.shape[1:]] if has_fixed_batch else list(binding.shape)
    if listed is not None and not (listed.HasField("reshape") or binding.is_shape_tensor):
        for axis, size in zip(reversed(range(len(shape))), reversed(listed.dims), strict=False):
            if size == -1:
                shape[axis] = -1
    return TensorSpec(binding.name, _CONFIG_TYPES[binding.dtype], tuple(shape))


def _mark_shape_tensors(listed: Any, bindings: list[Binding], kind: str, may_add: bool) -> None:
    """Makes `is_shape_tensor` agree with the plan, or raises."""
    in_plan = {binding.name: binding.is_shape_tensor for binding in bindings}
    if may_add and not listed and any(in_plan.values()):
        for name in in_plan:
            listed.add(name=name)
    names = {tensor.name for tensor in listed}
    if may_add and kind == "input":
        for name in sorted(name for name in in_plan.keys() - names if in_plan[name]):
            listed.add(name=name)
    for tensor in listed:
        expected = in_plan.get(tensor.name, tensor.is_shape_tensor)
        if may_add and expected:
            tensor.is_shape_tensor = True
        elif tensor.is_shape_tensor != expected:
            raise invalid(
                f"{kind} '{tensor.name}' is {'a' if expected else 'not a'} shape tensor in the "
                f"plan; set is_shape_tensor: {str(expected).lower()}"
            )
