"""gRPC's standard health service. The server and each of its services have one readiness."""

import asyncio

from tritoncore.api import Code, ServerApi, ServingError
from tritoncore.errors import shutting_down
from tritoncore_frontends.http2.calls import Incoming, StreamCall, UnaryCall
from tritoncore_frontends.kserve.grpc.health_pb2 import HealthCheckRequest, HealthCheckResponse
from tritoncore_frontends.kserve.grpc.reflection import SERVICES
from tritoncore_frontends.kserve.grpc.wire import parse_small

_WATCH_PERIOD_SECS = 0.25
_NAMES = {"", *(service.full_name for service in SERVICES)}
_SERVING, _NOT_SERVING, _UNKNOWN = (
    HealthCheckResponse(status=HealthCheckResponse.ServingStatus.Value(name)).SerializeToString()
    for name in ("SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")
)


def check(server: ServerApi, call: UnaryCall, message: Incoming) -> None:
    if (name := parse_small(HealthCheckRequest, message).service) not in _NAMES:
        raise ServingError(f"there is no service {name!r:.80}; leave it empty", Code.NOT_FOUND)
    call.reply(_SERVING if server.ready else _NOT_SERVING)


async def watch(server: ServerApi, stopping: asyncio.Future[None], call: StreamCall) -> None:
    """Sends the status at once, and again whenever it changes."""
    is_known = parse_small(HealthCheckRequest, await call.read() or b"").service in _NAMES
    sent = b""
    while True:
        is_last = stopping.done()
        status = _SERVING if server.ready and not is_last else _NOT_SERVING
        if (status := status if is_known else _UNKNOWN) != sent:
            await call.write(sent := status)
        if is_last:
            raise shutting_down()
        await asyncio.wait([stopping], timeout=_WATCH_PERIOD_SECS)
