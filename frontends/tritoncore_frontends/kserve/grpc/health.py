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


class Watch:
    """Sends the status at once, and again whenever it changes."""

    def __init__(self, server: ServerApi, call: StreamCall) -> None:
        self._server = server
        self._call = call
        self._sent: bool | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._writing = False
        self._stopping = False
        call.read()

    def on_message(self, message: Incoming | None) -> None:
        if not self._stopping:
            self._look()

    def on_written(self) -> None:
        self._writing = False
        self._look()

    def on_cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def on_shutdown(self) -> None:
        self._stopping = True
        self.on_cancel()
        if not self._writing:
            self._look()

    def _look(self) -> None:
        ready = self._server.ready and not self._stopping
        if ready != self._sent:
            self._sent, self._writing = ready, True
            self._call.write(_STATUS[ready])
        elif self._stopping:
            self._call.finish(shutting_down())
        else:
            self._timer = asyncio.get_running_loop().call_later(_WATCH_PERIOD_SECS, self._look)
