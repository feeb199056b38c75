"""From an accepted request to its last response: validation, queues, batching and instances."""

from tritoncore.scheduling.instance import InstanceRunner
from tritoncore.scheduling.model import ServedModel
from tritoncore.scheduling.options import execute_timeout
from tritoncore.scheduling.runtime import Runtime
from tritoncore.scheduling.sequence_inputs import read_initial_state

__all__ = ["InstanceRunner", "Runtime", "ServedModel", "execute_timeout", "read_initial_state"]
