"""From an accepted request to its last response: validation, queues, batching and instances."""

from tritoncore.scheduling.draining import drain, remove_instance
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.model import ServedModel
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.warmup import warm_up

__all__ = [
    "InstanceRunner",
    "Runtime",
    "ServedModel",
    "drain",
    "remove_instance",
    "warm_up",
]
