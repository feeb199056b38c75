"""An AOTInductor package: a shared library, which trusts its inputs and holds the GIL.

Its own checks are off by default, and when on they refuse a batch of one. So the types and shapes
that they would check are read from the source that the package carries, and checked here.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tritoncore.backend import ModelContext, ServingError, TensorSpec, complete_config
from tritoncore_pytorch.options import invalid
from tritoncore_pytorch.program import Declared, Program, Size, output_names
from tritoncore_pytorch.signature import (
    check_batch_limit,
    check_inputs,
    input_name,
    match_inputs,
)
from tritoncore_pytorch.tensors import config_type
from tritoncore_pytorch.trees import match_outputs, paths_in

_CHECK = re.compile(r"void check_input_\d+\(.*?ConstantHandle (\w+) =(.*?)^}", re.S | re.M)
_SPEC = r'_spec_ = R"\((.*?)\)";$'


@dataclass(frozen=True)
class _Input(Declared):
    strides: dict[int, int]
    """Those that are fixed, by axis."""


class Package:
    """What can be read of one without running it."""

    def __init__(self, model: ModelContext, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            sources = [name for name in archive.namelist() if name.endswith(".wrapper.cpp")]
            if len(sources) != 1:
                raise invalid(
                    f"{path.name} holds the source of {len(sources)} models; it must hold that of "
                    "one, as torch._inductor.aoti_compile_and_package leaves it"
                )
            source = archive.read(sources[0]).decode()
            about = json.loads(archive.read(sources[0].removesuffix(".cpp") + "_metadata.json"))
        self.name = Path(sources[0]).parent.name
        self.device_type: str = about["AOTI_DEVICE_KEY"]
        flat = list(_declared_inputs(source))

        paths, results = (paths_in(_call_spec(source, side)) for side in ("in", "out"))
        if len(paths) != len(flat):
            # Which of its arguments were constants is not recorded, so only the order is known.
            paths = [(0, index) for index in range(len(flat))]
        config = model.config
        matched = match_inputs(config, paths)
        if missing := set(range(len(paths))) - set(matched.values()):
            index = min(missing)
            raise invalid(f"the config lacks the input '{input_name(paths[index], index, ())}'")
        self.inputs = dict(zip(sorted(matched, key=matched.__getitem__), flat, strict=True))
        has_keys = any(isinstance(key, str) for path in results for key in path)
        self.output_places = match_outputs(output_names(config), results, by_order=not has_keys)

    def complete(self, model: ModelContext) -> None:
        """Checks the config's inputs. The package says nothing of its outputs' types or shapes."""
        config = model.config
        types = {tensor.name: tensor.data_type for tensor in config.output}
        types |= {state.output_name: state.data_type for state in config.sequence_batching.state}
        complete_config(
            config,
            inputs=[
                TensorSpec(n, config_type(n, i.dtype), i.shape) for n, i in self.inputs.items()
            ],
            outputs=[TensorSpec(name, data_type, None) for name, data_type in types.items()],
            can_batch=False,
            default_max_batch_size=0,
            auto_complete=False,
        )
        check_batch_limit(config, self.inputs)
        if self.device_type == "cpu":
            for group in config.instance_group or [config.instance_group.add(name=config.name)]:
                if group.kind == group.KIND_AUTO and not group.gpus:
                    group.kind = group.KIND_CPU


class Compiled(Program):
    def __init__(self, model: ModelContext, path: Path, device: torch.device | None) -> None:
        self._package = package = Package(model, path)
        self.inputs = package.inputs
        self.input_device = device or torch.device(package.device_type)
        if self.input_device.type != package.device_type:
            raise invalid(
                f"{path.name} was compiled for {package.device_type}, but this instance is on "
                f"{device}; change the instance group's kind, or compile it again"
            )
        index = -1 if self.input_device.index is None else self.input_device.index
        # The public loader would also run a C++ compiler, to learn the CPU's instruction sets.
        self._loader = torch._C._aoti.AOTIModelPackageLoader(
            str(path), package.name, False, 1, index
        )

    def __call__(self, inputs: dict[str, Any], /) -> dict[str, Any]:
        package = self._package
        check_inputs(package.inputs, inputs)
        flat = [
            _laid_out(name, inputs[name], each.strides) for name, each in package.inputs.items()
        ]
        results = self._loader.boxed_run(flat)
        return {name: results[place] for name, place in package.output_places.items()}


def _laid_out(name: str, tensor: torch.Tensor, strides: dict[int, int]) -> torch.Tensor:
    """In memory as the example was that it was compiled for."""

    def fits(each: torch.Tensor) -> bool:
        return all(each.size(n) < 2 or each.stride(n) == step for n, step in strides.items())

    if fits(tensor) or not tensor.numel():
        return tensor
    # Moving an axis to the end covers both a transposed matrix and channels_last.
    for axis in [axis for axis, step in strides.items() if step == 1]:
        if fits(moved := tensor.movedim(axis, -1).contiguous().movedim(-1, axis)):
            return moved
    raise ServingError(f"the model was compiled for an input '{name}' that is not contiguous")


def _call_spec(source: str, side: str) -> str:
    match = re.search(rf"\b{side}{_SPEC}", source, re.M)
    if not match:
        raise invalid("this AOTInductor package is of a form that is not known; compile it again")
    return match[1]


def _declared_inputs(source: str) -> Iterator[_Input]:
    for name, checks in _CHECK.findall(source):
        fixed, least, most, strides = (
            {int(match["axis"]): int(match["size"]) for match in re.finditer(pattern, checks)}
            for pattern in (
                r"(?P<size>\d+) != \w+_size\[(?P<axis>\d+)\]",
                r"_size\[(?P<axis>\d+)\] < (?P<size>\d+)",
                r"_size\[(?P<axis>\d+)\] > (?P<size>\d+)",
                r"(?P<size>\d+) != \w+_stride\[(?P<axis>\d+)\]",
            )
        )
        shape = re.search(rf"assert_size_stride\({name}, {{(.*?)}}", source)
        symbols = dict(enumerate(shape[1].split(", "))) if shape else {}
        sizes = [
            Size(fixed[axis], fixed[axis])
            if axis in fixed
            else Size.variable(least.get(axis, 0), most.get(axis), symbols.get(axis, ""))
            for axis in range(max([*fixed, *least, *most, *strides], default=-1) + 1)
        ]
        (dtype,) = re.findall(r"expected_dtype = aoti_torch_dtype_(\w+)", checks)
        yield _Input(getattr(torch, dtype), sizes, strides)
