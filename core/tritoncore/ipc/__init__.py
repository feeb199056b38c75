"""Running a model in a child process: what the Python backend's workers and the hosts share.

A `Child` is one process and its `Link`. A `ChildInstance` sends its batches to one, and gets
another when that is lost. `portable` is the part that runs in the child too. `hosting` puts any
backend into a child, whose program is `host`.

The names below are for plugins. They may change with any release.
"""

from tritoncore.ipc.child import Child, during_load, on_loop
from tritoncore.ipc.executions import Execution
from tritoncore.ipc.input_memory import InputMemory
from tritoncore.ipc.instance import ChildInstance, restart_attempts
from tritoncore.ipc.process import Launch, pool_variables

__all__ = [
    "Child",
    "ChildInstance",
    "Execution",
    "InputMemory",
    "Launch",
    "during_load",
    "on_loop",
    "pool_variables",
    "restart_attempts",
]
