"""Cuts a stream of text at the first of some strings, however the stream is divided."""

from collections.abc import Iterable


class Stops:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        """Text that may begin a stop string. Once one has been found, it and what followed."""
        self.found = False

    def feed(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self.held + piece
        if self.found:
            self.held = text
            return ""
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        self.found = bool(hits)
        end = min(hits)[1] if hits else self._start_of_partial(text)
        self.held = text[end:]
        return text[:end]

    def _start_of_partial(self, text: str) -> int:
        starts = range(len(text))
        partial = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(partial, len(text))
