"""Our protocol files against the descriptors that clients carry."""

import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2 as standard_reflection
from tritonclient.grpc import service_pb2

from tritoncore_frontends.kserve.grpc import inference_pb2, reflection_pb2


def wire_facts(module):
    file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)

    def local(name):
        return name.removeprefix(f".{file.package}")

    def fields(message, scope):
        name = f"{scope}.{message.name}"
        yield (name,)
        for f in message.field:
            in_oneof = f.HasField("oneof_index")
            yield name, f.name, f.number, f.type, f.label, local(f.type_name), in_oneof
        for nested in message.nested_type:
            yield from fields(nested, name)

    methods = {
        (m.name, local(m.input_type), local(m.output_type), m.client_streaming, m.server_streaming)
        for service in file.service
        for m in service.method
    }
    return methods | {fact for message in file.message_type for fact in fields(message, "")}


@pytest.mark.parametrize(
    ("ours", "theirs"), [(inference_pb2, service_pb2), (reflection_pb2, standard_reflection)]
)
def test_same_messages_and_methods(ours, theirs):
    assert wire_facts(ours) == wire_facts(theirs)


@pytest.mark.parametrize("step", [1, -1])
def test_imports_beside_tritonclient_in_either_order(step):
    modules = ["tritonclient.grpc", "tritoncore_frontends.kserve.grpc.listener"][::step]
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)
