"""Makes varied requests, and their bodies as tritonclient would write them."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

SMALL = ((1, 16), (2, 16), (3, 16))
Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Request:
    id: str
    traceparent: str
    user: str
    """The value of its one parameter."""
    values: np.ndarray

    def grpc_message(self, model: str) -> Any:
        message = service_pb2.ModelInferRequest(model_name=model, id=self.id)
        message.parameters["user"].string_param = self.user
        message.inputs.add(name="x", datatype="FP32", shape=self.values.shape)
        message.raw_input_contents.append(self.values.tobytes())
        return message

    def http_body(self, *, binary: bool) -> tuple[bytes, bytes]:
        """The JSON, and the bytes that follow it."""
        x: dict[str, Any] = {"name": "x", "shape": self.values.shape, "datatype": "FP32"}
        parameters: dict[str, Any] = {"user": self.user}
        if binary:
            x["parameters"] = {"binary_data_size": self.values.nbytes}
            parameters["binary_data_output"] = True
        else:
            x["data"] = self.values.ravel().tolist()
        fields = {"id": self.id, "inputs": [x], "parameters": parameters}
        text = json.dumps(fields, separators=(",", ":")).encode()
        return text, self.values.tobytes() if binary else b""


@cache
def requests(count: int, shapes: Shapes = SMALL) -> Sequence[Request]:
    """The same on every run."""
    choices, numbers = random.Random(0), np.random.default_rng(0)

    def digits(length: int) -> str:
        return choices.randbytes(length // 2).hex()

    return [
        Request(
            id=digits(32),
            traceparent=f"00-{digits(32)}-{digits(16)}-01",
            user=digits(12),
            values=numbers.standard_normal(choices.choice(shapes), np.float32),
        )
        for _ in range(count)
    ]
