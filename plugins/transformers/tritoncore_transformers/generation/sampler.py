"""Chooses one request's next token from the model's scores. It needs only NumPy."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritoncore.backend import Array
from tritoncore_transformers.generation.engine import Sampling
from tritoncore_transformers.values import invalid

_LEAST_TEMPERATURE = 1e-5


class Sampler:
    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], ends: Sequence[int], matcher: Any
    ) -> None:
        """`matcher` is llguidance's, or None."""
        self._sampling = sampling
        self._prompt = set(prompt) if sampling.repetition_penalty not in (None, 1) else None
        self._banned = list(ends) if sampling.ignore_eos and matcher is None else []
        self._matcher = matcher
        self._counts: Counter[int] = Counter()
        seed = sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % (1 << 64))

    def choose(self, logits: Array) -> tuple[int, dict[int, tuple[float, int]]]:
        """The token, and any log-probabilities, which are the model's own before all else."""
        scores = self._adjusted(logits.copy())
        if not np.isfinite(scores.max()):
            raise invalid("the model's scores are not numbers; try tritoncore.dtype float32")
        is_greedy = (self._sampling.temperature or 0) < _LEAST_TEMPERATURE
        token = int(scores.argmax() if is_greedy else self._draw(scores))
        self._counts[token] += 1
        if self._matcher is not None:
            self._matcher.consume_token(token)
        count = self._sampling.logprobs
        return token, {} if count is None else _logprobs(logits, token, count)

    def _adjusted(self, scores: Array) -> Array:
        sampling, counts = self._sampling, self._counts
        if self._prompt is not None:
            seen, penalty = [*self._prompt.union(counts)], sampling.repetition_penalty or 1
            scores[seen] = np.where(
                scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty
            )
        if counts and (sampling.presence_penalty or sampling.frequency_penalty):
            times = np.array([*counts.values()])
            scores[[*counts]] -= sampling.presence_penalty + sampling.frequency_penalty * times
        if bias := sampling.logit_bias:
            scores[[*bias]] += [*bias.values()]
        scores[self._banned] = -np.inf
        if self._matcher is not None:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            if self._matcher.is_error():
                raise invalid(
                    f"the JSON schema cannot be followed: {self._matcher.get_error():.300}"
                )
            scores[allowed[: len(scores)] == 0] = -np.inf
        return scores

    def _draw(self, scores: Array) -> np.intp:
        sampling = self._sampling
        weights = np.exp((scores - scores.max()) / sampling.temperature)
        least = sampling.min_p or 0
        top_k, top_p = max(sampling.top_k or 0, 0), sampling.top_p
        if top_k or top_p not in (None, 1):
            best = np.sort(weights)[::-1][: top_k or None]
            totals = best.cumsum(dtype=np.float64)
            least = max(
                least, best[totals.searchsorted(totals[-1] * (1 if top_p is None else top_p))]
            )
        totals = np.where(weights < least, 0, weights).cumsum(dtype=np.float64)
        return np.intp(totals.searchsorted(self._random.random() * totals[-1], "right"))


def _logprobs(logits: Array, token: int, count: int) -> dict[int, tuple[float, int]]:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = np.argpartition(-shifted, count)[:count]
    tokens = [token, *map(int, best[np.argsort(-shifted[best])])]
    # JSON has no infinity.
    return {
        t: (max(float(shifted[t]), -9999), int((shifted > shifted[t]).sum()) + 1) for t in tokens
    }
