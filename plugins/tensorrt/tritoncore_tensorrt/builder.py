"""Builds a plan from an ONNX file, and keeps it for the next load."""

import fcntl
import hashlib
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tritoncore.backend import Code, ServingError
from tritoncore.backend.cuda import Gpu
from tritoncore_tensorrt.engine import Engine
from tritoncore_tensorrt.library import Library
from tritoncore_tensorrt.options import SHAPE_PARAMETERS, BuildOptions, Shape, invalid

_building: dict[str, threading.Lock] = {}


def engine_from_onnx(
    library: Library, source: Path, gpu: Gpu, options: BuildOptions, logger: logging.Logger
) -> Engine:
    """The GPU must be current."""
    cached = library.cache_directory / f"{_cache_key(library, source, gpu, options)}.plan"
    if engine := _from_cache(library, cached, gpu, logger):
        return engine
    was_cached = cached.is_file()
    with _sole_builder(gpu, library.cache_directory):
        # The build that this one waited for may have been of the same plan.
        if not was_cached and (engine := _from_cache(library, cached, gpu, logger)):
            return engine
        plan = _build_and_store(library, source, gpu, options, cached, logger)
    return Engine(library, plan, source, gpu.ordinal)


def _from_cache(library: Library, cached: Path, gpu: Gpu, logger: logging.Logger) -> Engine | None:
    if cached.is_file():
        try:
            return Engine(library, cached.read_bytes(), cached, gpu.ordinal)
        except (OSError, ServingError) as error:
            logger.warning("the cached plan is unusable, and will be built again: %s", error)
    return None


@contextmanager
def _sole_builder(gpu: Gpu, folder: Path) -> Iterator[None]:
    """Builders that share a GPU spoil each other's timings, and so pick slower kernels."""
    with _building.setdefault(gpu.uuid, threading.Lock()), ExitStack() as stack:
        with suppress(OSError):  # Storing the plan reports a folder that cannot be written.
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / f"{gpu.uuid}.lock").open("a")), fcntl.LOCK_EX)
        yield


def _build_and_store(
    library: Library,
    source: Path,
    gpu: Gpu,
    options: BuildOptions,
    cached: Path,
    logger: logging.Logger,
) -> Any:
    logger.info("building a plan from %s for the %s; this can take minutes", source, gpu.name)
    started = time.monotonic()
    plan = _build(library, source, options)
    logger.info("built the plan in %.0f s", time.monotonic() - started)
    try:
        _store(cached, plan)
    except OSError as error:
        logger.warning(
            "the plan cannot be cached (%s); set --backend-config=tensorrt,plan-cache-directory",
            error,
        )
    return plan


def _cache_key(library: Library, source: Path, gpu: Gpu, options: BuildOptions) -> str:
    # Any file beside the graph may hold its weights.
    files = {
        str(path.relative_to(source.parent)): _digest(path)
        for path in sorted(source.parent.rglob("*"))
        if path.is_file() and path.suffix != ".plan"
    }
    plugins = [_digest(Path(path)) if Path(path).is_file() else path for path in library.plugins]
    machine = (gpu.name, gpu.compute_capability, library.trt.__version__)
    return hashlib.sha256(
        repr((source.name, files, plugins, machine, options)).encode()
    ).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _store(path: Path, plan: Any) -> None:
    """Servers may share the folder, so a plan appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(plan)
        partial.replace(path)


def _build(library: Library, source: Path, options: BuildOptions) -> Any:
    trt = library.trt
    # TensorRT 11 takes precision from the graph alone.
    typed_by_graph = not hasattr(trt.BuilderFlag, "FP16")
    if typed_by_graph and options.precision != "FP32":
        raise invalid(
            f"TensorRT {trt.__version__} has no precision_mode {options.precision}; "
            "convert the ONNX graph to that precision instead"
        )
    builder = library.create("Builder")
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if typed_by_graph else 0
    network = builder.create_network(flags)
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(source)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise library.failure(f"TensorRT cannot read {source} ({reasons})", Code.INVALID_ARGUMENT)

    config = builder.create_builder_config()
    if options.precision != "FP32":
        config.set_flag(getattr(trt.BuilderFlag, options.precision))
    if options.workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    names = [tensor.name for tensor in inputs]
    for parameter, shapes in zip(SHAPE_PARAMETERS, options.shapes, strict=True):
        if unknown := sorted(shapes.keys() - names):
            raise invalid(f"parameter '{parameter}' names {unknown}, but the inputs are {names}")
    if dynamic := [each for each in inputs if each.is_shape_tensor or -1 in tuple(each.shape)]:
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            bounds = _bounds(tensor, options)
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *bounds)
            else:
                profile.set_shape(tensor.name, *map(trt.Dims, bounds))
        if config.add_optimization_profile(profile) < 0:
            raise library.failure("TensorRT refused the shapes", Code.INVALID_ARGUMENT)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure(f"TensorRT could not build a plan from {source}")
    return plan


def _bounds(tensor: Any, options: BuildOptions) -> tuple[Shape, Shape, Shape]:
    """By default a variable size runs from 1 to its maximum, and the plan is tuned for that."""
    name, shape = tensor.name, tuple(tensor.shape)
    least, best, most = (shapes.get(name) for shapes in options.shapes)
    if most is None:
        if tensor.is_shape_tensor or -1 in shape[1:]:
            raise invalid(
                f"input '{name}' has variable sizes ({list(shape)}), so building a plan needs its "
                f"largest in the parameter 'max_shapes', written like '{name}:8x128'"
            )
        most = (options.max_batch_size, *shape[1:])
    if tensor.is_shape_tensor:
        shape = (-1,) * len(most)
    least = least or tuple(1 if size == -1 else size for size in shape)
    best = best or most
    if not len(shape) == len(least) == len(best) == len(most) or not all(
        low <= middle <= high and (size == -1 or low == size == high)
        for size, low, middle, high in zip(shape, least, best, most, strict=True)
    ):
        raise invalid(
            f"input '{name}' has the shape {list(shape)}, which cannot range from {list(least)} "
            f"through {list(best)} to {list(most)}; check {', '.join(SHAPE_PARAMETERS)}"
        )
    return least, best, most
