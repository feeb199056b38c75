"""Limits on the tensors of one request, the same for every frontend."""

import argparse
from collections.abc import Sized
from dataclasses import dataclass

from tritoncore.errors import invalid
from tritoncore.flags import Group, integer
from tritoncore.tensors import MAX_RANK


@dataclass(frozen=True, slots=True)
class Limits:
    max_tensor_count: int = 1024
    max_tensor_rank: int = MAX_RANK

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Limits":
        return cls(options.max_tensor_count, options.max_tensor_rank)

    def check_count(self, kind: str, tensors: Sized) -> None:
        """`kind` is "inputs" or "outputs"."""
        if len(tensors) > self.max_tensor_count:
            raise invalid(
                f"the request lists {len(tensors)} {kind}; "
                f"the limit is {self.max_tensor_count} (--max-tensor-count)"
            )

    def check_rank(self, name: str, shape: Sized) -> None:
        if len(shape) > self.max_tensor_rank:
            raise invalid(
                f"input '{name}' has {len(shape)} dimensions; "
                f"the limit is {self.max_tensor_rank} (--max-tensor-rank)"
            )


def add_limit_flags(group: Group) -> None:
    defaults = Limits()
    group.add_argument(
        "--max-tensor-count",
        type=integer(1),
        default=defaults.max_tensor_count,
        metavar="N",
        help="The most inputs, or outputs, that a request may list.",
    )
    group.add_argument(
        "--max-tensor-rank",
        type=integer(1, MAX_RANK),
        default=defaults.max_tensor_rank,
        metavar="N",
        help="The most dimensions that an input may have; it can only be lowered.",
    )
