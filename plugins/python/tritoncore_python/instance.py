"""One instance of a Python model, which has a worker to itself. For the server's loop only."""

import asyncio
import json

from tritoncore.backend import InstanceContext, config_to_dict
from tritoncore.ipc import Child, ChildInstance, Execution
from tritoncore.ipc.portable import wire
from tritoncore_python.model import PythonModel

STUCK_SECS = 60
"""An instance counts as stuck when it is still busy this long after its callers have left."""


class PythonInstance(ChildInstance):
    def __init__(self, context: InstanceContext, model: PythonModel) -> None:
        super().__init__(context, model.backend_options.restart_attempts)
        self._model = model
        self._logger = context.model.logger
        self.reads_device_tensors = model.options.device_inputs
        self._launch = model.launch(context.model_file, context.threads)
        self._isolated = model.options.isolate_gpu and context.kind != "MODEL"
        if self._isolated:
            self._launch.variables["CUDA_VISIBLE_DEVICES"] = context.gpu_uuid
            self._launch.settings["only_gpu"] = (
                context.device_id if context.device_id is not None else -1
            )
        self._newest: Child | None = None
        """It may still be initializing."""
        self._readiness = True, ""
        """What the model's `is_ready` last said."""

    async def open(self) -> Child:
        self._newest = worker = await self._model.start_worker(self._launch)
        worker.link.handlers[wire.HEALTH] = self._on_readiness
        try:
            is_async = await self._model.command(worker, "initialize", self._arguments())
        except BaseException:
            await worker.kill()
            raise
        if self.child:
            # Only now, so that counters which both workers have asked for keep their values.
            self.child.services.close_metrics()
        else:
            self._allow_overlap(is_async)
        worker.on_end = self._log_end
        threads = self._launch.variables["OMP_NUM_THREADS"]
        self._logger.info(
            "instance '%s' runs in process %d, with OMP_NUM_THREADS=%s",
            *(self.context.name, worker.pid, threads),
        )
        return worker

    async def close(self, child: Child) -> None:
        child.on_end = lambda *_: None
        await child.finalize(self._model.backend_options.finalize_timeout_secs)

    def log_stack(self) -> None:
        if self._newest:
            self._newest.log_stacks()

    def on_overdue(self, execution: Execution) -> None:
        assert self.child
        self._model.give_up(self.child, "execute", self.timeout_secs)

    def on_abandoned(self, execution: Execution) -> None:
        limit = self._model.options.stop_timeout_secs
        loop = asyncio.get_running_loop()
        execution.timers += (loop.call_later(limit or STUCK_SECS, self._on_stuck, execution),)

    def _on_stuck(self, execution: Execution) -> None:
        assert self.child
        if limit := self._model.options.stop_timeout_secs:
            self._model.give_up(self.child, "an execute that nobody waited for", limit)
        elif self.max_concurrency == 1 and not execution.free.done():
            reason = f"instance '{self.context.name}' is busy {STUCK_SECS} s after its callers left"
            self._logger.warning("%s; its stack follows", reason)
            self.child.log_stacks()
            # A load replaces a model that is not ready.
            health = self.context.health
            health.set_ready(False, reason)
            execution.free.add_done_callback(lambda _: health.set_ready(*self._readiness))

    def _log_end(self, fate: str, _: object) -> None:
        self._logger.error("the process of instance '%s' %s", self.context.name, fate)

    def _allow_overlap(self, is_async: bool) -> None:
        wanted = self._model.options.max_concurrent_executes
        config = self.context.model.config
        if wanted == 1:
            return
        if not is_async:
            why = "execute is not async"
        elif config.model_transaction_policy.decoupled:
            why = "the executions of a decoupled model overlap anyway"
        else:
            self.max_concurrency = wanted
            return
        self._logger.warning("tritoncore.max_concurrent_executes has no effect: %s", why)

    def _arguments(self) -> dict[str, str]:
        context, model = self.context, self.context.model
        return {
            "model_config": json.dumps(config_to_dict(model.config)),
            "model_instance_kind": context.kind,
            "model_instance_name": context.name,
            "model_instance_device_id": str(0 if self._isolated else context.device_id or 0),
            "model_repository": str(self._model.directory.parent),
            "model_version": str(model.version),
            "model_name": model.name,
        }

    def _on_readiness(self, _: str, state: tuple[bool, str]) -> None:
        ready, reason = self._readiness = state
        if not ready:
            self._logger.warning("instance '%s' is not ready: %s", self.context.name, reason)
        self.context.health.set_ready(ready, reason)
