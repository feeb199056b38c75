"""How the server reaches the child processes that a load waits for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tritoncore.errors import Code, ServingError


class Loading:
    """The load under way. An unload, or a load of changed files, ends one that hangs."""

    def __init__(self) -> None:
        self.ended = False
        """Nobody waits for its result any more."""
        self._children: dict[object, tuple[Callable[[], object], Callable[[], object]]] = {}

    @contextmanager
    def waiting_for_child(
        self, *, kill: Callable[[], object], log_stack: Callable[[], object]
    ) -> Iterator[None]:
        """Enter it, on any thread, around a wait for another process.

        Both functions are called on the server's loop, and must not block. After `kill` the wait
        should raise. If the load has ended already, entering raises.
        """
        self._children[key := object()] = kill, log_stack
        try:
            if self.ended:
                raise ServingError("the load was ended", Code.CANCELLED)
            yield
        finally:
            del self._children[key]

    def log_stacks(self) -> bool:
        """For the server. Says whether there was a child to ask."""
        children = list(self._children.values())
        for _, log_stack in children:
            log_stack()
        return bool(children)

    def end(self) -> None:
        """For the server."""
        self.ended = True
        for kill, _ in list(self._children.values()):
            kill()
