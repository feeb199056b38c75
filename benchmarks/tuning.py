"""Batching that tunes itself, beside the best of a sweep of fixed settings.

Each copy has one instance, and the tuned one stays loaded as the load changes. Callers
share one gRPC stream, and either wait for their answers or arrive at random, a fifth faster than
any setting has answered.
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
THREADS = "intra_op_thread_count"


@dataclass
class Bench:
    server: Server
    model: str
    requests: Iterator[Any]
    seconds: float

    def load(self, cap: int, delay_us: int = 0, instances: int = 1, **parameters: str) -> None:
        config = json.loads(self.server.call(f"/v2/models/{self.model}/config"))
        config["max_batch_size"] = cap
        config["dynamic_batching"] = {"max_queue_delay_microseconds": delay_us}
        config["instance_group"] = [{"kind": "KIND_CPU", "count": instances}]
        for name, value in parameters.items():
            config["parameters"][name if name == THREADS else f"tritoncore.{name}"] = {
                "string_value": value
            }
        body = {"parameters": {"config": json.dumps(config)}}
        self.server.call(f"/v2/repository/models/{self.model}/load", json.dumps(body).encode())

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


def messages(model: str, samples: Sequence[networks.Inputs]) -> Iterator[Any]:
    requests = [service_pb2.ModelInferRequest(model_name=model) for _ in samples]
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


def against_sweep(
    bench: Bench, tuned: Bench, plain: Bench, options: Any
) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    most = 0.0
    tuned.load(LARGEST)
    plain.load(LARGEST, tune="off")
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
        bench.load(*best, tune="off")
        tuned.rate(callers, per_second, options.learning)
        rounds = [
            [each.rate(callers, per_second, 0.3) for each in (bench, plain, tuned)]
            for _ in range(options.rounds)
        ]
        most = max(most, *swept.values())
        rows.append(
            {
                "Callers": callers or "open",
                "Best cap, delay (µs)": best,
                "Its answers/s": median(each[0] for each in rounds),
                "Untuned": median(each[1] / each[0] for each in rounds),
                "Tuned": median(each[2] / each[0] for each in rounds),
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
    # The server divides the CPUs as bare ONNX Runtime does at its best.
    threads = {THREADS: str(cpus // best[0])}
    bench.load(LARGEST, 0, best[0], tune="off", **threads)
    plain = bench.rate(len(samples), 0, 1)
    bench.load(LARGEST, 0, best[0], tune="on", **threads, **padding)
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
    parser = report.parser(__doc__, seconds=1, rounds=5)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--caps", type=int, nargs="+", default=[1, 2, 4, 8, 16, LARGEST])
    parser.add_argument(
        "--callers",
        type=int,
        nargs="+",
        default=[1, 8, 64, 0],
        help="0, after another, is open load",
    )
    parser.add_argument(
        "--learning", type=float, default=4, help="seconds after each change of load"
    )
    options = parser.parse_args()

    for model in options.models:
        with scratch() as repository:
            samples = prepare(repository, model)
            names = ["m"] if model == "lengths" else ["m", "tuned", "plain"]
            for name in names[1:]:
                shutil.copytree(repository / "m", repository / name)
            with serve(repository, "--model-control-mode=explicit", "--load-model=*") as server:
                bench, *others = (
                    Bench(server, name, messages(name, samples), options.seconds) for name in names
                )
                if others:
                    rows = against_sweep(bench, others[0], others[1], options)
                else:
                    rows = against_bare(bench, samples, options)
        print(f"{model}\n{report.table(rows)}", flush=True)
    print(report.machine())


if __name__ == "__main__":
    main()
