"""Optimisation profiles: the input shapes that each accepts, and which suits a batch best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tritoncore_tensorrt.options import Shape, invalid

Extents = Mapping[str, Shape]
"""For each input its shape or, if it is a shape tensor, its values."""


class Bounds(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape

    def admit(self, extent: Shape) -> bool:
        return len(extent) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, extent, self.max, strict=True)
        )


@dataclass(frozen=True)
class Profile:
    index: int
    bounds: Mapping[str, Bounds]

    def misfit(self, extents: Extents) -> str:
        """Why the inputs do not fit; empty if they do."""
        for name, bounds in self.bounds.items():
            if not bounds.admit(extents[name]):
                return (
                    f"profile {self.index} takes input '{name}' from {list(bounds.min)} to "
                    f"{list(bounds.max)}, not {list(extents[name])}"
                )
        return ""

    def distance(self, extents: Extents) -> int:
        return sum(
            abs(size - best)
            for name, bounds in self.bounds.items()
            for size, best in zip(extents[name], bounds.opt, strict=True)
        )


def choose(profiles: Sequence[Profile], extents: Extents) -> Profile:
    """Of those that fit, the one tuned for the nearest shapes, as in Triton."""
    fitting = [profile for profile in profiles if not profile.misfit(extents)]
    if not fitting:
        reasons = "; ".join(profile.misfit(extents) for profile in profiles)
        raise invalid(f"the inputs fit no optimisation profile of this instance: {reasons}")
    return min(fitting, key=lambda profile: profile.distance(extents))


def select(profiles: Sequence[Profile], names: Sequence[str]) -> list[Profile]:
    """Those that an instance group's `profile` lists; without any, the first."""
    for name in names:
        if not name.isdecimal() or int(name) >= len(profiles):
            raise invalid(
                f"an instance group asks for profile {name!r}, but the plan's profiles are "
                f"numbered 0 to {len(profiles) - 1}"
            )
    return [profiles[index] for index in sorted({int(name) for name in names}) or [0]]
