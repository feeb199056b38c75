"""Whether the server and its child processes keep their memory flat under long work.

Each case runs a tenth of its length to warm up, and is then watched for the whole length.
"""

from collections.abc import Callable
from functools import partial

from benchmarks import report
from benchmarks.clients import grpc_request, grpc_stub, open_stream
from benchmarks.memory import watch_memory
from benchmarks.repository import (
    BATCHING,
    DECOUPLED,
    add_onnx_model,
    add_python_model,
    parameter,
    scratch,
    tensors,
)
from benchmarks.servers import serve
from benchmarks.varied import Varied


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="over each protocol")
    parser.add_argument("--responses", type=int, default=100_000, help="in one stream")
    parser.add_argument("--calls", type=int, default=1000, help="of 4 MB, in one execute")
    parser.add_argument("--cycles", type=int, default=500, help="of load, infer and unload")
    options = parser.parse_args()

    with scratch() as repository:
        add_python_model(repository, "small", "identity", BATCHING, tensors())
        add_python_model(repository, "large", "identity", tensors("-1"))
        add_python_model(repository, "discard", "discard", tensors("1"))
        add_onnx_model(repository, "reloaded", width=1000)
        add_onnx_model(repository, "resident")  # It keeps the host from ending at each unload.
        sizes = parameter("responses", options.responses * 11 // 10), parameter("floats", 16)
        add_python_model(repository, "stream", "stream", DECOUPLED, tensors(), *sizes)

        explicit = "--model-control-mode=explicit", "--load-model=*"
        with (
            serve(repository, *explicit) as server,
            grpc_stub(server) as stub,
            open_stream(server) as stream,
        ):
            # Its model waits for the reader, which is the first case.
            stream.send([grpc_request("stream", [0] * 16)])

            def requests(protocol: str) -> Callable[[int], object]:
                return partial(Varied("small", protocol).send, server)

            def discard(count: int) -> None:
                stub.ModelInfer(grpc_request("discard", [count]))

            def cycle(count: int) -> None:
                for _ in range(count):
                    server.call("/v2/repository/models/reloaded/load", b"")
                    stub.ModelInfer(grpc_request("reloaded", [[0] * 1000]))
                    server.call("/v2/repository/models/reloaded/unload", b"")

            rows = []
            for title, length, work in [
                ("responses in one stream", options.responses, stream.read),
                ("HTTP requests", options.requests, requests("http")),
                ("gRPC requests", options.requests, requests("grpc")),
                ("BLS results dropped in one execute", options.calls, discard),
                ("loads and unloads of a 4 MB ONNX model", options.cycles, cycle),
            ]:
                work(length // 10)
                with watch_memory(server) as readings:
                    work(length)
                row: dict[str, object] = {"Case": f"{length:,} {title}"}
                for part, sizes_mb in zip(
                    ("Server", "Workers"), zip(*readings, strict=True), strict=True
                ):
                    start, end, peak = sizes_mb[0], sizes_mb[-1], max(sizes_mb)
                    row[f"{part}: start, end, peak (MB)"] = f"{start:.1f}, {end:.1f}, {peak:.1f}"
                rows.append(row)
    print(report.table(rows))


if __name__ == "__main__":
    main()
