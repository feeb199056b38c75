import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool
from tritonclient.grpc import model_config_pb2 as theirs

from tritoncore.config import schema

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "scripts/generate_protos.py"))


def _real(oneof):
    """`optional` puts a field in a oneof of its own, which no encoding shows."""
    return None if oneof.startswith("_") else oneof


def wire_facts(scope):
    """Everything that decides the binary, text and JSON forms of a file's or message's types."""
    for enum in scope.enum_types_by_name.values():
        yield from ((enum.full_name, value.name, value.number) for value in enum.values)
    messages = getattr(scope, "message_types_by_name", None) or scope.nested_types_by_name
    for message in messages.values():
        yield (message.full_name,)
        for field in message.fields:
            named_type = field.message_type or field.enum_type
            yield (
                field.full_name,
                field.number,
                field.type,
                field.is_repeated,
                named_type and named_type.full_name,
                field.containing_oneof and _real(field.containing_oneof.name),
            )
        yield from wire_facts(message)


def test_schema_is_that_of_tritonclient():
    ours = set(wire_facts(schema.ModelConfig.DESCRIPTOR.file))
    assert ours == set(wire_facts(theirs.DESCRIPTOR))


def test_every_message_and_type_is_exported():
    names = {*theirs.DESCRIPTOR.message_types_by_name, *theirs.DataType.keys(), "DataType"}
    assert names <= set(dir(schema))


def test_tritonclient_reads_our_bytes():
    config = schema.ModelConfig(name="m")
    config.input.add(name="x", data_type=schema.TYPE_BF16, dims=[-1, 2**40])
    (read,) = theirs.ModelConfig.FromString(config.SerializeToString()).input
    assert (read.name, read.data_type, read.dims) == ("x", theirs.TYPE_BF16, [-1, 2**40])


def test_tritonclient_can_be_imported_afterwards():
    assert schema.POOL is not descriptor_pool.Default()
    code = "import tritoncore.config, tritonclient.grpc.model_config_pb2"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("proto", GENERATOR["proto_files"](), ids=lambda path: path.name)
def test_generated_files_are_current(proto):
    descriptors = GENERATOR["compile_descriptors"](proto)
    advice = "run scripts/generate_protos.py"
    assert proto.with_suffix(".binpb").read_bytes() == descriptors, advice
    module = proto.with_name(f"{proto.stem}_pb2.py")
    assert module.read_text() == GENERATOR["loader_module"](proto, descriptors), advice
