"""The responses of one request to a decoupled model, on their way from the child to the reader.

The child spends a credit, in count and bytes, on each response, and gets it back once that has
been read. Credits return in lumps, and only when half the window is spent, unless the child has to
hear of every read.
"""

from collections import deque
from typing import NamedTuple

from tritoncore.backend import Parameters, Request, ServingError, Tensor
from tritoncore.ipc.link import Link
from tritoncore.ipc.portable import wire


class Response(NamedTuple):
    outputs: dict[str, Tensor]
    parameters: Parameters | None
    error: ServingError | None
    final: bool
    nbytes: int


class ResponseRelay:
    def __init__(self, key: int, request: Request, link: Link, report_each_read: bool) -> None:
        assert request.window is not None
        self.key = key
        self.request = request
        self.ended = False
        """The child is done with it, though its last responses may still be in the backlog."""
        self._window = request.window
        self._report_each_read = report_each_read
        self._link = link
        # A child's event loop may run ahead of the window's count, up to its bytes.
        self._backlog: deque[Response] = deque()
        self._unread: deque[int] = deque()
        self._spent = self._spent_bytes = 0
        self._owed = self._owed_bytes = 0
        self._was_full = False

    def add(self, response: Response) -> None:
        self.ended = response.final
        if self._backlog or not self._hand_over(response):
            self._backlog.append(response)
        if response.nbytes:
            self._spent += 1
            self._spent_bytes += response.nbytes
            if self._is_full():
                self._was_full = True
            if self._owed:
                self._repay()

    def cancel(self) -> None:
        if not self.ended:
            self._link.send((wire.CANCEL, self.key))

    def has_waited_for_reader(self) -> bool:
        """Since this was last asked."""
        waited, self._was_full = self._was_full or self._is_full(), False
        return waited

    def _is_full(self) -> bool:
        return self._spent >= self._window.count or self._spent_bytes >= self._window.nbytes

    def _hand_over(self, response: Response) -> bool:
        if response.error:
            self.request.fail(response.error, final=response.final)
        elif response.final:
            self.request.respond(response.outputs, response.parameters)
        elif len(self._unread) < self._window.count:
            self._unread.append(response.nbytes)
            self.request.send_nowait(response.outputs, response.parameters, self._on_read)
        else:
            return False
        return True

    def _on_read(self) -> None:
        self._owed += 1
        self._owed_bytes += self._unread.popleft()
        while self._backlog and self._hand_over(self._backlog[0]):
            self._backlog.popleft()
        self._repay()

    def _repay(self) -> None:
        window = self._window
        has_plenty = 2 * self._spent < window.count and 2 * self._spent_bytes < window.nbytes
        if self.ended or (has_plenty and not self._report_each_read):
            return
        self._link.post((wire.CREDIT, self.key, self._owed, self._owed_bytes))
        self._spent -= self._owed
        self._spent_bytes -= self._owed_bytes
        self._owed = self._owed_bytes = 0
