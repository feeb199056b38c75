"""The private protobuf descriptor pool.

Our messages have the same full names as `tritonclient.grpc`'s. In protobuf's default
pool the two would collide in any program that imports both.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

POOL = descriptor_pool.DescriptorPool()


def define_messages(namespace: dict[str, Any]) -> None:
    """Fill a generated `*_pb2` module from the descriptor set that lies beside it."""
    module = Path(namespace["__file__"])
    serialized = module.with_name(module.stem.removesuffix("_pb2") + ".binpb").read_bytes()
    (proto,) = descriptor_pb2.FileDescriptorSet.FromString(serialized).file
    file = namespace["DESCRIPTOR"] = POOL.AddSerializedFile(proto.SerializeToString())
    for name, enum in file.enum_types_by_name.items():
        namespace[name] = EnumTypeWrapper(enum)
        namespace.update({value.name: value.number for value in enum.values})
    for name, message in file.message_types_by_name.items():
        namespace[name] = _message_class(message)


def _message_class(descriptor: Descriptor) -> type:
    cls = message_factory.GetMessageClass(descriptor)
    for name, nested in descriptor.nested_types_by_name.items():
        setattr(cls, name, _message_class(nested))
    return cls
