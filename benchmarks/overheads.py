"""What the server costs apart from throughput, and whether that cost stays flat.

delay    what a queue delay of 100 us adds to a lone request
idle     CPU time with nothing to do
startup  time until ready and resident size, with one small ONNX model, beside Triton
flat     CPU per request with more clients, and with more models
queued   CPU per request with 10,000 requests pending
"""

import os
import statistics
import time
from argparse import Namespace
from collections import defaultdict

from benchmarks import report
from benchmarks.clients import grpc_request, open_stream, varied_messages
from benchmarks.load import WARM_UP_SECS, medians
from benchmarks.peer import commands_folder
from benchmarks.repository import BATCHING, add_onnx_model, add_python_model, scratch, tensors
from benchmarks.servers import OURS, serve
from benchmarks.varied import Varied

Rows = list[dict[str, object]]


def delay(options: Namespace) -> Rows:
    with scratch() as repository:
        for us in (0, 100):
            batcher = f"dynamic_batching {{ max_queue_delay_microseconds: {us} }}"
            add_onnx_model(repository, f"delay{us}", batching=f"max_batch_size: 32 {batcher}")
        with serve(repository) as server:
            cases = {f"{us} µs": (server, Varied(f"delay{us}", concurrency=1)) for us in (0, 100)}
            found = medians(cases, options.rounds, options.seconds)
    return [
        {
            "Queue delay": title,
            "p50 (µs)": result.p50_us,
            "p99 (µs)": result.p99_us,
            "Added to p50 (µs)": result.p50_us - found["0 µs"].p50_us,
        }
        for title, result in found.items()
    ]


def idle(options: Namespace) -> Rows:
    with scratch() as repository:
        add_onnx_model(repository, "onnx")
        add_python_model(repository, "python", "identity", BATCHING, tensors())
        with serve(repository) as server:
            Varied("onnx", "http").measure(server, WARM_UP_SECS)
            Varied("python", "grpc").measure(server, WARM_UP_SECS)
            time.sleep(1)
            before, seconds = sum(server.cpu_secs()), options.seconds * options.rounds * 2
            time.sleep(seconds)
            used = sum(server.cpu_secs()) - before
    return [{"Seconds idle": seconds, "CPU (ms, in ticks of 10)": round(used * 1000)}]


def startup(options: Namespace) -> Rows:
    commands = {
        "tritoncore": OURS,
        "Triton, by model.py": [f"{commands_folder(options.peer)}/tritonserver"],
    }
    rounds = defaultdict(list)
    for _ in range(options.rounds):
        for name, command in commands.items():
            with scratch() as repository:
                add_onnx_model(repository, "onnx", wrap=command != OURS)
                with serve(repository, command=command) as server:
                    Varied("onnx", concurrency=1).measure(server, WARM_UP_SECS)
                    sizes = *server.resident_mb(), server.proportional_mb()
                    rounds[name].append((server.startup_secs, *sizes))
    columns = ("Ready after (s)", "Server (MB)", "Workers (MB)", "Proportional, in all (MB)")
    return [
        {"Server": name}
        | dict(zip(columns, map(statistics.median, zip(*found, strict=True)), strict=True))
        for name, found in rounds.items()
    ]


def flat(options: Namespace) -> Rows:
    with scratch() as ten, scratch() as hundred:
        for repository, count in ((ten, 10), (hundred, 100)):
            for index in range(count):
                add_onnx_model(repository, f"model{index}")
        with serve(ten) as few, serve(hundred) as many:
            cases = {}
            for protocol in ("http", "grpc"):
                load, crowd = (Varied("model0", protocol, clients) for clients in (32, 320))
                cases[f"{protocol}, 32 clients, 10 models"] = few, load
                cases[f"{protocol}, 320 clients, 10 models"] = few, crowd
                cases[f"{protocol}, 32 clients, 100 models"] = many, load
            found = medians(cases, options.rounds, options.seconds)
    return [
        {"Case": title, "Requests/s": result.per_second, "CPU per request (µs)": result.cpu_us}
        for title, result in found.items()
    ]


def queued(options: Namespace) -> Rows:
    """The same number of requests, in bursts of two sizes that pile up behind a held one."""
    total = options.queued
    messages, row = varied_messages("gated", total), [[0] * 16]
    rounds = defaultdict(list)
    with scratch() as repository:
        gate = add_python_model(repository, "gated", "gated", BATCHING, tensors()) / "gate"
        os.mkfifo(gate)
        add_onnx_model(repository, "marker")
        flag = f"--grpc-max-stream-requests={total + 2}"
        with serve(repository, flag) as server, open_stream(server) as stream:
            # Until a stream has shown how large its answers are, the server reads little of it.
            stream.send(messages[:1])
            stream.read(1)
            for depth in [total // 50, total] * options.rounds:
                before = sum(server.cpu_secs())
                for start in range(0, total // depth * depth, depth):
                    stream.send([grpc_request("gated", row, request_id="hold")])
                    # This waits until the model has opened the pipe; closing it lets the model go.
                    with gate.open("wb"):
                        # Once the marker has run, all that came before it is pending.
                        markers = server.successes("marker")
                        stream.send([*messages[start : start + depth], grpc_request("marker", row)])
                        time.sleep(0.03)
                        while server.successes("marker") == markers:
                            time.sleep(0.03)
                    stream.read(depth + 2)
                sent = total // depth * (depth + 2)
                rounds[depth].append((sum(server.cpu_secs()) - before) / sent * 1e6)
    return [
        {"Requests pending": depth, "CPU per request (µs)": statistics.median(found)}
        for depth, found in rounds.items()
    ]


CASES = {case.__name__: case for case in (delay, idle, startup, flat, queued)}


def main() -> None:
    parser = report.parser(__doc__, peer=True, seconds=1.5, rounds=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--queued", type=int, default=10_000, help="the depth of the long queue")
    options = parser.parse_args()
    for name in options.cases:
        print(report.table(CASES[name](options)), flush=True)


if __name__ == "__main__":
    main()
