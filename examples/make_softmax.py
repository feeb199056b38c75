"""Writes the quick start's ONNX model. The result is committed; this needs `pip install onnx`."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

SHAPE = ["batch", "classes"]

graph = helper.make_graph(
    [helper.make_node("Softmax", ["logits"], ["probabilities"], axis=-1)],
    "softmax",
    [helper.make_tensor_value_info("logits", TensorProto.FLOAT, SHAPE)],
    [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, SHAPE)],
)
model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
onnx.save(model, Path(__file__).parent / "quickstart/softmax/1/model.onnx")
