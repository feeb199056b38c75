"""One instance of a hosted model, from the server's side. For the loop only."""

import asyncio
from contextlib import nullcontext

from tritoncore.backend import Batch, InstanceContext
from tritoncore.errors import ServingError
from tritoncore.ipc.child import Child
from tritoncore.ipc.executions import Execution
from tritoncore.ipc.hosting.host import CLOSE_SECS
from tritoncore.ipc.hosting.model import HostedModel, Tenancy
from tritoncore.ipc.instance import ChildInstance

_BUSY_CLOSE_SECS = 1


class HostedInstance(ChildInstance):
    def __init__(self, context: InstanceContext, model: HostedModel) -> None:
        super().__init__(context, model.pool.restart_attempts)
        self._model = model
        self._tenancy: Tenancy | None = None
        self._number = 0
        """What its host knows it by."""

    async def open(self) -> Child:
        model, lost = self._model, self._tenancy
        if lost:
            self.context.health.set_ready(True)
        async with model.pool.returning if lost and not model.has_own_process else nullcontext():
            tenancy, number, child = await model.add_instance(self.context, self._enter)
        if lost:
            # Only now, so that counters which both hosts have asked for keep their values.
            del lost.host.instances[self._number]
            model.release_soon(lost)
        self._tenancy, self._number = tenancy, number
        self.context.model.logger.info(
            "instance '%s' runs in host process %d", self.context.name, child.pid
        )
        return child

    async def _enter(self, tenancy: Tenancy, child: Child) -> tuple[Tenancy, int, Child]:
        context, number = self.context, next(self._model.pool.numbers)
        fields = {
            name: getattr(context, name)
            for name in ("name", "kind", "device_id", "gpu_uuid", "threads")
        }
        tenancy.host.instances[number] = self, context.health, self._model
        try:
            self.max_concurrency, self.is_pipelined = await child.command(
                *("tritoncore_instance", number, tenancy.number, fields, str(context.model_file)),
                context.group.SerializeToString(),
                context.model.config.SerializeToString(),
                self._model.uses_backend_rule,
            )
        except BaseException:
            del tenancy.host.instances[number]
            await tenancy.host.leave("leave_instance", number, 0)
            raise
        return tenancy, number, child

    async def close(self, child: Child) -> None:
        tenancy = self._tenancy
        assert tenancy
        del tenancy.host.instances[self._number]
        is_busy = any(each.owner is self for each in child.executions.running.values())
        try:
            wait_secs = _BUSY_CLOSE_SECS if is_busy else CLOSE_SECS
            await tenancy.host.leave("leave_instance", self._number, wait_secs)
        finally:
            await self._model.release(tenancy)

    def submit(self, child: Child, requests: Batch) -> Execution:
        details = [(request.rows, request.priority) for request in requests]
        return child.executions.start(requests, self, (self._number, details))

    def log_stack(self) -> None:
        self._model.log_stacks()

    def on_overdue(self, execution: Execution) -> None:
        assert self.child
        problem = f"ran past its timeout of {self.timeout_secs:g} s"
        self.context.model.logger.error("instance '%s' %s", self.context.name, problem)
        self.log_stack()
        error = ServingError(f"model '{self.model_name}' {problem}")
        self.child.executions.call_off(execution, error)
        self._await_stop(execution, min(self.timeout_secs, self._model.options.stop_timeout_secs))

    def on_abandoned(self, execution: Execution) -> None:
        self._await_stop(execution, self._model.options.stop_timeout_secs)

    def _await_stop(self, execution: Execution, secs: float) -> None:
        assert self.child
        loop = asyncio.get_running_loop()
        execution.timers += (loop.call_later(secs, self._force_stop, self.child, secs),)

    def _force_stop(self, child: Child, secs: float) -> None:
        if self._tenancy:
            self._tenancy.host.log_stacks()
        child.replace(
            f"a run of model '{self.model_name}' that nobody waited for did not stop in {secs:g} s"
        )
