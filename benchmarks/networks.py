"""The real networks that tuning is measured on, and requests for them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

Inputs = dict[str, Any]
MINILM_INPUTS = "input_ids", "attention_mask", "token_type_ids"
IMAGE_SIDE = 128


def minilm_file() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def texts(lengths: list[int]) -> list[Inputs]:
    chance = np.random.default_rng(0)
    rows = [chance.integers(1000, 30000, (1, length)) for length in lengths]
    return [dict(zip(MINILM_INPUTS, (ids, ids * 0 + 1, ids * 0), strict=True)) for ids in rows]


def log_normal_lengths(count: int) -> list[int]:
    """Their median is 30 tokens, and one in a hundred has about 200."""
    return np.random.default_rng(0).lognormal(3.4, 0.8, count).clip(3, 256).astype(int).tolist()


def images(count: int) -> list[Inputs]:
    chance = np.random.default_rng(0)
    return [{"x": chance.random((1, 3, IMAGE_SIDE, IMAGE_SIDE), np.float32)} for _ in range(count)]


def save_resnet(path: Path) -> None:
    """ResNet-18 with its normalisation folded in. Random weights take as long as trained ones."""
    chance = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def weight(*shape: int) -> str:
        values = chance.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return str(weights[-1].name)

    def convolve(x: str, before: int, after: int, side: int, stride: int) -> str:
        kernel = weight(after, before, side, side)
        return add("Conv", x, kernel, strides=[stride] * 2, pads=[side // 2] * 4)

    x = add("Relu", convolve("x", 3, 64, 7, 2))
    x, before = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for after in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = after // before
        inner = convolve(add("Relu", convolve(x, before, after, 3, stride)), after, after, 3, 1)
        shortcut = x if stride == 1 else convolve(x, before, after, 1, stride)
        x, before = add("Relu", add("Add", inner, shortcut)), after
    y = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), weight(1000, 512), transB=1)

    def port(name: str, *dims: int) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *dims])]

    inputs = port("x", 3, IMAGE_SIDE, IMAGE_SIDE)
    graph = helper.make_graph(nodes, "resnet", inputs, port(y, 1000), weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
