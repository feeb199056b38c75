"""The server inside another program: an engine on a thread of its own, with no ports."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from operator import methodcaller
from queue import SimpleQueue
from typing import Any, Self, TypedDict, TypeVar, Unpack

import numpy as np
import numpy.typing as npt

from tritoncore.api import ServerApi
from tritoncore.config import config_to_dict
from tritoncore.engine import Engine
from tritoncore.errors import Code, ServingError, as_serving_error, invalid
from tritoncore.messages import Call, InferRequest, InferResponse, OnResponse, Parameters
from tritoncore.settings import Settings
from tritoncore.tensors import DeviceTensor, Tensor

T = TypeVar("T")
Folder = str | os.PathLike[str]
Inputs = Mapping[str, npt.ArrayLike | DeviceTensor]


class RequestOptions(TypedDict, total=False):
    model_version: str
    id: str
    outputs: Sequence[str]
    parameters: Parameters
    priority: int
    timeout_us: int
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool
    device_outputs: bool


class Server:
    """Serves a model repository inside a `with` or `async with` block.

    Any thread and any event loop may call it. Inputs are not copied, so leave them unchanged until
    the call has ended. Failures raise `ServingError`.

    `settings` are the flags of `tritoncore serve`, with underscores. `backends` adds plugin modules
    by name, ahead of those that are installed.
    """

    def __init__(
        self,
        repository: Folder | Sequence[Folder],
        *,
        backends: Mapping[str, object] | None = None,
        **settings: Any,
    ) -> None:
        folders = [repository] if isinstance(repository, str | os.PathLike) else repository
        self._settings = Settings(model_repository=[os.fspath(f) for f in folders], **settings)
        self._backends = backends
        self._engine: Engine | None = None
        # Held while work is handed to the loop, so that none arrives after the loop's last turn.
        self._handover = threading.RLock()

    def __enter__(self) -> Self:
        if self._engine is not None:
            raise ServingError("this server is running already", Code.ALREADY_EXISTS)
        made: Future[Engine] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._live(made),), name="tritoncore", daemon=True
        )
        self._thread.start()
        self._engine = made.result()
        try:
            self._wait(lambda engine: engine.start())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Lets accepted requests finish, then unloads every model."""
        if (engine := self._engine) is None:
            return
        try:
            self._wait(lambda engine: engine.stop())
        finally:
            with self._handover:
                self._engine = None
                engine.loop.call_soon_threadsafe(self._done.set)
            self._thread.join(self._settings.exit_timeout_secs)

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def infer(self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]) -> InferResponse:
        with closing(self._responses(_request(model, inputs, options), False)) as responses:
            return next(responses)

    async def infer_async(
        self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]
    ) -> InferResponse:
        async with aclosing(self._responses_async(_request(model, inputs, options), False)) as each:
            return await anext(each)

    def stream(
        self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]
    ) -> Generator[InferResponse, None, None]:
        """A model's responses as they come, from the first `next`. Closing it cancels the rest."""
        return self._responses(_request(model, inputs, options), True)

    def stream_async(
        self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]
    ) -> AsyncGenerator[InferResponse, None]:
        return self._responses_async(_request(model, inputs, options), True)

    def load_model(self, name: str) -> None:
        """Needs `model_control_mode="explicit"`, as does `unload_model`."""
        self._wait(lambda engine: engine.load_model(name))

    def unload_model(self, name: str) -> None:
        self._wait(lambda engine: engine.unload_model(name))

    def is_model_ready(self, name: str, version: str = "") -> bool:
        return self._read(lambda engine: engine.is_model_ready(name, version))

    def model_config(self, name: str, version: str = "") -> dict[str, Any]:
        """The completed config, in the form that the HTTP route gives."""
        return self._read(lambda engine: config_to_dict(engine.model(name, version).config))

    @property
    def api(self) -> ServerApi:
        """What frontends and routes are built on. It is to be used on its own `loop`."""
        return self._running()

    def metrics(self) -> str:
        """The Prometheus page."""
        return self._running().metrics.render().decode()

    async def _live(self, made: Future[Engine]) -> None:
        self._done = asyncio.Event()
        try:
            made.set_result(Engine(self._settings, self._backends))
        except Exception as error:
            made.set_exception(error)
        else:
            await self._done.wait()

    def _running(self) -> Engine:
        if self._engine is None:
            message = "the server is not running: use it inside a `with` block"
            raise ServingError(message, Code.UNAVAILABLE)
        return self._engine

    def _wait(self, work: Callable[[Engine], Coroutine[Any, Any, T]]) -> T:
        with self._handover:
            engine = self._running()
            future = asyncio.run_coroutine_threadsafe(work(engine), engine.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _read(self, look: Callable[[Engine], T]) -> T:
        async def on_loop(engine: Engine) -> T:
            return look(engine)

        return self._wait(on_loop)

    def _call(self, request: InferRequest, deliver: OnResponse, streaming: bool) -> "_RemoteCall":
        with self._handover:
            return _RemoteCall(self._running(), request, deliver, streaming)

    def _responses(
        self, request: InferRequest, streaming: bool
    ) -> Generator[InferResponse, None, None]:
        arrived: SimpleQueue[InferResponse] = SimpleQueue()
        with closing(self._call(request, arrived.put, streaming)) as call:
            while not call.ended:
                if call.take(response := arrived.get()):
                    yield response

    async def _responses_async(
        self, request: InferRequest, streaming: bool
    ) -> AsyncGenerator[InferResponse, None]:
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[InferResponse] = asyncio.Queue()

        def deliver(response: InferResponse) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(arrived.put_nowait, response)

        with closing(self._call(request, deliver, streaming)) as call:
            while not call.ended:
                if call.take(response := await arrived.get()):
                    yield response


class _RemoteCall:
    """A `Call` that is used from outside the engine's loop."""

    def __init__(
        self, engine: Engine, request: InferRequest, deliver: OnResponse, streaming: bool
    ) -> None:
        self.ended = False
        self._streaming = streaming
        self._post = engine.runtime.mailbox.post
        self._call: Call | None = None

        def submit(_: None) -> None:
            window = engine.stream_window if streaming else None
            try:
                self._call = engine.submit(request, deliver, window=window)
            except Exception as error:
                refusal = as_serving_error(error)
                deliver(InferResponse(request.model_name, "", request.id, {}, None, refusal))

        self._post(submit, None)

    def take(self, response: InferResponse) -> bool:
        """Raises the response's error, or says whether it is more than a stream's final flag."""
        self.ended = response.final
        if not self.ended:
            self._post(self._forward, methodcaller("mark_read"))
        if response.error:
            raise response.error
        return bool(response.outputs or response.parameters) or not self._streaming

    def close(self) -> None:
        if not self.ended:
            self._post(self._forward, methodcaller("cancel"))

    def _forward(self, action: Callable[[Call], None]) -> None:
        if self._call:
            action(self._call)


def _request(model: str, inputs: Inputs, options: RequestOptions) -> InferRequest:
    tensors = {name: _tensor(name, value) for name, value in inputs.items()}
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    request = InferRequest(model, tensors, nbytes=nbytes, **options)
    # The frontends' decoders see to these types; the schedulers rely on them.
    request.model_version = str(request.model_version)
    request.priority = _whole("priority", request.priority)
    request.timeout_us = _whole("timeout_us", request.timeout_us)
    if not isinstance(request.sequence_id, str):
        request.sequence_id = _whole("sequence_id", request.sequence_id)
    request.sequence_start = bool(request.sequence_start)
    request.sequence_end = bool(request.sequence_end)
    return request


def _whole(name: str, value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if value == (whole := int(value)) and 0 <= whole < 2**64:
            return whole
    raise invalid(f"{name} is {value!r:.80}, but must be a whole number, 0 or more")


def _tensor(name: str, value: npt.ArrayLike | DeviceTensor) -> Tensor:
    if isinstance(value, DeviceTensor):
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array
    # Through objects, because NumPy's own string types drop trailing zero bytes.
    texts = np.array(value, object)
    for index, item in np.ndenumerate(texts):
        if not isinstance(item, str | bytes):
            raise invalid(f"input '{name}' holds {type(item).__name__} where text was expected")
        texts[index] = item.encode() if isinstance(item, str) else bytes(item)
    return texts
