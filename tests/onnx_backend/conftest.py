import logging

import pytest
from google.protobuf import text_format

from tests.onnx_backend.graphs import parse
from tritoncore.backend import BackendContext, InstanceContext, ModelConfig, ModelContext
from tritoncore.config.schema import ModelInstanceGroup
from tritoncore_onnx.model import CpuInstance, OnnxModel, open_instance
from tritoncore_onnx.options import apply_backend_config

NEGATE = "g (float[n,2] x) => (float[n,2] y) { y = Neg(x) }"


@pytest.fixture
def load(tmp_path):
    """load(*config_lines, graph=..., cpus=..., settings=...) opens a model without a server."""

    def load(*lines, graph=NEGATE, cpus=2, settings=None):
        content = graph if isinstance(graph, bytes) else parse(graph).SerializeToString()
        (tmp_path / "model.onnx").write_bytes(content)
        logger = logging.getLogger("tritoncore.model.m")
        backend = BackendContext(
            name="onnxruntime",
            config=settings or {},
            directory=tmp_path,
            cpu_budget=cpus,
            services=None,
            logger=logger,
        )
        backend.state = apply_backend_config(backend)
        model = ModelContext(
            backend=backend,
            name="m",
            version=1,
            directory=tmp_path,
            config=text_format.Parse("\n".join(lines), ModelConfig()),
            auto_complete=True,
            default_max_batch_size=4,
            execute_timeout_secs=0,
            logger=logger,
        )
        model.state = OnnxModel(model)
        return model

    return load


def instance_context(model, count=1, device_id=None):
    return InstanceContext(
        model=model,
        name="m_0",
        group=ModelInstanceGroup(count=count),
        kind="CPU" if device_id is None else "GPU",
        device_id=device_id,
        gpu_uuid="",
        model_file=model.directory / "model.onnx",
        threads=max(1, model.backend.cpu_budget // count),
        health=None,
    )


@pytest.fixture
def instances():
    """instances(model, count, device_id=None) opens instances of a model from `load`."""

    def instances(model, count, device_id=None):
        context = instance_context(model, count, device_id)
        if device_id is not None:
            return [open_instance(context).__enter__() for _ in range(count)]
        return [CpuInstance(context) for _ in range(count)]

    return instances
