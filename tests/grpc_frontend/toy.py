"""The direct transport with toy methods in place of the service, and a bare HTTP/2 client."""

import argparse
import asyncio
import socket
import threading
from collections import defaultdict
from types import SimpleNamespace

import h2.config
import h2.connection
import h2.events
from hyperframe.frame import Frame
from uvloop import new_event_loop

from tests.support.waiting import TIMEOUT
from tritoncore.errors import Code, ServingError, invalid
from tritoncore_frontends.common.listening import listening_sockets
from tritoncore_frontends.grpc import add_arguments
from tritoncore_frontends.http2.calls import Scattered, Streaming, Unary
from tritoncore_frontends.http2.port import Port
from tritoncore_frontends.http2.transport import DirectTransport


def options_for(*flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return parser.parse_args(flags)


def headers_for(path, *extra):
    pseudo = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "toy")]
    return [*pseudo, ("content-type", "application/grpc"), ("te", "trailers"), *extra]


def prefixed(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4) + message


async def chat(call):
    while (message := await call.read()) is not None:
        await call.write(bytes(message))


class Toy:
    """The methods, and the count of held bytes."""

    def __init__(self, max_held=1 << 40):
        self.held, self.max_held = 0, max_held
        self.waiting, self.cancelled, self.metadata = [], [], []
        self.hearing = asyncio.Event()
        self.methods = {
            b"/echo": Unary(lambda call, message: call.reply(bytes(message))),
            b"/zeros": Unary(self._zeros),
            b"/wait": Unary(self._wait),
            b"/fail": Unary(lambda call, message: call.fail(invalid(message.decode()))),
            b"/chat": Streaming(chat),
            b"/deaf": Streaming(self._deaf),
        }

    def route(self, path, metadata):
        if path not in self.methods:
            raise ServingError("no such method", Code.UNSUPPORTED)
        return self.methods[path]

    def hold_bytes(self, count):
        if self.held + count > self.max_held:
            raise ServingError("too much is held", Code.UNAVAILABLE)
        self.held += count

    def release_bytes(self, count):
        self.held -= count

    async def _deaf(self, call):
        await self.hearing.wait()
        await chat(call)

    def _zeros(self, call, message):
        call.reply(Scattered([b"", bytes(int(message))], int(message)))

    def _wait(self, call, message):
        call.on_close = lambda: self.cancelled.append(message)
        self.metadata.append(call.metadata)
        self.waiting.append((call, message))


class ToyServer(Toy):
    """Listens on a loop of its own. On closing, checks that nothing leaked or was raised."""

    def __init__(self, *flags, max_held=1 << 40, write_timeout=0, **limits):
        super().__init__(max_held)
        limits.setdefault("free_header_bytes", 0)
        self.loop, self.errors, self.peers = new_event_loop(), [], []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.transport = self.on_loop(
            lambda: DirectTransport(
                Port(self.route, options_for(*flags), self, write_timeout, **limits)
            )
        )
        listeners = listening_sockets("127.0.0.1", 0)
        self.port = listeners[0].getsockname()[1]
        self._run(self.transport.start(listeners))

    def on_loop(self, function):
        async def call():
            return function()

        return self._run(call())

    def connect(self, **options):
        self.peers.append(Peer(self.port, **options))
        return self.peers[-1]

    def close(self):
        for peer in self.peers:
            peer.socket.close()
        self._run(self.transport.stop(1))
        self._run(self.loop.shutdown_default_executor())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        assert (self.errors, self.held, asyncio.all_tasks(self.loop)) == ([], 0, set())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(TIMEOUT)


class Peer:
    """A client on the `h2` package, which raises if the server breaks a rule of HTTP/2."""

    def __init__(self, port, greet=True):
        self.socket = socket.create_connection(("127.0.0.1", port), TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.calls = defaultdict(
            lambda: SimpleNamespace(headers={}, body=bytearray(), over=False, reset=None)
        )
        self.events = []
        self.stalled = set()
        """The streams whose window it does not give back."""
        if greet:
            self.h2.initiate_connection()
            self.until(lambda: self.saw(h2.events.SettingsAcknowledged))

    def saw(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def open(self, path, *extra):
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, headers_for(path, *extra))
        return stream

    def send(self, stream, data, end=True):
        """Waits for the window as needed, and gives up if the call ends."""
        data, call = memoryview(data), self.calls[stream]
        while data:
            self.until(lambda: call.over or self.h2.local_flow_control_window(stream))
            if call.over:
                return
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, bytes(data[:size]), end_stream=end and len(data) <= size)
            data = data[size:]
        self.flush()

    def start(self, path, message, *extra):
        stream = self.open(path, *extra)
        self.send(stream, prefixed(message))
        return stream

    def outcome(self, stream):
        self.until(lambda: self.calls[stream].over)
        return self.calls[stream]

    def reply(self, stream):
        call = self.outcome(stream)
        assert call.headers["grpc-status"] == "0", call.headers
        assert call.body[:5] == prefixed(call.body[5:])[:5]
        return call.body[5:]

    def status(self, stream):
        headers = self.outcome(stream).headers
        return int(headers["grpc-status"]), headers.get("grpc-message")

    def sync(self):
        """Returns once the server has dealt with all that was sent."""
        assert self.reply(self.start("/echo", b"sync")) == b"sync"

    def until(self, condition):
        self.flush()
        while not condition():
            data = self.socket.recv(1 << 20)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                self._note(event)
            self.flush()

    def raw_frames(self):
        """Yields frames, past `h2`, until the server closes the connection."""
        with self.socket.makefile("rb") as source:
            while header := source.read(9):
                frame, size = Frame.parse_frame_header(memoryview(header))
                frame.parse_body(memoryview(source.read(size)))
                yield frame

    def _note(self, event):
        if isinstance(event, h2.events.DataReceived):
            self.calls[event.stream_id].body += event.data
            if event.stream_id not in self.stalled:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif event.data:
                self.h2.increment_flow_control_window(event.flow_controlled_length)
        elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            self.calls[event.stream_id].headers.update(event.headers)
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            self.calls[event.stream_id].over = True
            self.calls[event.stream_id].reset = getattr(event, "error_code", None)
        else:
            self.events.append(event)
