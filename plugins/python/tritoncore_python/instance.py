"""One instance of a Python model: it keeps a worker running. For the server's loop only."""

import asyncio
import json
import time

from tritoncore.backend import Batch, Code, InstanceContext, ServingError, config_to_dict
from tritoncore_python.model import PythonModel
from tritoncore_python.worker import Worker
from tritoncore_worker import wire

_FIRST_DELAY_SECS = 0.25
_LONGEST_DELAY_SECS = 8.0
_STABLE_SECS = 30.0
"""A worker that has lived this long, or has finished a batch, is not in a crash loop."""


class PythonInstance:
    def __init__(self, context: InstanceContext, model: PythonModel) -> None:
        self.max_concurrency = 1
        self._context = context
        self._model = model
        self._logger = context.model.logger
        self._launch = model.launch(context.model_file, context.threads)
        self._isolated = model.options.isolate_gpu and context.kind != "MODEL"
        if self._isolated:
            self._launch.variables["CUDA_VISIBLE_DEVICES"] = context.gpu_uuid
            self._launch.settings["only_gpu"] = (
                context.device_id if context.device_id is not None else -1
            )
        self._worker: Worker | None = None
        self._restarter: asyncio.Task[None] | None = None
        self._not_restarting = asyncio.Event()

    async def execute(self, requests: Batch) -> None:
        delivered = False
        while not delivered:
            if not self._not_restarting.is_set():
                await self._not_restarting.wait()
            worker = self._worker
            if worker is None or not worker.usable:
                message = f"the process of model '{self._context.model.name}' is not running"
                raise ServingError(message, Code.UNAVAILABLE)
            delivered = await worker.executions.start(requests).free

    async def start(self) -> None:
        await self._start_worker()
        self._restarter = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._worker:
            self._worker.on_lost = lambda: None
        if self._restarter:
            self._restarter.cancel()
            await asyncio.wait([self._restarter])
        if self._worker:
            await self._worker.finalize(self._model.backend_options.finalize_timeout_secs)

    async def _start_worker(self) -> None:
        worker = await self._model.start_worker(self._launch)
        worker.link.handlers[wire.READINESS] = self._on_readiness
        worker.executions.uses_gpu = self._context.kind != "CPU"
        try:
            limit = self._model.options.initialize_timeout_secs
            is_async = await worker.command("initialize", self._arguments(), limit)
        except BaseException:
            await worker.kill()
            raise
        if self._worker:
            # Only now, so that counters which both workers have asked for keep their values.
            self._worker.services.close_metrics()
        else:
            self._allow_overlap(is_async)
        self._worker = worker
        worker.on_lost = self._on_lost
        self._not_restarting.set()
        threads = self._launch.variables["OMP_NUM_THREADS"]
        self._logger.info(
            "instance '%s' runs in process %d, with OMP_NUM_THREADS=%s",
            *(self._context.name, worker.pid, threads),
        )

    def _allow_overlap(self, is_async: bool) -> None:
        wanted = self._model.options.max_concurrent_executes
        config = self._context.model.config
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
        context, model = self._context, self._context.model
        return {
            "model_config": json.dumps(config_to_dict(model.config)),
            "model_instance_kind": context.kind,
            "model_instance_name": context.name,
            "model_instance_device_id": str(0 if self._isolated else context.device_id or 0),
            "model_repository": str(self._model.directory.parent),
            "model_version": str(model.version),
            "model_name": model.name,
        }

    def _on_readiness(self, ready: bool, reason: str) -> None:
        if not ready:
            self._logger.warning("instance '%s' is not ready: %s", self._context.name, reason)
        self._context.health.set_ready(ready, reason)

    def _on_lost(self) -> None:
        self._not_restarting.clear()
        self._context.health.down(f"the process of instance '{self._context.name}' has ended")

    async def _keep_running(self) -> None:
        delay = 0.0
        while self._worker:
            worker, since = self._worker, time.monotonic()
            if not worker.usable:
                self._on_lost()
            fate = await asyncio.shield(worker.ended)
            reason = f"the process of instance '{self._context.name}' {fate}"
            self._logger.error("%s", reason)
            self._context.health.down(reason)
            if worker.executions.completed or time.monotonic() - since > _STABLE_SECS:
                delay = 0.0
            for _ in range(self._model.backend_options.restart_attempts):
                await asyncio.sleep(delay)
                delay = min(max(2 * delay, _FIRST_DELAY_SECS), _LONGEST_DELAY_SECS)
                try:
                    await self._start_worker()
                    break
                except Exception as error:
                    reason = f"instance '{self._context.name}' {fate} and cannot restart: {error}"
                    self._logger.error("%s", reason)
            else:
                self._context.health.dead(reason)
                self._not_restarting.set()
                return
            self._context.health.up()
