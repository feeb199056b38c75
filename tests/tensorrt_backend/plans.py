"""The TensorRT double's environment, and plans for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.devices.serving import Session
from tests.devices.standin import Driver, cached_folder, compile_library, libraries

DOUBLE = Path(__file__).parent / "double"
VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}
ONE_GPU = "instance_group { gpus: 0 }"
GRAPHS = "optimization { cuda { graphs: true } }"


def rows(count, width=3):
    return np.arange(1, count * width + 1, dtype=np.float32).reshape(count, width)


class TensorRtSession(Session):
    def load_plan(self, content, *config, filename="model.plan"):
        groups = [] if any("instance_group" in line for line in config) else [ONE_GPU]
        return self.load('backend: "tensorrt"', *groups, *config, files={filename: content})

    def doubles(self, name, values):
        np.testing.assert_array_equal(self.infer(name, X=values)["Y"], 2 * values, strict=True)


def real_bindings(major):
    """The real Python bindings (1 MB, fetched once), with empty libraries under them."""
    if major == 10 and sys.version_info >= (3, 14):
        pytest.skip("TensorRT 10 has no bindings for this Python")

    def fill(folder):
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            compile_library(DOUBLE / "libraries.c", folder / f"lib{name}.so.{major}")
        package = f"tensorrt-cu13-bindings=={VERSIONS[major]}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, package], check=True)

    return cached_folder(f"tensorrt-{VERSIONS[major]}-{sys.implementation.cache_tag}", fill)


def double_variables(folder, major=11, driver=()):
    """They put the double in TensorRT's place, on the machine's driver unless given its folder."""

    def before(name, *paths):
        return os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))

    bindings = real_bindings(major)
    return {
        "PYTHONPATH": before("PYTHONPATH", DOUBLE, bindings),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", driver, bindings),
        "XDG_CACHE_HOME": str(Path(folder, "cache")),
    }


def driver_with_tensorrt(folder, major=11, **variables):
    return Driver(folder, **double_variables(folder, major, libraries()), **variables)


def plan(op="double", shape=(-1, 3), profiles=((1, 4, 8),), type="FLOAT", format="LINEAR", **more):
    """Y = op(X). A profile is its least, best and most size on each variable axis."""
    tensor = {"type": type, "shape": shape, "format": format}
    output = {**tensor, "op": op, "of": "X", "shape": [-1] if op == "positives" else shape}
    bounds = [
        {"X": [[limit if size == -1 else size for size in shape] for limit in profile]}
        for profile in profiles
    ]
    return json.dumps(
        {"inputs": {"X": tensor}, "outputs": {"Y": output}, "profiles": bounds, **more}
    )


def stateful_plan(width=3):
    """Y is a copy of the state WAS, and the next state, NOW, is twice X."""
    tensor = {"type": "FLOAT", "shape": [-1, width]}
    bounds = [[rows, width] for rows in (1, 4, 8)]
    return json.dumps(
        {
            "inputs": {"X": tensor, "WAS": tensor},
            "outputs": {
                "Y": {**tensor, "op": "copy", "of": "WAS"},
                "NOW": {**tensor, "op": "double", "of": "X"},
            },
            "profiles": [{"X": bounds, "WAS": bounds}],
        }
    )


def reshaping_plan():
    """Y is X in the shape that the shape tensor TO gives, and WAS is the shape of X."""
    sizes = {"type": "INT64", "shape": [2], "shape_tensor": True}
    values = {"type": "FLOAT", "shape": [-1, -1]}
    bounds = [[1, 1], [2, 2], [8, 8]]
    return json.dumps(
        {
            "inputs": {"X": values, "TO": sizes},
            "outputs": {
                "Y": {**values, "op": "reshape", "of": "X", "to": "TO"},
                "WAS": {**sizes, "op": "shape", "of": "X"},
            },
            "profiles": [{"X": bounds, "TO": bounds}],
        }
    )


def onnx_graph(shape=("rows", 3), operator="Add"):
    """Y = X + X."""
    from onnx import TensorProto, helper

    given, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in "XY")
    graph = helper.make_graph(
        [helper.make_node(operator, ["X", "X"], ["Y"])], "g", [given], [result]
    )
    opset = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opset, ir_version=8).SerializeToString()
