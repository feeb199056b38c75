"""ResNet-50, exported and served without a config, beside the best of bare torch.

Bare torch runs the same file, with each split of the CPUs between processes and their threads, at
each batch size; each split's best setting then takes turns with the server. The clients share the
CPUs, and each sends one image at a time, as binary data over HTTP.
"""

import functools
import json
import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report
from benchmarks.repository import scratch
from benchmarks.servers import TIMEOUT, Server, exchange, serve

SHAPE = [1, 3, 224, 224]


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    """Between the ends of two calls, so that none is counted in part."""
    call()
    calls, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        call()
        calls += 1
    return calls / elapsed


@functools.cache
def _module(path: Path) -> Any:
    import transformers.modeling_outputs  # noqa: F401 (torch needs the class that it returns)

    return torch.export.load(path).module()


@dataclass(frozen=True)
class Bare:
    processes: int
    threads: int
    batch: int

    def __str__(self) -> str:
        return f"bare, processes: {self.processes}, threads: {self.threads}, batch: {self.batch}"

    def measure(self, pool: Executor, path: Path, seconds: float) -> float:
        return sum(pool.map(self._run, [path] * self.processes, [seconds] * self.processes))

    def _run(self, path: Path, seconds: float) -> float:
        module, images = _module(path), torch.randn(self.batch, *SHAPE[1:])
        torch.set_num_threads(self.threads)
        with torch.inference_mode():
            return self.batch * calls_per_second(lambda: module(pixel_values=images), seconds)


def served(server: Server, models: Sequence[str], clients: int, seconds: float) -> float:
    """Counts only while all the clients are at work."""
    tensor = {"name": "pixel_values", "datatype": "FP32", "shape": SHAPE}
    tensor["parameters"] = {"binary_data_size": 4 * int(np.prod(SHAPE))}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers, rates = {"Inference-Header-Content-Length": str(len(head))}, []

    def client(number: int) -> None:
        body = head + np.random.default_rng(number).standard_normal(SHAPE, np.float32).tobytes()
        path = f"/v2/models/{models[number % len(models)]}/infer"
        with closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection:
            call = functools.partial(exchange, connection, path, body, headers)
            try:
                rates.append(calls_per_second(call, seconds))
            except Exception:
                rates.append(0)
                raise
            while len(rates) < clients:
                call()

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(client, range(clients)))
    return sum(rates)


def main() -> None:
    from examples.resnet.export import export

    parser = report.parser(__doc__, seconds=4, rounds=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4], help="to try bare")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--file", type=Path, help="from examples/resnet/export.py, to save time")
    options = parser.parse_args()

    cpus = len(os.sched_getaffinity(0))
    splits = [count for count in (1, 2, 4) if cpus % count == 0]
    settings = [[Bare(n, cpus // n, batch) for batch in options.batches] for n in splits]
    cases = {"One model": ["resnet"], "Two models at once": ["resnet", "twin"]}
    with ExitStack() as stack:
        repository = stack.enter_context(scratch())
        path = options.file or export(stack.enter_context(scratch()))
        for name in ("resnet", "twin"):
            (repository / name / "1").mkdir(parents=True)
            shutil.copyfile(path, repository / name / "1/model.pt2")
        context = multiprocessing.get_context("spawn")
        pool = stack.enter_context(ProcessPoolExecutor(splits[-1], context))
        loading = pool.map(settings[-1][0]._run, [path] * splits[-1], [1.0] * splits[-1])
        server = stack.enter_context(serve(repository))
        list(loading)
        best = [
            max(split, key=lambda bare: bare.measure(pool, path, options.seconds / 2))
            for split in settings
        ]

        rates: dict[str, list[float]] = {str(title): [] for title in (*best, *cases)}
        for _ in range(options.rounds):
            for bare in best:
                rates[str(bare)].append(bare.measure(pool, path, options.seconds))
            for title, models in cases.items():
                rates[title].append(served(server, models, options.clients, options.seconds))

    limit = max(statistics.median(rates[str(bare)]) for bare in best)
    rows = [
        {"Case": title, "Images/s": (rate := statistics.median(found)), "Of bare": rate / limit}
        for title, found in rates.items()
    ]
    print(f"{report.table(rows)}\ntorch {torch.__version__}, on {report.machine()}")


if __name__ == "__main__":
    main()
