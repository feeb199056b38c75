"""Runs the texts of a batch through a model, in groups of similar length.

Padding costs as much as text does. So a batch's rows are sorted by length, whichever requests they
came from, and cut into groups within a budget of tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch

from tritoncore.backend import Array, Batch, Request, ServingError, Tensor
from tritoncore_transformers.runtime.groups import packed_groups, padded_groups
from tritoncore_transformers.runtime.lanes import Lanes
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.runtime.packing import pack
from tritoncore_transformers.values import convert, invalid

CHARACTERS_PER_TOKEN = 64
"""No more of a text than this allows is tokenised, however long it is."""
# The tokens in a group, and what one more run costs in tokens.
_ON_CPU, _ON_GPU = (512, 30), (16384, 2048)
_LONGEST = 1 << 20


class TextOptions(msgspec.Struct):
    """A request's parameters."""

    truncate: bool = True
    truncation_direction: Literal["left", "right"] = "right"
    prompt_name: str | None = None
    normalize: bool | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(eq=False)
class Work:
    """One request's rows."""

    request: Request
    options: TextOptions
    tokens: dict[str, list[list[int]]] = field(default_factory=dict)
    prompt_length: int = 0
    results: dict[int, Array] = field(default_factory=dict)


class TextModel(ABC):
    def __init__(self, loader: Loader, network: Any, tokenizer: Any, max_length: int) -> None:
        if loader.options.max_length > max_length:
            raise invalid(f"tritoncore.max_length is more than the model takes: {max_length}")
        self._tokenizer = tokenizer
        self._max_length = loader.options.max_length or min(max_length, _LONGEST)
        self._device = loader.device
        self._lanes = Lanes(1 if loader.on_gpu else loader.context.threads)
        loader.callback(self._lanes.close)
        budget, run_cost = _ON_GPU if loader.on_gpu else _ON_CPU
        budget = loader.options.batch_tokens or budget
        self._cut: Callable[[list[int]], list[slice]] = (
            partial(packed_groups, budget=budget, lanes=self._lanes.count)
            if pack(network)
            else partial(padded_groups, budget=budget, run_cost=run_cost)
        )
        self._padding = {"input_ids": tokenizer.pad_token_id or 0}

    @abstractmethod
    def read(self, work: Work) -> None:
        """Calls `tokenize` with the request's texts."""

    @abstractmethod
    def forward(self, features: dict[str, Any], prompt_length: int) -> torch.Tensor: ...

    @abstractmethod
    def outputs(self, rows: Array, options: TextOptions) -> dict[str, Tensor]: ...

    def execute(self, requests: Batch) -> None:
        rows: dict[int, list[tuple[int, Work, int]]] = {}
        for request in requests:
            try:
                work = Work(request, convert(request.parameters, TextOptions, "parameters"))
                if not request.rows:
                    raise invalid("the request has no rows")
                self.read(work)
            except ServingError as error:
                request.fail(error)
                continue
            lengths = enumerate(map(len, work.tokens["input_ids"]))
            rows.setdefault(work.prompt_length, []).extend((n, work, row) for row, n in lengths)
        groups = []
        for alike in rows.values():
            alike.sort(key=lambda each: each[0])
            groups += [alike[cut] for cut in self._cut([each[0] for each in alike])]
        # The largest first, so that the lanes end together.
        groups.sort(key=lambda group: -sum(each[0] for each in group))
        self._lanes.run(self._run, groups)

    def tokenize(self, work: Work, *sides: list[str], prompt: str = "") -> None:
        """`sides` are the texts, and for pairs their second halves."""
        options, most = work.options, self._max_length * CHARACTERS_PER_TOKEN
        kept = slice(-most, None) if options.truncation_direction == "left" else slice(most)
        self._tokenizer.truncation_side = options.truncation_direction
        work.tokens = self._tokenizer(
            *([prompt + text[kept] for text in side] for side in sides),
            truncation=True,
            max_length=self._max_length + (not options.truncate),
        ).data
        for row, ids in enumerate(work.tokens["input_ids"]):
            is_cut = not options.truncate and any(len(side[row]) > most for side in sides)
            if is_cut or len(ids) > self._max_length:
                raise invalid(
                    f"the text {sides[-1][row][:40]!r}... is longer than the model's limit of "
                    f"{self._max_length} tokens; shorten it, or set 'truncate' to true"
                )
            if not ids:
                raise invalid("a text is empty, which this model cannot take")

    def _run(self, group: list[tuple[int, Work, int]]) -> None:
        wanted = [each for each in group if not each[1].request.cancelled]
        if not wanted:
            return
        width, last, _ = wanted[-1]
        features = {}
        for name in last.tokens:
            padded = np.full((len(wanted), width), self._padding.get(name, 0))
            for target, (length, work, row) in zip(padded, wanted, strict=True):
                target[:length] = work.tokens[name][row]
            features[name] = torch.from_numpy(padded).to(self._device)
        results = self.forward(features, last.prompt_length).float().cpu().numpy()
        for result, (_, work, row) in zip(results, wanted, strict=True):
            work.results[row] = result
            if len(work.results) == work.request.rows:
                self._answer(work)  # If two lanes get here, the second answer is dropped.

    def _answer(self, work: Work) -> None:
        rows = np.stack([work.results[row] for row in range(work.request.rows)])
        counts = np.array([[len(ids)] for ids in work.tokens["input_ids"]], np.int32)
        work.request.respond(self.outputs(rows, work.options) | {"token_count": counts})
