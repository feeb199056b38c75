"""Clients for the loads that need grpcio: large messages, bursts, and readers that stall."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from benchmarks.servers import Server
from benchmarks.varied import pool


def grpc_request(model: str, values: Any, *, request_id: str = "") -> Any:
    x = np.asarray(values, np.float32)
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    request.inputs.add(name="x", datatype="FP32", shape=x.shape)
    request.raw_input_contents.append(x.tobytes())
    return request


def varied_messages(model: str, count: int, shapes: pool.Shapes = pool.SMALL) -> list[Any]:
    return [request.grpc_message(model) for request in pool.requests(count, shapes)]


@contextmanager
def grpc_stub(server: Server) -> Iterator[Any]:
    # With probing, the client's own window would grow, and hide a stall from the server.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.address["grpc"], options) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


class Stream:
    """A ModelStreamInfer call that reads only when it is told to."""

    def __init__(self, stub: Any) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call = stub.ModelStreamInfer(iter(self._outbox.get, None))

    def send(self, requests: Sequence[Any]) -> None:
        for request in requests:
            self._outbox.put(request)

    def read(self, count: int) -> None:
        for _ in range(count):
            if error := next(self._call).error_message:
                raise RuntimeError(error)

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()


@contextmanager
def open_stream(server: Server) -> Iterator[Stream]:
    with grpc_stub(server) as stub:
        stream = Stream(stub)
        try:
            yield stream
        finally:
            stream.close()
