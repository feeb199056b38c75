"""gRPC's reflection service, by which tools such as grpcurl learn the methods and messages."""

from google.protobuf.descriptor import FileDescriptor

from tritoncore.config.schema import POOL
from tritoncore_frontends.http2.calls import Status, StreamCall
from tritoncore_frontends.kserve.grpc import health_pb2, inference_pb2
from tritoncore_frontends.kserve.grpc import reflection_pb2 as pb
from tritoncore_frontends.kserve.grpc.wire import parse_small

SERVICES = [
    service
    for module in (inference_pb2, health_pb2, pb)
    for service in module.DESCRIPTOR.services_by_name.values()
]


async def reflect(call: StreamCall) -> None:
    while (message := await call.read()) is not None:
        await call.write(
            _answer(parse_small(pb.ServerReflectionRequest, message)).SerializeToString()
        )


def _answer(request: pb.ServerReflectionRequest) -> pb.ServerReflectionResponse:
    response = pb.ServerReflectionResponse(valid_host=request.host, original_request=request)
    files = response.file_descriptor_response.file_descriptor_proto
    try:
        match request.WhichOneof("message_request"):
            case "list_services":
                for service in SERVICES:
                    response.list_services_response.service.add(name=service.full_name)
            case "file_by_filename":
                files.extend(_with_imports(POOL.FindFileByName(request.file_by_filename)))
            case "file_containing_symbol":
                files.extend(_with_imports(_file_of(request.file_containing_symbol)))
            case "all_extension_numbers_of_type":
                # None of our messages has extensions.
                found = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
                response.all_extension_numbers_response.base_type_name = found.full_name
            case _:
                raise KeyError
    except KeyError:
        response.error_response.error_code = Status.NOT_FOUND.value
        response.error_response.error_message = "the server has no such file, symbol or extension"
    return response


def _file_of(symbol: str) -> FileDescriptor:
    file: FileDescriptor
    try:
        file = POOL.FindFileContainingSymbol(symbol)
    except KeyError:
        file = POOL.FindMethodByName(symbol).containing_service.file
    return file


def _with_imports(file: FileDescriptor) -> list[bytes]:
    imports = [each for dependency in file.dependencies for each in _with_imports(dependency)]
    return [file.serialized_pb, *imports]
