"""Makes calls for the processes that a model starts, which must not use the server's sockets."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from triton_python_backend_utils import TritonModelException, _host
from tritoncore.ipc.portable.channel import Channel

from .host import ServerHost

_RETRY_SECS = 0.1


def serve_descendants(host: ServerHost, channel: Channel) -> None:
    # An abstract address leaves no file behind. Anyone may connect to one, hence the key.
    address, key = f"\0tritoncore-{os.urandom(16).hex()}", os.urandom(32).hex()
    os.environ[_host.WORKER_VARIABLE] = json.dumps([address, key, host.model_dir])
    listener = socket.socket(socket.AF_UNIX)
    with suppress(OSError):  # Only Linux has such addresses. Elsewhere their calls raise.
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=_accept, args=[listener, key.encode(), host], daemon=True).start()

    def leave_worker() -> None:
        listener.close()
        vars(_host).pop("current", None)
        vars(channel).update(dict.fromkeys(("send", "post", "poll", "wait", "flush"), _refuse))

    os.register_at_fork(after_in_child=leave_worker)


def _refuse(*_: object) -> NoReturn:
    raise TritonModelException(
        "a request or stream of the model's process cannot be used in a fork"
    )


def _accept(listener: socket.socket, key: bytes, host: ServerHost) -> NoReturn:
    while True:
        try:
            descriptor = listener.accept()[0].detach()
        except OSError:  # Descriptors have run out.
            time.sleep(_RETRY_SECS)
        else:
            threading.Thread(target=_serve, args=[descriptor, key, host], daemon=True).start()


def _serve(descriptor: int, key: bytes, host: ServerHost) -> None:
    from multiprocessing import AuthenticationError
    from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

    with suppress(EOFError, OSError, AuthenticationError), Connection(descriptor) as connection:
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        try:
            method, arguments = connection.recv()
            outcome: Any = getattr(host, method)(*arguments)
        except Exception as exception:
            connection.send(exception)
            return
        if method != "stream":
            connection.send(outcome)
            return
        while True:
            if connection.recv() == "cancel":
                outcome.cancel()
            else:
                connection.send(next(outcome, None))
