"""What the four formats have in common once they are loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritoncore.backend import ModelConfig
from tritoncore_pytorch.trees import leaves, match_outputs


@dataclass(frozen=True)
class Size:
    """Of one axis. Those with one `symbol` must be equal."""

    least: int = 0
    most: int | None = None
    symbol: str = ""

    @property
    def fixed(self) -> int:
        """-1 if it is not."""
        return self.least if self.least == self.most else -1

    @staticmethod
    def variable(least: int, most: int | None, symbol: str) -> "Size":
        # torch writes 2 for any size that it did not specialise, and runs 1 all the same.
        return Size(least if least > 2 or least == most else 0, most, symbol)


@dataclass(frozen=True)
class Declared:
    """A tensor as the file has it."""

    dtype: torch.dtype
    sizes: Sequence[Size]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size.fixed for size in self.sizes)


class Program(ABC):
    input_device: torch.device
    module: torch.nn.Module | None = None
    """None if it keeps its weights to itself."""
    inputs: Mapping[str, Declared] = {}
    """Empty if its file does not say."""
    keeps_state = False
    """Whether it is known that a call changes what later calls give."""
    is_pure = False
    """Whether it is known that none does, so that instances can share it."""

    @abstractmethod
    def __call__(self, inputs: dict[str, Any], /) -> dict[str, Any]:
        """Both go by the config's names. A BYTES input is a list of `bytes`."""


def input_names(config: ModelConfig) -> list[str]:
    """The client's inputs, and then those that the server adds."""
    sequences = config.sequence_batching
    return [
        *(tensor.name for tensor in config.input),
        *(name for rule in config.batch_input for name in rule.target_name),
        *(control.name for control in sequences.control_input),
        *(state.input_name for state in sequences.state),
    ]


def output_names(config: ModelConfig) -> list[str]:
    states = (state.output_name for state in config.sequence_batching.state)
    return list(dict.fromkeys([*(tensor.name for tensor in config.output), *states]))


def pick_outputs(names: list[str], result: Any, *, by_number: bool = True) -> dict[str, Any]:
    """For a model whose result has a form only once it has run."""
    if type(result) is torch.Tensor and len(names) == 1 and "__" not in names[0]:
        return {names[0]: result}
    found = dict(leaves(result))
    has_keys = isinstance(result, Mapping)
    places = match_outputs(names, list(found), not has_keys, by_number or has_keys)
    values = list(found.values())
    return {name: values[place] for name, place in places.items()}
