"""The public API for backends. Everything a plugin needs is imported from here."""

from tritoncore.backend.batch import Batch
from tritoncore.backend.contexts import (
    Backend,
    BackendContext,
    InstanceContext,
    InstanceHealth,
    ModelContext,
)
from tritoncore.backend.hooks import (
    API_VERSION,
    Allocator,
    BatchMeasure,
    BatchRule,
    Instance,
    hookimpl,
)
from tritoncore.backend.request import Request
from tritoncore.backend.services import Metric, MetricFamily, Services
from tritoncore.config import TensorSpec, complete_config, config_to_dict, parse_config_json
from tritoncore.config.options import Option, read_options
from tritoncore.config.schema import ModelConfig
from tritoncore.devices.cgroups import memory_limit
from tritoncore.errors import Code, ServingError
from tritoncore.messages import Call, InferRequest, InferResponse, Parameters, Window
from tritoncore.tensors import CONFIG_DTYPES, DTYPES, Array, DeviceTensor, Tensor, on_host

__all__ = [
    "API_VERSION",
    "CONFIG_DTYPES",
    "DTYPES",
    "Allocator",
    "Array",
    "Backend",
    "BackendContext",
    "Batch",
    "BatchMeasure",
    "BatchRule",
    "Call",
    "Code",
    "DeviceTensor",
    "InferRequest",
    "InferResponse",
    "Instance",
    "InstanceContext",
    "InstanceHealth",
    "Metric",
    "MetricFamily",
    "ModelConfig",
    "ModelContext",
    "Option",
    "Parameters",
    "Request",
    "Services",
    "ServingError",
    "Tensor",
    "TensorSpec",
    "Window",
    "complete_config",
    "config_to_dict",
    "hookimpl",
    "memory_limit",
    "on_host",
    "parse_config_json",
    "read_options",
]
