"""Finding and importing what other distributions add through entry points."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from tritoncore.errors import ServingError


@dataclass(frozen=True)
class Plugins:
    """The members of one entry-point group. Each is imported only when it is asked for."""

    group: str
    noun: str
    """What errors call a member."""
    extra: Mapping[str, object] = field(default_factory=dict)
    """Given by a program that embeds the server. These come before what is installed."""

    def names(self) -> list[str]:
        return sorted({*self.extra, *entry_points(group=self.group).names})

    def describe(self, name: str) -> str:
        return f"the {self.noun} '{name}'"

    def load(self, name: str) -> object | None:
        """None if there is none of that name."""
        if name in self.extra:
            return self.extra[name]
        for point in entry_points(group=self.group, name=name):
            try:
                plugin: object = point.load()
            except ServingError:
                raise
            except Exception as error:
                raise ServingError(
                    f"{self.describe(name)} is installed, but importing {point.value} failed: "
                    f"{type(error).__name__}: {error}"
                ) from error
            return plugin
        return None


BACKENDS = Plugins("tritoncore.backends", "backend")
