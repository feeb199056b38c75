"""Completes a model's config from its graph, and decides whether its first axis is a batch."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tritoncore.backend import (
    CONFIG_DTYPES,
    DTYPES,
    ModelContext,
    ServingError,
    TensorSpec,
    complete_config,
)
from tritoncore_onnx.files import read_model_file
from tritoncore_onnx.graph import ELEMENT_TYPES, Graph, Value
from tritoncore_onnx.options import ModelOptions, invalid
from tritoncore_onnx.runner import Runner
from tritoncore_onnx.sessions import Session, open_session

_CONFIG_TYPES = {dtype: number for number, dtype in CONFIG_DTYPES.items()}
TRIAL_SECS = 5


def describe(model: ModelContext, path: Path, options: ModelOptions) -> Graph:
    """Completes `model.config`. A session is opened only for what the file leaves unsaid."""
    config = model.config
    session = cache(lambda: open_session(path, options, threads=1))
    file = read_model_file(path)
    if file.maps_weights:
        model.logger.warning("its subgraphs' weights are too large to copy; never write to them")
    try:
        graph = file.graph()
    except ValueError:
        # Either it is in ONNX Runtime's own format, or the session will say what is wrong.
        _refuse_placeholder(path)
        graph = _graph_of(session())
    if not (config.output and all(tensor.dims for tensor in config.output)):
        graph = _with_inferred_outputs(graph, session)
    graph = _servable(graph, model)

    is_open_question = model.auto_complete and not config.HasField("max_batch_size")
    complete_config(
        config,
        inputs=[
            *(_spec(value, optional=value.optional) for value in graph.inputs),
            *(_spec(value, optional=True) for value in graph.initializers),
        ],
        outputs=[_spec(value) for value in graph.outputs],
        can_batch=is_open_question and _can_batch(model, graph, session, options),
        default_max_batch_size=model.default_max_batch_size,
        auto_complete=model.auto_complete,
    )
    takes_strings = any(CONFIG_DTYPES[tensor.data_type].hasobject for tensor in config.input)
    if takes_strings and any(CONFIG_DTYPES[t.data_type] == DTYPES["BF16"] for t in config.output):
        raise invalid(
            "ONNX Runtime's Python API cannot run a model that takes strings and gives BF16; "
            "cast the output to FP32 in the graph"
        )
    return graph


def _refuse_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise invalid(f"{path.name} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise invalid(f"{path.name} is a Git LFS pointer, not a model; run: git lfs pull")


def _graph_of(session: Session) -> Graph:
    def values(arguments: Iterable[Any]) -> list[Value]:
        dtypes = {f"tensor({name})": dtype for name, (_, dtype) in ELEMENT_TYPES.items()}
        return [
            Value(a.name, dtypes.get(a.type), tuple(a.shape) or None, kind=f"a {a.type}")
            for a in arguments
        ]

    return Graph(
        values(session.get_inputs()),
        values(session.get_overridable_initializers()),
        values(session.get_outputs()),
    )


def _with_inferred_outputs(graph: Graph, session: Callable[[], Session]) -> Graph:
    tensors = [value for value in graph.outputs if value.dtype is not None or value.is_untyped]
    vague = {value.name for value in tensors if value.shape is None or None in value.shape}
    if not vague:
        return graph
    try:
        inferred = {value.name: value for value in _graph_of(session()).outputs}
    except ServingError:
        return graph  # It may need a GPU. If it is broken, its instances will say so.
    return replace(
        graph, outputs=[inferred[v.name] if v.name in vague else v for v in graph.outputs]
    )


def _servable(graph: Graph, model: ModelContext) -> Graph:
    listed = {tensor.name for tensor in model.config.output}
    reason = "which the protocol cannot carry"
    for value in graph.inputs:
        if value.dtype is None and not value.optional:
            raise invalid(f"the model's input '{value.name}' is {value.kind}, {reason}")
    outputs = [value for value in graph.outputs if value.dtype is not None]
    for value in graph.outputs:
        if value.dtype is None:
            if value.name in listed or not outputs:
                raise invalid(f"the model's output '{value.name}' is {value.kind}, {reason}")
            if not listed:
                message = "the output '%s' is %s, %s, so it is not served"
                model.logger.warning(message, value.name, value.kind, reason)
    return Graph(
        [value for value in graph.inputs if value.dtype is not None],
        [value for value in graph.initializers if value.dtype is not None],
        outputs,
    )


def _spec(value: Value, *, optional: bool = False) -> TensorSpec:
    assert value.dtype is not None
    sizes = tuple(size if isinstance(size, int) else -1 for size in value.shape or ())
    shape = None if value.shape is None else sizes
    return TensorSpec(value.name, _CONFIG_TYPES[value.dtype], shape, optional)


def _can_batch(
    model: ModelContext, graph: Graph, session: Callable[[], Session], options: ModelOptions
) -> bool:
    listed = {tensor.name for tensor in model.config.output}
    inputs = [value for value in graph.inputs if not value.optional]
    outputs = [value for value in graph.outputs if value.name in listed or not listed]
    shapes = [value.shape or () for value in inputs + outputs]
    if not inputs or any(not shape or isinstance(shape[0], int) for shape in shapes):
        return False
    firsts = [shape[0] for shape in shapes]
    if any(size in firsts for shape in shapes for size in shape[1:] if size is not None):
        return False  # As in a matrix of each row against every other.
    if firsts[0] is not None and len(set(firsts)) == 1:
        return True
    # "unk__7" is what converters call a size that they know nothing about.
    chosen = {name for name in firsts[: len(inputs)] if name and not str(name).startswith("unk__")}
    if len(chosen) > 1:
        return False
    try:
        return _outputs_follow_inputs(Runner(session(), graph, options), inputs, outputs)
    except ServingError as error:
        model.logger.info("not batching, unless max_batch_size is set: a trial failed: %s", error)
        return False


def _outputs_follow_inputs(runner: Runner, inputs: list[Value], outputs: list[Value]) -> bool:
    """Tries two batch sizes, for a graph whose names leave the question open."""

    def blank(value: Value, rows: int) -> Any:
        # 32 survives the strides of most image models.
        rest = [size if isinstance(size, int) else 32 for size in (value.shape or ())[1:]]
        is_text = value.dtype == DTYPES["BYTES"]
        return np.full((rows, *rest), b"0" if is_text else 0, value.dtype)

    names = [value.name for value in outputs]
    # A loop may never end on zeros.
    options = runner.run_options()
    timer = threading.Timer(TRIAL_SECS, setattr, [options, "terminate", True])
    timer.daemon = True
    timer.start()
    try:
        two, three = (
            runner.run({value.name: blank(value, rows) for value in inputs}, names, options)
            for rows in (2, 3)
        )
    finally:
        timer.cancel()
    return all(
        two[name].shape[:1] == (2,) and three[name].shape == (3, *two[name].shape[1:])
        for name in names
    )
