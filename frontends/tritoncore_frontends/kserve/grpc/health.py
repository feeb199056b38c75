"""gRPC's standard health service. As in Triton, it reports readiness under any service name."""

import asyncio

from tritoncore.api import ServerApi
from tritoncore.errors import shutting_down
from tritoncore_frontends.http2.calls import Incoming, StreamCall, UnaryCall
from tritoncore_frontends.kserve.grpc.health_pb2 import HealthCheckRequest, HealthCheckResponse
from tritoncore_frontends.kserve.grpc.wire import parse

_WATCH_PERIOD_SECS = 0.25
_STATUS = {
    True: HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString(),
    False: HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING).SerializeToString(),
}


def check(server: ServerApi, call: UnaryCall, message: Incoming) -> None:
    parse(HealthCheckRequest, message)
    call.reply(_STATUS[server.ready])


async def watch(server: ServerApi, stopping: asyncio.Future[None], call: StreamCall) -> None:
    """Sends the status at once, and again whenever it changes."""
    sent = b""
    while sent != _STATUS[False] or not stopping.done():
        if (status := _STATUS[server.ready and not stopping.done()]) != sent:
            await call.write(sent := status)
        await asyncio.wait([stopping], timeout=_WATCH_PERIOD_SECS)
    raise shutting_down()
