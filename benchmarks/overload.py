"""How much of a model's capacity is answered in time, when more than that is asked of it.

The model takes 20 ms for each request. Requests arrive at random, whatever becomes of earlier ones.
Each caller waits a second: gRPC says so in a deadline, and HTTP just closes its connection.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np
import tritonclient.grpc.aio as grpcclient
from tritonclient.utils import InferenceServerException

from benchmarks import report
from benchmarks.repository import add_python_model, parameter, scratch, tensors
from benchmarks.servers import Server, serve

PATIENCE_SECS = 1
# The queue's filling is not measured: until then, any server answers in time.
SETTLING_SECS = 3

Ask = Callable[[], Awaitable[bool]]


def over_http(address: str) -> Ask:
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]})
    head = f"POST /v2/models/slow/infer HTTP/1.1\r\nHost: {address}\r\nContent-Length: {len(body)}"

    async def ask() -> bool:
        reader, writer = await asyncio.open_connection(*address.split(":"))
        try:
            writer.write(f"{head}\r\n\r\n{body}".encode())
            return b" 200 " in await asyncio.wait_for(reader.readline(), PATIENCE_SECS)
        except TimeoutError:
            return False
        finally:
            writer.close()

    return ask


def over_grpc(client: grpcclient.InferenceServerClient) -> Ask:
    tensor = grpcclient.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))

    async def ask() -> bool:
        try:
            return bool(await client.infer("slow", [tensor], client_timeout=PATIENCE_SECS))
        except InferenceServerException:
            return False

    return ask


async def capacity_of(ask: Ask) -> float:
    async def in_turn() -> None:
        for _ in range(25):
            assert await ask()

    began = time.monotonic()
    await asyncio.gather(*(in_turn() for _ in range(4)))
    return 100 / (time.monotonic() - began)


async def offer(ask: Ask, per_second: float, seconds: float) -> list[float]:
    """The latencies of the answers that came in time, during `seconds` after the settling."""
    chance = random.Random(0)
    latencies, calls = [], []
    due = time.monotonic()
    start, end = due + SETTLING_SECS, due + SETTLING_SECS + seconds

    async def call(sent: float) -> None:
        if await ask() and start <= time.monotonic() < end:
            latencies.append(time.monotonic() - sent)

    while (due := due + chance.expovariate(per_second)) < end:
        await asyncio.sleep(due - time.monotonic())
        calls.append(asyncio.create_task(call(time.monotonic())))
    await asyncio.gather(*calls)
    return latencies


async def measure(server: Server, protocol: str, load: float, seconds: float) -> dict[str, object]:
    async with grpcclient.InferenceServerClient(server.address["grpc"]) as client:
        ask = over_grpc(client) if protocol == "grpc" else over_http(server.address["http"])
        capacity = await capacity_of(ask)
        latencies = await offer(ask, load * capacity, seconds)
    return {
        "Protocol": protocol,
        "Load": load,
        "Capacity (/s)": capacity,
        "Share answered in time": len(latencies) / seconds / capacity,
        "p50 of those (ms)": 1000 * statistics.median(latencies) if latencies else "",
    }


def main() -> None:
    parser = report.parser(__doc__, seconds=5)
    parser.add_argument("--loads", type=float, nargs="+", default=[3, 10], help="times capacity")
    options = parser.parse_args()

    rows = []
    with scratch() as repository:
        add_python_model(repository, "slow", "sleep", tensors("1"), parameter("seconds", 0.02))
        for protocol in ("grpc", "http"):
            for load in options.loads:
                with serve(repository) as server:
                    rows.append(asyncio.run(measure(server, protocol, load, options.seconds)))
    print(report.table(rows))


if __name__ == "__main__":
    main()
