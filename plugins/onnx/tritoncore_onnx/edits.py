"""Changes to a model in memory, which let scikit-learn's default exports be served.

The classes hold only the fields of onnx.proto that are needed. Protobuf carries the others along.
"""

import sys
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

__all__ = [
    "MARKS",
    "DecodeError",
    "Model",
    "nested_tensors",
    "serve_probabilities",
    "use_built_in_locale",
]

MARKS = b"ZipMap", b"StringNormalizer"
"""A model whose nodes mention neither needs no edit."""

_FLOAT = 1
_INT_ATTRIBUTE, _STRING_ATTRIBUTE = 2, 3
_FIRST_CAST_OPSET = 6
# Each field is "name:number:type", with a star if it is repeated.
_SCHEMA = {
    "Model": "graph:7:Graph opset_import:8:Opset* functions:25:Function*",
    "Opset": "domain:1:string version:2:int64",
    "Function": "node:7:Node*",
    "Graph": "node:1:Node* initializer:5:Tensor* input:11:Value* output:12:Value* "
    "value_info:13:Value* sparse_initializer:15:Sparse*",
    "Node": "input:1:string* output:2:string* op_type:4:string attribute:5:Attribute* "
    "domain:7:string",
    "Attribute": "name:1:string i:3:int64 s:4:bytes t:5:Tensor g:6:Graph ints:8:int64* "
    "strings:9:bytes* tensors:10:Tensor* graphs:11:Graph* type:20:int32",
    "Tensor": "raw_data:9:bytes external_data:13:Entry* data_location:14:int32",
    "Sparse": "values:1:Tensor indices:2:Tensor",
    "Entry": "key:1:string value:2:string",
    "Value": "name:1:string type:2:Type",
    "Type": "tensor_type:1:TensorType",
    "TensorType": "elem_type:1:int32 shape:2:Shape",
    "Shape": "dim:1:Dimension*",
    "Dimension": "dim_value:1:int64 dim_param:2:string",
}


def _model_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="onnx-parts.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in (each.split(":") for each in fields.split()):
            label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _SCHEMA:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _model_class()


def serve_probabilities(model: Any) -> bool:
    """Turns each output that a `ZipMap` makes into the tensor that it was made from."""
    graph, is_edited = model.graph, False
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    makers = {name: node for node in graph.node for name in node.output}
    for output in graph.output:
        names = [output.name]
        while (node := makers.get(names[-1])) and node.op_type == "Identity":
            if node.input[0] in names:
                break
            names.append(node.input[0])
        if not (node and node.op_type == "ZipMap"):
            continue
        classes = sum(len(each.ints) + len(each.strings) for each in node.attribute)
        node.op_type, node.domain, is_edited = "Identity", "", True
        del node.attribute[:]
        if min(opsets, default=_FIRST_CAST_OPSET) >= _FIRST_CAST_OPSET:
            node.op_type = "Cast"  # A model that was fitted on doubles gives doubles.
            node.attribute.add(name="to", type=_INT_ATTRIBUTE, i=_FLOAT)
        for value in [value for value in graph.value_info if value.name in names]:
            graph.value_info.remove(value)
        output.ClearField("type")
        tensor = output.type.tensor_type
        tensor.elem_type = _FLOAT
        rows = tensor.shape.dim.add()
        if graph.input and (given := graph.input[0].type.tensor_type.shape.dim):
            rows.dim_param = given[0].dim_param
        tensor.shape.dim.add(dim_value=classes)
    if is_edited and not opsets:
        model.opset_import.add(domain="", version=13)
    return is_edited


def use_built_in_locale(model: Any) -> bool:
    """`StringNormalizer` asks for en_US.UTF-8, which slim images lack. C.UTF-8 has its cases."""
    is_edited = False
    for node in _all_nodes(model) if sys.platform == "linux" else ():
        if node.op_type == "StringNormalizer":
            given = next((each for each in node.attribute if each.name == "locale"), None)
            if given is None or given.s in (b"", b"en_US", b"en_US.UTF-8", b"en_US.utf8"):
                locale = given or node.attribute.add(name="locale", type=_STRING_ATTRIBUTE)
                locale.s, is_edited = b"C.UTF-8", True
    return is_edited


def nested_tensors(model: Any) -> Iterator[Any]:
    """All but the main graph's dense initializers."""
    graphs = [model.graph]
    for attribute in (each for node in _all_nodes(model) for each in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            graphs.append(graph)
            yield from graph.initializer
    for sparse in (each for graph in graphs for each in graph.sparse_initializer):
        yield from (sparse.values, sparse.indices)


def _all_nodes(model: Any) -> Iterator[Any]:
    holders = [model.graph, *model.functions]
    while holders:
        for node in holders.pop().node:
            yield node
            for attribute in node.attribute:
                holders += [graph for graph in (attribute.g, *attribute.graphs) if graph.node]
