"""The local response cache: least recently used first out, within a limit in bytes."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic_ns
from typing import NamedTuple, cast

import numpy as np

from tritoncore.errors import Code, ServingError
from tritoncore.messages import InferResponse, Parameters
from tritoncore.scheduling.job import Job
from tritoncore.scheduling.lookup import Model
from tritoncore.tensors import Array, Tensor, size_in_memory, to_raw

# Larger requests are hashed on a thread.
_INLINE_BYTES = 128 << 10
# Roughly what the Python objects around a tensor take, so that tiny entries are bounded too.
_OVERHEAD_BYTES = 300

_Key = tuple[tuple[Model, ...], bytes]


class _Entry(NamedTuple):
    outputs: dict[str, Tensor]
    parameters: Parameters | None
    nbytes: int


def _digest(job: Job) -> bytes:
    """Parameters count too: a model may answer by them, and forwarded headers are among them."""
    digest = hashlib.sha256(repr((sorted(job.wanted), sorted(job.parameters.items()))).encode())
    for name in sorted(job.inputs):
        array = cast("Array", job.inputs[name])
        raw = to_raw(array)
        digest.update(repr((name, array.dtype.name, array.shape, len(raw))).encode())
        digest.update(raw)
    return digest.digest()


class ResponseCache:
    """For the loop only."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()

    def entry_count(self) -> int:
        return len(self._entries)

    def serve(self, model: Model, job: Job, enqueue: Callable[[Job], None]) -> None:
        """Answers the job from the cache, or enqueues it and keeps its response."""
        if job.has_device_inputs():
            enqueue(job)
        elif sum(map(size_in_memory, job.inputs.values())) <= _INLINE_BYTES:
            self._look_up(model, job, _digest(job), enqueue)
        else:
            hashing = asyncio.get_running_loop().run_in_executor(None, _digest, job)
            hashing.add_done_callback(lambda done: self._resume(model, job, done.result(), enqueue))

    def forget(self, model: Model) -> None:
        for key in [key for key in self._entries if model in key[0]]:
            self.nbytes -= self._entries.pop(key).nbytes

    def _resume(
        self, model: Model, job: Job, digest: bytes, enqueue: Callable[[Job], None]
    ) -> None:
        try:
            if job.cancelled:
                raise ServingError("the request was cancelled", Code.CANCELLED)
            self._look_up(model, job, digest, enqueue)
        except ServingError as error:
            job.refuse(error, "REJECTED")

    def _look_up(
        self, model: Model, job: Job, digest: bytes, enqueue: Callable[[Job], None]
    ) -> None:
        key = model.parts(), digest
        entry = self._entries.get(key)
        model.stats.record_cache(entry is not None, monotonic_ns() - job.accepted_ns)
        if entry:
            self._entries.move_to_end(key)
            job.cache_hit = True
            job.respond(entry.outputs, entry.parameters and dict(entry.parameters))
            return
        on_response = job.on_response

        def keep(response: InferResponse) -> None:
            if response.error is None:
                self._insert(key, response)
            on_response(response)

        job.on_response = keep
        enqueue(job)

    def _insert(self, key: _Key, response: InferResponse) -> None:
        tensors = response.outputs.values()
        nbytes = sum(map(size_in_memory, tensors)) + _OVERHEAD_BYTES * (len(tensors) + 1)
        on_host = all(isinstance(tensor, np.ndarray) for tensor in tensors)
        if nbytes > self.limit or key in self._entries or not on_host:
            return
        # Copies, since an output may be a view of its batch or of a backend's buffer.
        outputs: dict[str, Tensor] = {}
        for name, tensor in response.outputs.items():
            outputs[name] = copy = np.array(tensor)
            copy.flags.writeable = False
        parameters = response.parameters and dict(response.parameters)
        self._entries[key] = _Entry(outputs, parameters, nbytes)
        self.nbytes += nbytes
        while self.nbytes > self.limit:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
