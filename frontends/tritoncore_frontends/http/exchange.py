"""One request, read in full, and the means to answer it. For the server's loop only."""

import asyncio
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tritoncore.api import ServerApi
from tritoncore.errors import Code, ServingError, as_serving_error, shutting_down
from tritoncore_frontends.common.compression import Buffer
from tritoncore_frontends.common.offload import start

logger = logging.getLogger("tritoncore.http")

Fields: TypeAlias = list[tuple[bytes, bytes]]

JSON_TYPE = b"Content-Type: application/json\r\n"
SAFE_METHODS = frozenset({b"GET", b"HEAD", b"OPTIONS"})
# Triton answers 400 for every other code.
_STATUSES = {
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.TOO_LARGE: 413,
    Code.INTERNAL: 500,
    Code.UNSUPPORTED: 501,
    Code.UNAVAILABLE: 503,
}


class HttpError(ServingError):
    """A refusal with a status that no `Code` stands for."""

    def __init__(self, message: str, status: int, headers: bytes = b"") -> None:
        super().__init__(message, Code.INVALID_ARGUMENT)
        self.status = status
        self.headers = headers


def status_of(error: ServingError) -> int:
    return error.status if isinstance(error, HttpError) else _STATUSES.get(error.code, 400)


def error_body(error: ServingError) -> bytes:
    return as_json({"error": error.message})


def as_json(document: object) -> bytes:
    # Unlike msgspec, this takes any text, even the lone surrogates of an undecodable file name.
    return json.dumps(document, separators=(",", ":")).encode()


@dataclass(frozen=True, slots=True)
class About:
    """What /openapi.json says of an endpoint. Bodies and answers are types, by media type."""

    summary: str
    bodies: dict[str, Any]
    answers: dict[str, Any]
    own_document: Callable[[], Any] | None = None
    """Of an app that describes itself."""

    @classmethod
    def json(cls, summary: str, body: Any = None, answer: Any = None) -> "About":
        bodies, answers = ({"application/json": kind} if kind else {} for kind in (body, answer))
        return cls(summary, bodies, answers)


@dataclass(frozen=True, slots=True)
class Endpoint:
    api: str
    """The name by which a key guards it."""
    methods: Collection[str]
    path: str
    handler: Callable[["Exchange"], None]
    allocate: Callable[["Exchange", int], memoryview] | None = None
    """Finds room for a body of this size, before it is read."""
    on_unread: Callable[["Exchange"], None] | None = None
    """Is told of an admitted request that was refused before it reached the handler."""
    describe_error: Callable[[int, str], tuple[int, object]] | None = None
    about: About | None = None
    is_public: bool = False
    """Whether it answers without an API key."""


@dataclass(frozen=True, slots=True)
class Target:
    """What one method and path lead to."""

    endpoint: Endpoint
    path: str
    params: dict[str, Any]
    is_guarded: bool
    """Whether a request's key or origin has to be checked."""


class Exchange(ABC):
    """Answer it once: by `respond`, by `refuse`, or by a stream from `begin` to `end`.

    Response headers are whole lines. Answers to a client that has left are dropped.
    """

    target: Target
    cors_headers = b""
    """Any response gets these lines too."""

    def __init__(self, server: ServerApi, method: bytes, url: bytes, fields: Fields) -> None:
        self._server = server
        self.method = method
        self.url = url
        self.fields = fields
        """The header lines, as the client spelt them."""
        self.headers = {name.lower(): value for name, value in fields}
        """By lower-case name. A value may end in spaces."""
        if len(self.headers) < len(fields):
            self.headers = _join_repeated(fields)
        self.body: Buffer = b""
        self.held_bytes = 0
        self.refusal: ServingError | None = None
        """Why it is not to reach its handler."""
        self.started = False
        """Whether a stream has begun."""
        self.is_open = True
        """False once it has been answered, or its client has left."""
        self.on_disconnect: Callable[[], object] | None = None

    @property
    def content_length(self) -> int:
        """A parser has checked it. 0 for a chunked body."""
        return int(self.headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)

    def hold(self, count: int) -> None:
        """Counts bytes toward the server's limit until `drop_body`, or the exchange's end."""
        if self.is_open:
            self._server.hold_bytes(count)
            self.held_bytes += count

    def drop_body(self) -> None:
        self.body = b""
        if self.held_bytes:
            self._server.release_bytes(self.held_bytes)
            self.held_bytes = 0

    def dispatch(self) -> None:
        try:
            if self.refusal is None:
                self.target.endpoint.handler(self)
                return
            is_admitted = self.refusal.code not in (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED)
            if is_admitted and hasattr(self, "target") and self.target.endpoint.on_unread:
                self.target.endpoint.on_unread(self)
            self.refuse(self.refusal)
        except Exception as error:
            self.refuse(error)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts work at once. Its failure is the answer, and the client's leaving cancels it."""
        try:
            task = start(work)
        except Exception as error:
            self.refuse(error)
            return
        if task is not None:
            self.on_disconnect = task.cancel
            self._watch(task)

    def run_to_end(self, work: Coroutine[Any, Any, None]) -> None:
        """Like `run`, but in a task of its own, which outlives the client."""
        self._watch(asyncio.create_task(work))

    def _watch(self, task: asyncio.Task[None]) -> None:
        def finished(_: object) -> None:
            _tasks.discard(task)
            if error := shutting_down() if task.cancelled() else task.exception():
                self.refuse(error)

        _tasks.add(task)
        task.add_done_callback(finished)

    def refuse(self, error: BaseException) -> None:
        if not isinstance(error, ServingError):
            logger.error("an HTTP request failed unexpectedly", exc_info=error)
            error = as_serving_error(error)
        if self.started:
            self.abort()
            return
        headers = error.headers if isinstance(error, HttpError) else b""
        if error.code is Code.UNAUTHENTICATED:
            headers += b"WWW-Authenticate: Bearer\r\n"
        status, body = status_of(error), error_body(error)
        if hasattr(self, "target") and (describe := self.target.endpoint.describe_error):
            status, document = describe(status, error.message)
            body = as_json(document)
        self.respond(status, JSON_TYPE + headers, (body,))

    def disconnect(self) -> None:
        """The client has left."""
        self.is_open = False
        self.drop_body()
        cancel, self.on_disconnect = self.on_disconnect, None
        if cancel is not None:
            cancel()

    @abstractmethod
    def respond(self, status: int, headers: bytes, parts: Sequence[Buffer]) -> None:
        """Large `parts` are not copied. What is held stays so until they have been sent."""

    @abstractmethod
    def begin(self, status: int, headers: bytes) -> None: ...

    @abstractmethod
    async def send(self, data: bytes) -> None:
        """Returns once the client has read enough to make room for more."""

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Cuts a stream off, in a way that the client cannot take for its end."""

    @abstractmethod
    def connection_scope(self) -> dict[str, Any]:
        """The keys of an ASGI scope that describe the connection."""


# The loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


def _join_repeated(fields: Fields) -> dict[bytes, bytes]:
    values: dict[bytes, list[bytes]] = {}
    for name, value in fields:
        values.setdefault(name.lower(), []).append(value.rstrip())
    return {name: b", ".join(each) for name, each in values.items()}
