"""Memory behind a stalled gRPC reader, and throughput to a quick one, by response pool size."""

import time

from benchmarks import report
from benchmarks.clients import grpc_request, open_stream
from benchmarks.memory import watch_memory
from benchmarks.peer import commands_folder
from benchmarks.perf_analyzer import PerfAnalyzer
from benchmarks.repository import DECOUPLED, add_python_model, parameter, scratch, tensors
from benchmarks.servers import serve

SMALL_RESPONSES = 1000
POOLS = {
    "1": ["--grpc-max-response-pool-size=1"],
    "default": [],
    "unbounded": [f"--grpc-max-response-pool-size={2**31 - 1}", f"--stream-window-bytes={2**50}"],
}


def main() -> None:
    parser = report.parser(__doc__, peer=True, seconds=5)
    parser.add_argument("--megabytes", type=int, default=1000, help="what the producer sends")
    options = parser.parse_args()
    load = PerfAnalyzer(commands_folder(options.peer), "small", "stream", concurrency=1)

    rows = []
    with scratch() as repository:
        sizes = {"small": (SMALL_RESPONSES, 16), "large": (options.megabytes, 250_000)}
        for name, (responses, floats) in sizes.items():
            config = parameter("responses", responses), parameter("floats", floats)
            add_python_model(repository, name, "stream", DECOUPLED, tensors("16", "-1"), *config)
        for pool, flags in POOLS.items():
            with serve(repository, *flags) as server:
                small = load.measure(server, options.seconds).per_second * SMALL_RESPONSES
                with open_stream(server) as stream, watch_memory(server) as readings:
                    stream.send([grpc_request("large", [0] * 16)])
                    time.sleep(options.seconds)
                    stream.read(options.megabytes)
                with open_stream(server) as stream:
                    started = time.monotonic()
                    stream.send([grpc_request("large", [0] * 16)])
                    stream.read(options.megabytes)
                    large = options.megabytes / (time.monotonic() - started)
            rows.append(
                {
                    "Pool size": pool,
                    "64-byte responses/s": small,
                    "1 MB responses/s": large,
                    "Peak growth with a stalled reader (MB)": max(map(sum, readings))
                    - sum(readings[0]),
                }
            )
    print(report.table(rows))


if __name__ == "__main__":
    main()
