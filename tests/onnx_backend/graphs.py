"""Small ONNX models, written in ONNX's text format."""

import onnx
from onnx import parser


def parse(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> {text}')


def graph(text):
    """`files` for write_model."""
    return {"model.onnx": parse(text).SerializeToString()}


def with_external_weights(text, path):
    model = parse(text)
    for weight in model.graph.initializer:
        weight.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name)
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def large(text="g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }"):
    """A file of 2 MB."""
    model = parse(text)
    model.doc_string = " " * (2 << 20)
    return model.SerializeToString()
