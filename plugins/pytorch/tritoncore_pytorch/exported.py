"""A `torch.export` program, which says enough about itself to be served without a config."""

import json
import logging
import re
import threading
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tritoncore.backend import ModelContext, TensorSpec, complete_config
from tritoncore_pytorch.options import invalid
from tritoncore_pytorch.program import Declared, Program, Size, output_names
from tritoncore_pytorch.signature import (
    check_batch_limit,
    check_inputs,
    input_name,
    match_inputs,
)
from tritoncore_pytorch.tensors import config_type
from tritoncore_pytorch.trees import match_outputs, output_name, paths_in

# A bound above this comes from an operator's index type, not from whoever exported the model.
_LARGEST_CHOSEN_BATCH = 4096
_TRAINING_ARGUMENTS = {"train": False, "training": False, "dropout_p": 0.0}
# torch's deserialiser keeps its state in a global.
_loading = threading.Lock()


class Exported(Program):
    def __init__(self, model: ModelContext, program: ExportedProgram, device: Any) -> None:
        if device:
            program = move_to_device_pass(program, device)
        self._interface = interface = Interface(model, program)
        self._in_spec = program.call_spec.in_spec
        self.input_device = device or interface.saved_device
        self.inputs, self.is_pure = interface.inputs, interface.is_pure
        self.module = self._module = program.module()
        if _leave_training_mode(self._module):
            model.logger.warning("it was exported in training mode, and runs as if after eval()")

    def __call__(self, inputs: dict[str, Any], /) -> dict[str, Any]:
        interface = self._interface
        check_inputs(interface.inputs, inputs)
        flat = list(interface.flat_inputs)
        for name, place in interface.input_places.items():
            flat[place] = inputs[name].item() if flat[place] is int else inputs[name]
        arguments, keywords = self._in_spec.unflatten(flat)
        try:
            results = pytree.tree_leaves(self._module(*arguments, **keywords))
        except AssertionError as error:
            raise invalid(f"the inputs' shapes do not suit the model: {error}") from None
        return {name: results[place] for name, place in interface.output_places.items()}


class Interface:
    """A program's tensors, under the config's names and, for those that it lacks, their own."""

    def __init__(self, model: ModelContext, program: ExportedProgram) -> None:
        config, graph = model.config, program.graph
        ranges = {str(symbol): each for symbol, each in program.range_constraints.items()}
        given = zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)  # noqa: B905
        taken = [node.meta.get("val") for node, spec in given if spec.kind == InputKind.USER_INPUT]
        returned = zip(graph.output_node().args[0], program.graph_signature.output_specs)  # noqa: B905
        made = [
            node.meta["val"] if isinstance(node, torch.fx.Node) else node
            for node, spec in returned
            if spec.kind == OutputKind.USER_OUTPUT
        ]
        tensors = [value for value in taken if isinstance(value, torch.Tensor)]
        self.is_pure = not _writes_to_itself(program)
        self.saved_device = tensors[0].device if tensors else torch.device("cpu")
        self.flat_inputs = [int if isinstance(v, torch.SymInt) else v for v in taken]
        """The arguments that were exported as constants keep their values."""

        places = [n for n, v in enumerate(taken) if isinstance(v, torch.Tensor | torch.SymInt)]
        every = paths_in(pytree.treespec_dumps(program.call_spec.in_spec))
        paths, signature = [every[n] for n in places], program.module_call_graph[0].signature
        arguments = (signature and signature.forward_arg_names) or []
        matched = match_inputs(config, paths, arguments)
        for index in sorted(set(range(len(paths))) - set(matched.values())):
            matched[input_name(paths[index], index, arguments)] = index
        self.input_places = {name: places[index] for name, index in matched.items()}
        self.inputs = {name: _declare(taken[n], ranges) for name, n in self.input_places.items()}

        places = [n for n, value in enumerate(made) if not isinstance(value, str | None)]
        every = paths_in(pytree.treespec_dumps(program.call_spec.out_spec))
        paths = [every[n] for n in places]
        has_keys = any(isinstance(key, str) for path in paths for key in path)
        matched = match_outputs(output_names(config), paths, by_order=not has_keys)
        if not config.output:
            matched |= {
                output_name(path, index): index
                for index, path in enumerate(paths)
                if index not in matched.values()
            }
        self.output_places = {name: places[index] for name, index in matched.items()}
        self.outputs = {name: _declare(made[n], ranges) for name, n in self.output_places.items()}

    def complete(self, model: ModelContext) -> None:
        batch = _batch_axis([*self.inputs.values(), *self.outputs.values()])
        limit = batch.most if batch and batch.most else 0
        if not 0 < limit <= _LARGEST_CHOSEN_BATCH or not model.default_max_batch_size:
            limit = model.default_max_batch_size
        complete_config(
            model.config,
            inputs=_specs(self.inputs),
            outputs=_specs(self.outputs),
            can_batch=batch is not None,
            default_max_batch_size=limit,
            auto_complete=model.auto_complete,
        )
        check_batch_limit(model.config, self.inputs)
        # Two batches on half of the CPUs each get more done than one on all of them.
        groups = model.config.instance_group
        if self.is_pure and model.backend.cpu_budget > 1:
            for group in groups or [groups.add(name=model.config.name)]:
                is_auto = group.kind == group.KIND_AUTO and not torch.cuda.is_available()
                if (is_auto or group.kind == group.KIND_CPU) and not group.count:
                    group.count = 2


