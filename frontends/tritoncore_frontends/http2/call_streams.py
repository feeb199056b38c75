"""The service's `UnaryCall` and `StreamCall`, each on one stream."""

import asyncio
from contextlib import suppress
from time import monotonic_ns
from typing import Any

from tritoncore.errors import ServingError, invalid
from tritoncore_frontends.common.offload import start
from tritoncore_frontends.http2.calls import Incoming, Outgoing, Status, reportable
from tritoncore_frontends.http2.frames import Reason
from tritoncore_frontends.http2.messages import PREFIX
from tritoncore_frontends.http2.stream import Stream

_read_prefix = PREFIX.unpack_from


class UnaryStream(Stream):
    _is_fresh = _is_in_first_read = True
    _whole: bytes | None = None
    """A call that came whole starts once all its read has been parsed, which is a tenth quicker."""

    def end_first_read(self) -> None:
        self._is_in_first_read = False
        if (message := self._whole) is not None:
            self._whole = None
            self._deliver(message)
            return
        super().end_first_read()
        if self.is_open and not self._stall_timer:
            self._watch_upload()

    def on_data(self, data: memoryview, last: int) -> None:
        if not self._is_fresh:
            super().on_data(data, last)
            return
        self._is_fresh, size = False, len(data) - 5
        if (
            0 <= size <= self._port.max_small_size
            and self._length_left is None
            and _read_prefix(data) == (0, size)
        ):
            self.client_ended = last
            if self._stall_timer:
                self._stall_timer.cancel()
            if last and self._is_in_first_read:
                self._whole = data[5:].tobytes()
            else:
                self._deliver(data[5:].tobytes())
        else:
            self._task = start(self._receive())
            super().on_data(data, last)

    async def _receive(self) -> None:
        with suppress(ServingError):  # Which has ended the call.
            self._deliver(await self.read())

    def _deliver(self, message: Incoming | None) -> None:
        try:
            if message is None:
                raise invalid("the call ended without a request message")
            self._method.handle(self, message)
        except Exception as error:
            self.fail(reportable(error))
        if self.is_open:
            self._drop_headers()

    def reply(self, message: Outgoing) -> None:
        if self.deadline_ns and self.deadline_ns <= monotonic_ns():
            self.expire()
        if not self.is_open:
            return
        sender = self._sender
        if self.client_ended and not self._encoding and sender.try_reply(self, message):
            self.close()
            if sender.due:
                return
            if sender.calls:
                sender.flush_soon()
            else:
                sender.flush()
        else:
            self._task = start(self._send(message))
            if self.is_open and self._port.write_timeout:
                self._watch_reader()

    async def _send(self, message: Outgoing) -> None:
        await self.write(message)
        self.end(Status.OK)

    def _watch_reader(self, unsent_before: int = -1) -> None:
        if self.unsent and self.unsent == unsent_before:
            self.reset(Reason.CANCEL)
        else:
            port = self._port
            self._stall_timer = port.loop.call_later(
                port.write_timeout, self._watch_reader, self.unsent
            )


class BidirectionalStream(Stream):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            await self._method.handle(self)
            self.end(Status.OK)
        except Exception as error:
            self.fail(reportable(error))
