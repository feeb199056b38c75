"""The most requests a second that one server process takes, beside the real Triton.

perf_analyzer needs about as much CPU as the server does, so this uses h2load (Debian's
nghttp2-client), which needs far less. The models are those of the main comparison.
"""

import json
import re
import statistics
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report
from benchmarks.clients import grpc_request
from benchmarks.compare import start_both
from benchmarks.peer import commands_folder
from benchmarks.repository import scratch
from benchmarks.servers import Server

MODELS = {"small": "16 floats, Python", "onnx": "16 floats, ONNX"}
IN_FLIGHT = 128


def h2load_arguments(server: Server, model: str, protocol: str, body: Path) -> list[str]:
    if protocol == "gRPC":
        message = grpc_request(model).SerializeToString()
        body.write_bytes(b"\0" + len(message).to_bytes(4, "big") + message)
        return [
            *("--clients=4", f"--max-concurrent-streams={IN_FLIGHT // 4}"),
            *("--header=content-type: application/grpc", "--header=te: trailers"),
            f"http://{server.address['grpc']}/inference.GRPCInferenceService/ModelInfer",
        ]
    x = {"name": "x", "datatype": "FP32", "shape": [1, 16], "parameters": {"binary_data_size": 64}}
    head = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}}).encode()
    body.write_bytes(head + bytes(64))
    return [
        *("--h1", f"--clients={IN_FLIGHT}"),
        f"--header=Inference-Header-Content-Length: {len(head)}",
        f"http://{server.address['http']}/v2/models/{model}/infer",
    ]


def per_second(server: Server, model: str, protocol: str, seconds: float) -> float:
    with scratch() as folder:
        body = folder / "body"
        arguments = h2load_arguments(server, model, protocol, body)
        before = server.successes(model)
        command = ["h2load", f"--duration={round(seconds * 1000)}ms", f"--data={body}", *arguments]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"([\d.]+) req/s.*?(\d+) succeeded", output, re.DOTALL)
    # To h2load, a gRPC error is a success too. Triton may not count the last few, as h2load leaves.
    counted = server.successes(model) - before
    if not found or counted + IN_FLIGHT < int(found[2]):
        raise RuntimeError(f"{server.process.name()} counted only {counted} successes:\n{output}")
    return float(found[1])


def main() -> None:
    options = report.parser(__doc__, peer=True, seconds=3, rounds=3).parse_args()
    rates = defaultdict(list)
    cases = [(model, protocol) for model in MODELS for protocol in ("HTTP", "gRPC")]
    with ExitStack() as stack:
        servers = start_both(stack, commands_folder(options.peer), set(MODELS))
        for _ in range(options.rounds):
            for case in cases:
                for name, server in servers.items():
                    rates[case, name].append(per_second(server, *case, options.seconds))
    rows = []
    for case in cases:
        ours, theirs = (statistics.median(rates[case, name]) for name in servers)
        about = {"Workload": MODELS[case[0]], "Protocol": case[1]}
        rows.append(about | {"tritoncore": ours, "Triton": theirs, "Ratio": ours / theirs})
    print(report.table(rows))


if __name__ == "__main__":
    main()
