"""ModelInfer, and the steps that ModelStreamInfer shares with it."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tritoncore.api import SharedMemory
from tritoncore.errors import ServingError
from tritoncore.messages import InferRequest, InferResponse
from tritoncore.tensors import on_host
from tritoncore_frontends.common.classification import classify
from tritoncore_frontends.common.limits import Limits
from tritoncore_frontends.common.parameters import forward_headers
from tritoncore_frontends.grpc.calls import Incoming, Metadata, UnaryCall, reportable
from tritoncore_frontends.grpc.decoding import Delivery, RequestDecoder, identify
from tritoncore_frontends.grpc.encoding import Values, encode_response

if TYPE_CHECKING:
    from tritoncore.engine import Engine
    from tritoncore.scheduling import ServedModel


class Inference:
    def __init__(
        self,
        engine: "Engine",
        options: argparse.Namespace,
        shared_memory: SharedMemory,
        secret_headers: Collection[str],
    ) -> None:
        self.engine = engine
        self.max_stream_requests: int = options.grpc_max_stream_requests
        self.window = engine.stream_window
        if options.grpc_max_response_pool_size:
            self.window = replace(self.window, count=options.grpc_max_response_pool_size)
        self._decoder = RequestDecoder(Limits.from_options(options), shared_memory)
        self._forward_pattern = options.grpc_header_forward_pattern
        self._secret_headers = secret_headers

    def model_infer(self, call: UnaryCall, wire: Incoming) -> None:
        request, delivery = self.decode(wire, call.metadata)
        if delivery and not (delivery.classes or delivery.spans):
            delivery = None
        # Taken now, because the model may be unloaded by the time that it answers.
        model = self.find_model(request) if delivery else None
        on_response = partial(self._reply, call, delivery, model)
        call.on_cancel = self.engine.submit(request, on_response).cancel

    def _reply(
        self,
        call: UnaryCall,
        delivery: Delivery | None,
        model: "ServedModel | None",
        response: InferResponse,
    ) -> None:
        if response.error:
            call.fail(response.error)
            return
        try:
            placed = self.deliver(response, delivery, model) if delivery else None
            call.reply(encode_response(response, placed))
        except Exception as error:
            call.fail(reportable(error))

    def decode(self, wire: Incoming, metadata: Metadata) -> tuple[InferRequest, Delivery | None]:
        """The request to submit. A refusal is counted here, as the engine never sees it."""
        try:
            request, delivery = self._decoder.decode(wire)
        except ServingError:
            about = identify(wire)
            self.engine.count_refusal(about.model_name, about.model_version)
            raise
        if self._forward_pattern:
            texts = [(name, value) for name, value in metadata if isinstance(value, str)]
            forward_headers(request, texts, self._forward_pattern, self._secret_headers)
        if self.engine.tracer.active:
            request.trace_parent = str(dict(metadata).get("traceparent", ""))
        return request, delivery

    def find_model(self, about: InferRequest | InferResponse) -> "ServedModel | None":
        """None for a model that is not loaded, though the request may yet cause it to be."""
        try:
            return self.engine.model(about.model_name, about.model_version)
        except ServingError:
            return None

    def deliver(
        self, response: InferResponse, delivery: Delivery, model: "ServedModel | None"
    ) -> dict[str, Values]:
        """Classifies outputs in place, and writes others to shared memory. Describes the latter."""
        placed: dict[str, Values] = {}
        for name, tensor in response.outputs.items():
            if span := delivery.spans.get(name):
                placed[name] = span.write(name, tensor)
        if delivery.classes:
            model = model or self.engine.model(response.model_name, response.model_version)
            outputs = response.outputs = dict(response.outputs)
            for name in delivery.classes.keys() & outputs.keys():
                outputs[name] = classify(
                    name,
                    on_host(outputs[name]),
                    delivery.classes[name],
                    model.labels.get(name, ()),
                    batched=model.config.max_batch_size > 0,
                )
        return placed