def _specs(declared: Mapping[str, Declared]) -> list[TensorSpec]:
    return [TensorSpec(n, config_type(n, each.dtype), each.shape) for n, each in declared.items()]


def _declare(value: Any, ranges: Mapping[str, Any]) -> Declared:
    if isinstance(value, torch.Tensor):
        return Declared(value.dtype, [_size(size, ranges) for size in value.shape])
    if isinstance(value, bool | torch.SymBool):
        return Declared(torch.bool, ())
    return Declared(torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64, ())


def _size(size: Any, ranges: Mapping[str, Any]) -> Size:
    if isinstance(size, int):
        return Size(size, size)
    if (bounds := ranges.get(str(size))) is None:
        return Size(symbol=str(size))
    least, most = (int(each) if each.is_Integer else None for each in (bounds.lower, bounds.upper))
    return Size.variable(least or 0, most, str(size))


def _batch_axis(tensors: Sequence[Declared]) -> Size | None:
    """One variable size, from 1 up, that is the first of every tensor and part of no other."""
    firsts = {tensor.sizes[0] if tensor.sizes else Size() for tensor in tensors}
    first = firsts.pop()
    others = [size.symbol for tensor in tensors for size in tensor.sizes[1:]]
    if firsts or not first.symbol.isidentifier() or first.least:
        return None
    return None if any(first.symbol in re.findall(r"\w+", each) for each in others) else first


def _writes_to_itself(program: ExportedProgram) -> bool:
    """Whether an operator writes to a weight or a buffer, or to a view of one."""
    signature, placeholders = program.graph_signature, program.graph.find_nodes(op="placeholder")
    own = {node for node in placeholders if node.name not in signature.user_inputs}
    for node in program.graph.nodes:
        if node.op != "call_function" or own.isdisjoint(node.all_input_nodes):
            continue
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return True  # There is no telling what its inner graphs do.
        schema = getattr(node.target, "_schema", None)
        if schema is None:
            own.add(node)  # It picks one of several views.
        elif node.all_input_nodes[0] in own or schema.name.partition("::")[0] != "aten":
            if schema.is_mutable:
                return True
            if any(result.alias_info for result in schema.returns):
                own.add(node)
    return bool(signature.buffers_to_mutate)


def _leave_training_mode(module: Any) -> bool:
    """Export writes `self.training` into each operator's arguments, where `eval()` cannot reach."""
    changed = False
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "") != "aten":
            continue
        names = [argument.name for argument in node.target._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if given.get("running_mean", "") is None or given.get("p") == 0:
            continue  # It does the same in either mode.
        for name, value in _TRAINING_ARGUMENTS.items():
            if given.get(name):
                changed = True
                if name in node.kwargs:
                    node.update_kwarg(name, value)
                else:
                    node.update_arg(names.index(name), value)
    if changed:
        module.recompile()
    return changed


def load(path: Path) -> ExportedProgram:
    # torch logs why a load failed, and raises an error that says only to look at the log.
    causes: list[BaseException | None] = []

    def note_cause(record: logging.LogRecord) -> bool:
        if record.exc_info:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    with _loading, path.open("rb") as file:
        _stand_in_for_missing_containers(path)
        logger.addFilter(note_cause)
        try:
            return torch.export.load(file)
        except RuntimeError as error:
            cause = causes[0] if causes and causes[0] else error
            while cause.__cause__:
                cause = cause.__cause__
            raise cause from None
        finally:
            logger.removeFilter(note_cause)


def _stand_in_for_missing_containers(path: Path) -> None:
    """So that a model that returns a Hugging Face output is served without that library."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("/models/model.json"))
        calls = json.loads(archive.read(name))["graph_module"]["module_call_graph"]
    signature = calls[0]["signature"]
    nodes = [json.loads(signature[key])[1] for key in ("in_spec", "out_spec")]
    for node in nodes:
        nodes += node["children_spec"]
        if node["type"] and node["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(node["type"])


def _register_stand_in(name: str) -> None:
    class StandIn:
        def __init__(self, children: Any, context: Any) -> None:
            self.parts = list(children), context

    pytree.register_pytree_node(
        StandIn,
        lambda each: each.parts,
        StandIn,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda each: (
            [(pytree.SequenceKey(n), child) for n, child in enumerate(each.parts[0])],
            each.parts[1],
        ),
    )
