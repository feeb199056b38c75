"""From an accepted request to its last response: validation, queues, batching and instances."""

from tritoncore.scheduling.draining import drain, remove_instance
from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.model import ServedModel
from tritoncore.scheduling.options import execute_timeout
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.sequence_inputs import read_initial_state
from tritoncore.scheduling.warmup import warm_up

__all__ = [
    "InstanceRunner",
    "Runtime",
    "ServedModel",
    "drain",
    "execute_timeout",
    "read_initial_state",
    "remove_instance",
    "warm_up",
]
