"""The search behind `tritoncore tune`: each way to divide the machine, under more and more load."""

import asyncio
import itertools
import json
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

from tritoncore.api import ServerApi
from tritoncore.cli.tune_samples import Sample
from tritoncore.config import config_to_dict
from tritoncore.config.options import PREFIX, ModelOptions, is_tuned, read_options
from tritoncore.config.schema import ModelConfig, ModelInstanceGroup
from tritoncore.messages import InferRequest

THREADS = "intra_op_thread_count"
WORTHWHILE = 1.05
"""A smaller gain may be noise, and does not pay for another instance's memory."""
_MOST_CALLERS = 1024
_FEWEST_ANSWERS = 20


@dataclass(frozen=True)
class Setting:
    instances: int
    threads: int = 0
    """Of each instance. 0 leaves them to the backend."""

    def applied_to(self, config: ModelConfig, p99: float) -> ModelConfig:
        config = deepcopy(config)
        for group in config.instance_group:
            if not group.passive:
                group.count = self.instances
        if self.threads:
            config.parameters[THREADS].string_value = str(self.threads)
        elif THREADS in config.parameters:
            del config.parameters[THREADS]
        if is_tuned(config, read_options(ModelOptions, config)):
            config.parameters[f"{PREFIX}latency_target_ms"].string_value = f"{1000 * p99:g}"
        return config


@dataclass(frozen=True)
class Point:
    setting: Setting
    callers: int
    per_second: float
    p50: float
    p99: float


def best_of(points: Sequence[Point], p99: float) -> Point | None:
    """Among those within the target and about as quick as any, the one with fewest instances."""
    within = [point for point in points if point.p99 <= p99]
    top = max((point.per_second for point in within), default=0)
    return min(
        (point for point in within if point.per_second * WORTHWHILE >= top),
        key=lambda point: (point.setting.instances, point.setting.threads, -point.per_second),
        default=None,
    )


@dataclass
class Search:
    server: ServerApi
    config: ModelConfig
    samples: Sequence[Sample]
    p99: float
    secs: float

    def settings(self, instances: int, cpus: int) -> Iterator[Setting]:
        """A Python worker's threads follow from the count. ONNX Runtime's may also be divided."""
        yield Setting(instances)
        on_cpu = all(
            each.kind == ModelInstanceGroup.KIND_CPU for each in self.config.instance_group
        )
        if self.config.backend == "onnxruntime" and on_cpu and 1 < instances <= cpus:
            yield Setting(instances, cpus // instances)

    async def sweep(self, setting: Setting) -> AsyncIterator[Point]:
        """Doubles the callers until the median passes the target, or twice gains nothing."""
        config = config_to_dict(setting.applied_to(self.config, self.p99))
        await self.server.control.load_model(self.config.name, json.dumps(config))
        rates = [0.0, 0.0]
        for power in range(_MOST_CALLERS.bit_length()):
            yield (point := await self._measure(setting, 1 << power))
            is_level = point.per_second < WORTHWHILE * max(rates[:-1])
            if point.p50 > self.p99 or (is_level and point.callers > setting.instances):
                return
            rates.append(point.per_second)

    async def _measure(self, setting: Setting, callers: int) -> Point:
        """The first third of the time is for settling, and is not counted."""
        samples = itertools.cycle(self.samples)
        start = time.monotonic() + self.secs / 2
        latencies: list[float] = []

        async def call_again_and_again() -> float:
            """Gives this caller's own rate, so that no request is counted in part."""
            own: list[float] = []
            while (
                not own or time.monotonic() < start + self.secs or len(latencies) < _FEWEST_ANSWERS
            ):
                sent = time.monotonic()
                async for _ in self.server.stream(
                    InferRequest(self.config.name, dict(next(samples)))
                ):
                    pass
                if sent >= start:
                    own.append(time.monotonic() - sent)
                    latencies.append(own[-1])
            return len(own) / sum(own)

        tasks = [asyncio.create_task(call_again_and_again()) for _ in range(callers)]
        try:
            rates = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        latencies.sort()
        p50, p99 = (latencies[math.ceil(share * len(latencies)) - 1] for share in (0.5, 0.99))
        return Point(setting, callers, sum(rates), p50, p99)
