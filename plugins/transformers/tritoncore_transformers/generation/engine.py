"""What a generation engine does: token ids in, tokens out. Text is its caller's business."""

from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
from msgspec import Meta

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Constraint(msgspec.Struct, forbid_unknown_fields=True):
    json: dict[str, Any]
    """A JSON schema."""


class Sampling(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """By vLLM's names. None stands for the model's own default."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Meta(max_length=1000)]], Meta(max_length=32)] | str = []
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    """How many of the likeliest tokens to report beside the chosen one."""
    structured_outputs: Constraint | None = None


class Token(NamedTuple):
    id: int
    is_end: bool
    logprobs: dict[int, tuple[float, int]]
    """By id, with its rank, and the chosen one first. Empty unless they were asked for."""


class Engine(Protocol):
    context_length: int
    """The most tokens that a prompt and its answer may have together."""

    def generate(
        self, prompt: Sequence[int], max_tokens: int, sampling: Sampling
    ) -> AsyncGenerator[Token, None]:
        """Its failure is a `ServingError`, and its own alone. Closing it frees its slot."""

    def close(self) -> None: ...
