"""What running models in child processes costs, and what it buys.

crossing  a 16-float ONNX model in a host, beside the same in the server's process
many      loading many small ONNX models, in both places
crash     from killing their host until one model answers, and until all are ready
cores     one and two Python models that each use every core, with pools that sleep or spin
"""

import json
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks import report
from benchmarks.load import medians
from benchmarks.repository import add_onnx_model, add_python_model, parameter, scratch, tensors
from benchmarks.servers import Server, serve
from benchmarks.varied import Varied

Rows = list[dict[str, object]]

PLACES = {
    "In a host": "--backend-config=onnxruntime,tritoncore.process=shared",
    "In the server": "--backend-config=onnxruntime,tritoncore.process=server",
}
# A variable that the server is started with stops it from setting its own. These values are what
# GNU OpenMP and OpenBLAS do by themselves.
POOLS = {
    "Sleeping": {},
    "Spinning": {"GOMP_SPINCOUNT": "300000", "OPENBLAS_THREAD_TIMEOUT": "28"},
}
_TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [0] * 16}
_BODY = json.dumps({"inputs": [_TENSOR]}).encode()


def crossing(options: Namespace) -> Rows:
    with scratch() as repository, ExitStack() as stack:
        add_onnx_model(repository, "onnx")
        servers = {
            place: stack.enter_context(serve(repository, flag)) for place, flag in PLACES.items()
        }
        cases = {
            f"{place}, {clients} in flight": (server, Varied("onnx", "http", clients))
            for clients in (1, 64)
            for place, server in servers.items()
        }
        found = medians(cases, options.rounds, options.seconds)
    return [
        {
            "Case": title,
            "Requests/s": result.per_second,
            "p50 (µs)": result.p50_us,
            "CPU per request (µs)": result.cpu_us,
        }
        for title, result in found.items()
    ]


def many(options: Namespace) -> Rows:
    rounds = defaultdict(list)
    with scratch() as repository:
        for index in range(options.models):
            add_onnx_model(repository, f"model{index}")
        for place, flag in [*PLACES.items()] * options.rounds:
            with serve(repository, flag) as server:
                threads = sum(each.num_threads() for each in [server.process, *server.workers()])
                costs = sum(server.cpu_secs()), server.proportional_mb(), threads
                rounds[place].append((server.startup_secs, *costs))
    columns = "Ready after (s)", "CPU (s)", "Proportional memory (MB)", "Threads"
    return [
        {f"{options.models:,} models": place}
        | dict(zip(columns, map(statistics.median, zip(*found, strict=True)), strict=True))
        for place, found in rounds.items()
    ]


def crash(options: Namespace) -> Rows:
    def recover(server: Server, model: str) -> tuple[float, float]:
        (host,) = server.workers()
        started = time.monotonic()
        host.kill()
        while host.is_running():
            time.sleep(0.001)
        server.call(f"/v2/models/{model}/infer", _BODY)
        answered = time.monotonic() - started
        while not server.is_ready():
            time.sleep(0.01)
        return answered, time.monotonic() - started

    rows: Rows = []
    for count in (1, options.models):
        with scratch() as repository:
            for index in range(count):
                add_onnx_model(repository, f"model{index}")
            with serve(repository) as server:
                found = [recover(server, f"model{count // 2}") for _ in range(options.rounds)]
        answered, ready = map(statistics.median, zip(*found, strict=True))
        rows.append({"Models": count, "One answers (s)": answered, "All are ready (s)": ready})
    return rows


def cores(options: Namespace) -> Rows:
    def rate(server: Server, model: str) -> float:
        count, started = 0, time.monotonic()
        while (elapsed := time.monotonic() - started) < options.seconds:
            server.call(f"/v2/models/{model}/infer", _BODY)
            count += 1
        return count / elapsed

    rows: Rows = []
    for library in ("PyTorch", "NumPy"):
        with scratch() as repository, ExitStack() as stack, ThreadPoolExecutor() as clients:
            config = "max_batch_size: 1", tensors(), parameter("library", library)
            for name in "ab":
                add_python_model(repository, name, "threaded", *config)
            servers = {
                pools: stack.enter_context(serve(repository, environment=variables))
                for pools, variables in POOLS.items()
            }
            rates = defaultdict(list)
            for pools, server in [*servers.items()] * options.rounds:
                for models in ("a", "ab"):
                    rates[pools, models].append(sum(clients.map(rate, [server] * 2, models)))
        rows += [
            {
                "Library": library,
                "Pools": pools,
                "One model (requests/s)": statistics.median(rates[pools, "a"]),
                "Two together": statistics.median(rates[pools, "ab"]),
            }
            for pools in POOLS
        ]
    return rows


CASES = {case.__name__: case for case in (crossing, many, crash, cores)}


def main() -> None:
    parser = report.parser(__doc__, seconds=1, rounds=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", type=int, default=1000, help="for many and crash")
    options = parser.parse_args()
    for name in options.cases:
        print(report.table(CASES[name](options)), flush=True)


if __name__ == "__main__":
    main()
