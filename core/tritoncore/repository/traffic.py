"""Canaries: which version gets a request that names none."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from tritoncore.scheduling import ServedModel

# Steps of this size spread evenly, and never fall in with a client's own rhythm.
_STEP = (math.sqrt(5) - 1) / 2


class Split:
    """Each version owns a stretch of the line from 0 to 1, and each request is a point on it."""

    def __init__(self, shares: Mapping[ServedModel, float]) -> None:
        self._models = list(shares)
        total = sum(shares.values())
        self._borders = [border / total for border in accumulate(shares.values())][:-1]
        self._point = 0.0
        self.main = max(reversed(self._models), key=shares.__getitem__)
        """The version with the largest share, which answers for the model's metadata."""

    def choose(self, sequence_id: int | str) -> ServedModel:
        """A sequence's point depends on its id alone, so every replica agrees on it."""
        if sequence_id:
            digest = hashlib.sha256(repr(sequence_id).encode()).digest()
            point = int.from_bytes(digest[:4]) / 2**32
        else:
            point = self._point = (self._point + _STEP) % 1
        return self._models[bisect_right(self._borders, point)]
