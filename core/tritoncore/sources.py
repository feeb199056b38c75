"""The public API for model sources: the places, other than folders, that models come from.

A source is an entry point in the group `tritoncore.sources`, named by a URL scheme. Its value is
called with each `--model-repository` that starts with `SCHEME:`, and returns a `ModelStore`.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeAlias

Fingerprint: TypeAlias = dict[str, object]
"""For each path in a model's folder, a value that changes when its content does."""


class ModelStore(Protocol):
    """One `--model-repository`. Its methods may block, and several threads may call them at once.

    They report a failure as a `ServingError`, with `Code.UNAVAILABLE` if it is worth another try.
    """

    location: str
    """What it was opened with."""

    def names(self) -> list[str]:
        """Its models. Each name must do for a folder, so it has no slash."""

    def has(self, name: str) -> bool: ...

    def fingerprint(self, name: str) -> Fingerprint:
        """Asked at every load and poll. While it stays equal, nothing is fetched again."""

    def fetch(self, name: str, files: Fingerprint) -> AbstractContextManager[Path]:
        """The model's folder on this machine. The context is left once nothing uses the folder."""
