"""Batching that tunes itself, beside the best of a sweep of fixed settings.

Each setting is a fresh load of the model, with one instance. Callers share one gRPC stream, and
either wait for their answers or arrive at random, a fifth faster than any setting has answered.
`lengths` is different: MiniLM on texts of log-normal length, beside bare ONNX Runtime.
"""

import itertools
import json
import os
import random
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import numpy as np
import onnxruntime
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

from benchmarks import networks, report
from benchmarks.clients import open_stream
from benchmarks.repository import add_model, add_python_model, parameter, scratch, tensors
from benchmarks.servers import Server, serve

CURVES = {"fixed-cost": (10, 0.2, 0), "linear": (0.2, 3, 0), "knee": (4, 1, 1.5)}
MODELS = [*CURVES, "minilm", "resnet", "lengths"]
LARGEST = 32


@dataclass
class Bench:
    server: Server
    requests: Iterator[Any]
    seconds: float

    def load(self, cap: int, delay_us: int = 0, instances: int = 1, **parameters: str) -> None:
        config = json.loads(self.server.call("/v2/models/m/config"))
        config["max_batch_size"] = cap
        config["dynamic_batching"] = {"max_queue_delay_microseconds": delay_us}
        config["instance_group"] = [{"kind": "KIND_CPU", "count": instances}]
        for name, value in parameters.items():
            config["parameters"][f"tritoncore.{name}"] = {"string_value": value}
        body = {"parameters": {"config": json.dumps(config)}}
        self.server.call("/v2/repository/models/m/load", json.dumps(body).encode())

    def rate(self, callers: int, per_second: float, settling: float) -> float:
        """Answers a second. Without callers who wait, requests arrive at `per_second`."""
        stopped = threading.Event()

        def arrive() -> None:
            due = time.monotonic()
            while not stopped.wait(
                (due := due + random.expovariate(per_second)) - time.monotonic()
            ):
                stream.send([next(self.requests)])

        def read() -> None:
            with suppress(grpc.RpcError):
                while True:
                    stream.read(1)
                    answers.append(time.monotonic())
                    if callers:
                        stream.send([next(self.requests)])

        answers: list[float] = []
        with ThreadPoolExecutor(2) as pool, open_stream(self.server) as stream:
            stream.send([next(self.requests) for _ in range(callers)])
            tasks = [pool.submit(work) for work in ([read] if callers else [read, arrive])]
            time.sleep(settling)
            start = time.monotonic()
            time.sleep(self.seconds)
            stopped.set()
        for task in tasks:
            task.result()
        # From the first answer of one batch to that of another, so that none is counted in part.
        gaps = [(b - a, n) for n, (a, b) in enumerate(itertools.pairwise(answers), 1) if a > start]
        edge = min(2 * LARGEST, len(gaps) // 3)
        first, last = max(gaps[:edge])[1], max(gaps[-edge:])[1]
        return (last - first) / (answers[last] - answers[first])


def messages(samples: Sequence[networks.Inputs]) -> Iterator[Any]:
    requests = [service_pb2.ModelInferRequest(model_name="m") for _ in samples]
    for request, inputs in zip(requests, samples, strict=True):
        for name, array in inputs.items():
            request.inputs.add(
                name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape
            )
            request.raw_input_contents.append(array.tobytes())
    return itertools.cycle(requests)


def prepare(repository: Path, model: str) -> list[networks.Inputs]:
    if model in CURVES:
        curve = map(parameter, ("fixed", "each", "beyond"), CURVES[model])
        add_python_model(repository, "m", "curve", "max_batch_size: 1", tensors("1"), *curve)
        return [{"x": np.full((1, 1), n, np.float32)} for n in range(64)]
    file = add_model(repository, "m", 'backend: "onnxruntime"') / "model.onnx"
    if model == "resnet":
        networks.save_resnet(file)
        return networks.images(16)
    shutil.copyfile(networks.minilm_file(), file)
    return networks.texts(networks.log_normal_lengths(128) if model == "lengths" else [16] * 64)


def against_sweep(bench: Bench, options: Any) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    most = 0.0
    for callers in options.callers:
        per_second = 1.2 * most
        swept = {}
        # A delay can only help a batch that the callers can fill, and would not fill anyway.
        settings = [(cap, 0) for cap in options.caps if not callers or cap < 2 * callers]
        settings += [(cap, 50_000) for cap in options.caps if callers / 2 < cap <= callers]
        for setting in settings:
            bench.load(*setting, tune="off")
            swept[setting] = bench.rate(callers, per_second, 0.3)
        best = max(swept, key=swept.__getitem__)
        # The best of many noisy figures is too high, so it is measured again.
        pairs = []
        for _ in range(options.rounds):
            bench.load(*best, tune="off")
            fixed = bench.rate(callers, per_second, 0.3)
            bench.load(LARGEST, tune="on")
            pairs.append(
                (fixed, bench.rate(callers, per_second, options.learning * (callers != 1)))
            )
        most = max(most, *swept.values())
        bench.load(LARGEST, tune="off")
        fixed, tuned = (median(each) for each in zip(*pairs, strict=True))
        rows.append(
            {
                "Callers": callers or "open",
                "Best cap, delay (µs)": best,
                "Its answers/s": fixed,
                "Untuned": bench.rate(callers, per_second, 0.3) / fixed,
                "Tuned": tuned / fixed,
            }
        )
    return rows


def sorted_batches(samples: list[networks.Inputs], budget: int) -> list[networks.Inputs]:
    """Padded, with at most `budget` tokens in each."""
    groups: list[list[networks.Inputs]] = [[]]
    for sample in sorted(samples, key=lambda each: each["input_ids"].size):
        if groups[-1] and (len(groups[-1]) + 1) * sample["input_ids"].size > budget:
            groups.append([])
        groups[-1].append(sample)
    return [
        {
            name: np.concatenate(
                [np.pad(each[name], [(0, 0), (0, last.size - each[name].size)]) for each in group]
            )
            for name, last in group[-1].items()
        }
        for group in groups
    ]


def against_bare(
    bench: Bench, samples: list[networks.Inputs], options: Any
) -> list[dict[str, object]]:
    cpus = len(os.sched_getaffinity(0))
    sessions = {}
    for callers in {1, cpus}:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = cpus // callers
        sessions[callers] = onnxruntime.InferenceSession(networks.minilm_file(), settings)

    def bare(setting: tuple[int, int]) -> float:
        callers, budget = setting
        batches, start = sorted_batches(samples, budget) * 2, time.monotonic()
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(partial(sessions[callers].run, None), reversed(batches)))
        return 2 * len(samples) / (time.monotonic() - start)

    best = max(itertools.product(sessions, (128, 256, 512)), key=bare)
    rounds = []
    padding = {
        "pad": ",".join(f"{name}=0" for name in networks.MINILM_INPUTS),
        "cut_back": "last_hidden_state",
    }
    bench.load(LARGEST, instances=2, tune="off")
    plain = bench.rate(len(samples), 0, 1)
    bench.load(LARGEST, instances=2, tune="on", **padding)
    for number in range(options.rounds):
        served = bench.rate(len(samples), 0, 1 if number else options.learning)
        time.sleep(0.3)  # For the batches that were left running.
        rounds.append((served, bare(best)))
    served, limit = (median(each) for each in zip(*rounds, strict=True))
    added, work = (
        bench.server.metric(f"tritoncore_{name}_total", "m") for name in ("padding", "padded_work")
    )
    return [
        {
            "Case": f"Bare, sorted; callers and tokens a batch: {best}",
            "Texts/s": limit,
            "Of bare": 1.0,
        },
        {"Case": "Served, a line for each length", "Texts/s": plain, "Of bare": plain / limit},
        {
            "Case": f"Served, padded by {added / work:.0%}",
            "Texts/s": served,
            "Of bare": served / limit,
        },
    ]


def main() -> None:
    parser = report.parser(__doc__, seconds=2, rounds=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--caps", type=int, nargs="+", default=[1, 2, 4, 8, 16, LARGEST])
    parser.add_argument(
        "--callers",
        type=int,
        nargs="+",
        default=[1, 8, 64, 0],
        help="0, after another, is open load",
    )
    parser.add_argument("--learning", type=float, default=5, help="seconds before the tuned figure")
    options = parser.parse_args()

    for model in options.models:
        with scratch() as repository:
            samples = prepare(repository, model)
            with serve(repository, "--model-control-mode=explicit", "--load-model=m") as server:
                bench = Bench(server, messages(samples), options.seconds)
                rows = (
                    against_bare(bench, samples, options)
                    if model == "lengths"
                    else against_sweep(bench, options)
                )
        print(f"{model}\n{report.table(rows)}", flush=True)
    print(report.machine())


if __name__ == "__main__":
    main()
