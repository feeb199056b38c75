"""How the time for a large request grows with its size, and what other clients feel meanwhile.

The bystander sends a varied JSON request to an ONNX model, rests a millisecond, and sends another.
It has a process of its own, so that it never waits for the sender of the large requests.
"""

import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.clients import grpc_request, grpc_stub
from benchmarks.repository import add_onnx_model, add_python_model, scratch, tensors
from benchmarks.servers import TIMEOUT, Server, exchange, serve
from benchmarks.varied import pool

Action = Callable[[], object]


def senders(server: Server, stub: Any, megabytes: float) -> dict[str, Action]:
    """Each sends one request of about that size, which is encoded beforehand."""

    def post(body: bytes, headers: dict[str, str] | None = None) -> None:
        with closing(HTTPConnection(server.address["http"], timeout=TIMEOUT)) as connection:
            exchange(connection, "/v2/models/sink/infer", body, headers)

    def envelope(count: int, **fields: object) -> bytes:
        tensor = {"name": "x", "datatype": "FP32", "shape": [count], **fields}
        return json.dumps({"inputs": [tensor]}, separators=(",", ":")).encode()

    values = np.random.default_rng(0).random(int(megabytes * 1e6 / 4))
    # Seven decimals and a comma take ten bytes.
    numbers = values[: int(megabytes * 1e5)].round(7).tolist()
    text = envelope(len(numbers), data=numbers)
    raw = values.astype(np.float32).tobytes()
    header = envelope(len(values), parameters={"binary_data_size": len(raw)})
    binary, message = header + raw, grpc_request("sink", values)
    return {
        "HTTP JSON": lambda: post(text),
        "HTTP binary": lambda: post(binary, {"Inference-Header-Content-Length": str(len(header))}),
        "gRPC": lambda: stub.ModelInfer(message),
    }


def timed(action: Action) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def stand_by(address: str, pipe: Connection) -> None:
    """Runs until it is told to stop, and then sends back its latencies in milliseconds."""
    upcoming = itertools.cycle(
        [
            (r.http_body(binary=False)[0], {"traceparent": r.traceparent})
            for r in pool.requests(5000)
        ]
    )
    with closing(HTTPConnection(address, timeout=TIMEOUT)) as connection:

        def ask() -> None:
            exchange(connection, "/v2/models/small/infer", *next(upcoming))

        latencies = [timed(ask)]
        pipe.send("started")
        while not pipe.poll(0.001):
            latencies.append(timed(ask))
    pipe.send(latencies[1:] or latencies)


def latency_beside(server: Server, title: str, action: Action, rounds: int) -> dict[str, object]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    bystander = context.Process(target=stand_by, args=(server.address["http"], theirs), daemon=True)
    bystander.start()
    theirs.close()
    ours.recv()
    for _ in range(rounds):
        action()
    ours.send("stop")
    p50, p99, worst = np.percentile(ours.recv(), [50, 99, 100])
    bystander.join()
    return {"Bystander, beside": title, "p50 (ms)": p50, "p99 (ms)": p99, "Worst (ms)": worst}


def main() -> None:
    parser = report.parser(__doc__, rounds=3)
    parser.add_argument("--megabytes", type=float, default=60, help="a tenth is measured too")
    options = parser.parse_args()
    size, rounds = options.megabytes, options.rounds

    with scratch() as repository:
        add_onnx_model(repository, "small")
        add_onnx_model(repository, "heavy", width=int((size * 1e6 / 4) ** 0.5))
        add_python_model(repository, "sink", "first_value", tensors("-1", "1"))
        add_python_model(repository, "python", "identity", tensors())
        flags = "--model-control-mode=explicit", "--load-model=small", "--load-model=sink"
        with serve(repository, *flags) as server, grpc_stub(server) as stub:
            tenth, whole = senders(server, stub, size / 10), senders(server, stub, size)
            growth: list[dict[str, object]] = []
            for protocol in whole:
                pairs = [
                    (timed(tenth[protocol]), timed(whole[protocol])) for _ in range(rounds + 1)
                ]
                short, long = map(statistics.median, zip(*pairs[1:], strict=True))
                growth.append(
                    {
                        "Request": protocol,
                        f"{size / 10:g} MB (ms)": short,
                        f"{size:g} MB (ms)": long,
                        "Ratio": long / short,
                    }
                )
            print(report.table(growth), flush=True)

            def reload(model: str) -> None:
                for verb in ("load", "unload"):
                    server.call(f"/v2/repository/models/{model}/{verb}", b"{}")

            actions: dict[str, Action] = {
                "nothing": lambda: time.sleep(0.5),
                **{f"{size:g} MB of {protocol}": send for protocol, send in whole.items()},
                f"loading a {size:g} MB ONNX model": lambda: reload("heavy"),
                "loading a Python model": lambda: reload("python"),
            }
            print(report.table([latency_beside(server, *item, rounds) for item in actions.items()]))


if __name__ == "__main__":
    main()
