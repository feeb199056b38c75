"""The methods around inference, and the standard health and reflection services."""

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.grpc_frontend.served import outputs_of, refused, request, unwrap, wrap
from tests.support.waiting import TIMEOUT, wait_until
from tritoncore_frontends.kserve.grpc.health_pb2 import HealthCheckRequest


def test_health(client):
    assert client.call("ServerLive").live
    assert client.call("ServerReady").ready
    ready = [client.call("ModelReady", name="echo", version=v).ready for v in ("", "1", "2")]
    assert ready == [True, True, False]
    assert client.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", TIMEOUT) == b"\x08\x01"


def test_metadata_and_config(client):
    assert "statistics" in client.call("ServerMetadata").extensions
    metadata = client.call("ModelMetadata", name="scores")
    assert (metadata.versions, metadata.inputs[0].shape) == (["1"], [-1, 3])
    assert client.call("ModelConfig", name="scores").config.max_batch_size == 4
    for method in ("ModelMetadata", "ModelConfig", "ModelStatistics"):
        with refused("NOT_FOUND", "absent"):
            client.call(method, name="absent")


def test_statistics(client):
    def successes():
        (entry,) = client.call("ModelStatistics", name="echo").model_stats
        return entry.inference_stats.success.count

    before = successes()
    client.infer(request("echo"))
    assert successes() == before + 1
    assert {"echo", "scores"} <= {each.name for each in client.call("ModelStatistics").model_stats}


def test_upload_index_and_unload(client):
    def ready_models():
        return [model.name for model in client.call("RepositoryIndex", ready=True).models]

    config = """{"backend": "scripted",
        "input": [{"name": "IN", "data_type": "TYPE_INT32", "dims": [2]}],
        "output": [{"name": "OUT", "data_type": "TYPE_INT32", "dims": [2]}]}"""
    script = b"def execute(requests): requests[0].respond({'OUT': -requests[0].inputs['IN']})"
    upload = wrap({"config": config, "file:1/script.py": script})
    client.call("RepositoryModelLoad", model_name="negate", parameters=upload)
    assert outputs_of(client.infer(request("negate"))) == {"OUT": [-1, -2]}
    assert "negate" in ready_models()
    dependents = wrap({"unload_dependents": True})
    client.call("RepositoryModelUnload", model_name="negate", parameters=dependents)
    wait_until(lambda: "negate" not in ready_models())


def test_repository_refusals(client):
    with refused("INVALID_ARGUMENT", "'config'"):
        client.call("RepositoryModelLoad", model_name="echo", parameters=wrap({"config": 1}))
    with refused("UNIMPLEMENTED", "repository_name"):
        client.call("RepositoryIndex", repository_name="other")


def test_cuda_regions_need_no_gpu_to_list_or_clear(client):
    client.call("CudaSharedMemoryUnregister")
    assert not client.call("CudaSharedMemoryStatus").regions
    with refused("INVALID_ARGUMENT", "'gpu'"):
        client.call("CudaSharedMemoryRegister", name="gpu", raw_handle=b"short", byte_size=8)


def test_trace_settings_of_a_model_are_set_and_cleared(client):
    def rate(*values):
        settings = {"trace_rate": {"value": values}}
        answer = client.call("TraceSetting", model_name="echo", settings=settings)
        return answer.settings["trace_rate"].value

    default = client.call("TraceSetting").settings
    assert default["trace_level"].value == ["OFF"]
    assert (rate("7"), rate()) == (["7"], default["trace_rate"].value)
    with refused("INVALID_ARGUMENT", "one value"):
        rate("1", "2")


def test_log_settings(client):
    for level in (1, 0):
        answer = client.call("LogSettings", settings={"log_verbose_level": {"uint32_param": level}})
        assert unwrap(answer.settings).items() >= {("log_verbose_level", level), ("log_info", True)}
    with refused("INVALID_ARGUMENT", "log_info"):
        client.call("LogSettings", settings=wrap({"log_info": "yes"}))


def test_reflection_describes_the_whole_service(client):
    database = ProtoReflectionDescriptorDatabase(client.channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert {"grpc.health.v1.Health", "inference.GRPCInferenceService"} <= services.keys()
    method = services["inference.GRPCInferenceService"].methods_by_name["ModelConfig"]
    assert "max_batch_size" in method.output_type.fields[0].message_type.fields_by_name
    assert database.FindFileContainingSymbol(method.full_name).package == "inference"
    with pytest.raises(KeyError):
        database.FindFileContainingSymbol("no.Such")


def test_health_service_knows_only_the_servers_services(client):
    def about(name):
        return HealthCheckRequest(service=name).SerializeToString()

    check = client.channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(about("inference.GRPCInferenceService"), TIMEOUT) == b"\x08\x01"
    with refused("NOT_FOUND", "'absent'"):
        check(about("absent"), TIMEOUT)
    watch = client.channel.unary_stream("/grpc.health.v1.Health/Watch")(about("absent"), TIMEOUT)
    assert next(watch) == b"\x08\x03"
    watch.cancel()
