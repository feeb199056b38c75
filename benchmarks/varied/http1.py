"""HTTP/1.1, with one request at a time on each connection."""

import re
from collections.abc import Sequence
from time import perf_counter

import numpy as np
from tritonclient.http import InferResult

from benchmarks.varied.connection import BadAnswer, Connection, Prepared
from benchmarks.varied.pool import Request

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_JSON_LENGTH = re.compile(rb"\r\ninference-header-content-length: *(\d+)", re.IGNORECASE)


def prepare(model: str, requests: Sequence[Request], *, binary: bool) -> list[Prepared]:
    prepared = []
    for request in requests:
        text, raw = request.http_body(binary=binary)
        lines = [
            f"POST /v2/models/{model}/infer HTTP/1.1",
            "Host: localhost",
            "User-Agent: tritoncore-benchmarks",
            f"Content-Type: application/{'octet-stream' if binary else 'json'}",
            f"Content-Length: {len(text) + len(raw)}",
            f"traceparent: {request.traceparent}",
        ]
        if binary:
            lines.append(f"Inference-Header-Content-Length: {len(text)}")
        head = "\r\n".join([*lines, "", ""]).encode()
        prepared.append(Prepared(request, request.id.encode(), (head + text + raw,)))
    return prepared


class HttpConnection(Connection):
    def start(self, in_flight: int) -> None:
        self._send()

    def received(self, data: bytes) -> None:
        self.unread = data = self.unread + data
        head_end = data.find(b"\r\n\r\n")
        if head_end < 0:
            return
        length = _LENGTH.search(data, 0, head_end)
        if length and len(data) < head_end + 4 + int(length[1]):
            return
        if not length or not data.startswith(b"HTTP/1.1 200 "):
            raise BadAnswer(f"expected status 200 and a Content-Length, but got {data}")
        self.unread = b""
        self.record(self._awaited, self._started, data)
        self._send()

    def _send(self) -> None:
        run, self._started = self.run, perf_counter()
        if self._started < run.deadline and run.sent < run.limit:
            run.sent += 1
            self._awaited = next(self.upcoming)
            self.socket.sendall(self._awaited.parts[0])

    @staticmethod
    def decode(answer: bytes) -> tuple[str, str, np.ndarray]:
        head, _, body = answer.partition(b"\r\n\r\n")
        length = _JSON_LENGTH.search(head)
        result = InferResult.from_response_body(body, header_length=length and int(length[1]))
        [output] = result.get_response()["outputs"]
        return result.get_response()["id"], output["name"], result.as_numpy(output["name"])
