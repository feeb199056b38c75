"""An `Engine` on transformers' continuous batching, which owns the decode loop and the cache.

That engine fails every request in flight if one is bad, and its sampler is the same for all. So
what reaches it has been checked, and a logits processor makes each request's choice for it.
"""

import asyncio
import itertools
import json
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import llguidance
import llguidance.hf
import msgspec
import torch
import transformers
from transformers.generation.continuous_batching import cb_logits_processors as processors

from tritoncore.backend import Code, ServingError, memory_limit
from tritoncore_transformers.generation.engine import Sampling, Token
from tritoncore_transformers.generation.sampler import Sampler
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.signatures import CONCURRENT_GENERATIONS
from tritoncore_transformers.values import invalid

_PAGE_TOKENS = 32
# A prompt is read in steps of so many tokens, between which running requests go on.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 4096
_CPU_CACHE_TOKENS = 8192
_MODELS_DEFAULTS = ("temperature", "top_p", "top_k", "min_p")
# With free white space, a small model may write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass
class _Generation:
    sampler: Sampler
    chosen: deque[tuple[int, dict[int, tuple[float, int]]] | ServingError] = field(
        default_factory=deque
    )


class _Chooser(processors.ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Runs on the engine's thread. The engine then takes each row's highest score."""

    def __init__(self, generations: dict[str, _Generation]) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.ignored_kwargs = ()
        self._generations = generations
        self._rows: list[_Generation | None] = []

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> torch.Tensor:
        self._rows = [self._generations.get(r.state.request_id) for r in requests_with_new_token]
        return torch.zeros(len(self._rows), dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        forced = torch.zeros(scores.shape)
        for row, (generation, logits) in enumerate(zip(self._rows, scores.cpu(), strict=False)):
            if generation is not None:
                try:
                    generation.chosen.append(choice := generation.sampler.choose(logits.numpy()))
                    forced[row, choice[0]] = 1
                except ServingError as error:
                    generation.chosen.append(error)
        return forced.to(scores.device)


class ContinuousBatching:
    def __init__(self, loader: Loader, tokenizer: Any) -> None:
        self._loader = loader
        self._tokenizer = tokenizer
        # Each thread that runs torch in parallel keeps a team of threads. Once the teams together
        # outnumber the CPUs, OpenMP lets none wait awake, and a step takes twice as long.
        torch.set_num_threads(1)
        self._network = network = loader.network(transformers.AutoModelForCausalLM)
        config, given = network.config.get_text_config(), network.generation_config
        self._vocabulary_size = config.vocab_size
        ends = given.eos_token_id if isinstance(given.eos_token_id, list) else [given.eos_token_id]
        self._ends = [
            each for each in dict.fromkeys([*ends, tokenizer.eos_token_id]) if each is not None
        ]
        self._defaults = {
            name: getattr(given, name) for name in _MODELS_DEFAULTS if given.do_sample
        }
        self._defaults["repetition_penalty"] = given.repetition_penalty
        longest = loader.options.max_length or config.max_position_embeddings
        if longest > config.max_position_embeddings:
            most = config.max_position_embeddings
            raise invalid(f"tritoncore.max_length is more than the model takes: {most}")
        self._pages = self._cache_tokens(config, longest) // _PAGE_TOKENS
        if not self._pages:
            raise invalid("tritoncore.cache_bytes leaves no room for a cache")
        self.context_length: int = min(longest, self._pages * _PAGE_TOKENS)
        loader.context.model.logger.info(
            "Its cache holds %d tokens, and one request may have %d",
            self._pages * _PAGE_TOKENS,
            self.context_length,
        )
        self._generations: dict[str, _Generation] = {}
        self._numbers = itertools.count()
        self._restarting = asyncio.Lock()
        self._manager = self._start()

    def _cache_tokens(self, config: Any, longest: int) -> int:
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        each: int = 2 * config.num_hidden_layers * heads * width * self._network.dtype.itemsize
        if given := self._loader.options.cache_bytes:
            return given // each
        if self._loader.on_gpu:
            free: int = torch.cuda.mem_get_info()[0]
            return min(free // 2 // each, CONCURRENT_GENERATIONS * longest)
        # All of it is resident from the start, and a CPU is too slow to fill more.
        limit = self._loader.context.model.memory_limit_bytes or memory_limit()
        return min(limit // 8 // each, _CPU_CACHE_TOKENS)

    def _start(self) -> Any:
        loader = self._loader
        step_tokens = _GPU_STEP_TOKENS if loader.on_gpu else _CPU_STEP_TOKENS
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=self._pages,
            max_batch_tokens=loader.options.batch_tokens or step_tokens,
            # The chooser runs Python in each step, and must know which rows that step has.
            use_async_batching=False,
            use_cuda_graph=False,
            # It would fetch a kernel from the hub, and run it.
            auto_switch_to_flash=False,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=self._ends)
        manager = transformers.ContinuousBatchingManager(self._network, greedy, batching)
        chooser: Any = [_Chooser(self._generations)]
        manager.logit_processor = processors.ContinuousBatchingLogitsProcessorList(chooser)
        manager.logit_processor.tensors_required = 1
        torch.set_num_threads(1)
        manager.warmup()  # Makes the cache here, where a failure fails the load.
        torch.set_num_threads(loader.context.threads)  # The engine's new thread takes it up.
        manager.start()
        return manager

    def close(self) -> None:
        self._manager.stop(hard_stop=True)

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, sampling: Sampling
    ) -> AsyncGenerator[Token, None]:
        for what, ids in (("the prompt", prompt), ("'logit_bias'", sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
                raise invalid(f"{what} has a token outside the model's {self._vocabulary_size}")
        generation = _Generation(await self._sampler(prompt, sampling))
        name, manager = str(next(self._numbers)), await self._running_manager()
        results: asyncio.Queue[Any] = asyncio.Queue()
        self._generations[name] = generation
        manager.register_result_handler(name, results.put_nowait)
        try:
            if not manager.add_request(prompt, name, max_tokens, streaming=True):
                raise ServingError("the generation engine is restarting", Code.UNAVAILABLE)
            for _ in range(max_tokens):
                if error := (await results.get()).error:
                    raise ServingError(f"the generation engine failed: {error}")
                if isinstance(choice := generation.chosen.popleft(), ServingError):
                    raise choice
                yield Token(choice[0], is_end := choice[0] in self._ends, choice[1])
                if is_end:
                    return
        finally:
            manager.cancel_request(name)
            del self._generations[name]
            # The engine says nothing more of a cancelled request, and would keep its handler.
            manager.output_router.result_handlers.pop(name, None)

    async def _running_manager(self) -> Any:
        async with self._restarting:
            status = self._manager.background_thread_status
            if not self._manager.is_running() or status.can_accept_new_requests() is not None:
                self._loader.context.model.logger.error("Its engine has died; starting another")
                await asyncio.to_thread(self.close)
                self._manager = await asyncio.to_thread(self._start)
        return self._manager

    async def _sampler(self, prompt: Sequence[int], sampling: Sampling) -> Sampler:
        defaults = {"temperature": 1.0} | {k: v for k, v in self._defaults.items() if v is not None}
        unset = {name: value for name, value in defaults.items() if getattr(sampling, name) is None}
        matcher = None
        if constraint := sampling.structured_outputs:
            matcher = await asyncio.to_thread(self._matcher, constraint.json)
        return Sampler(msgspec.structs.replace(sampling, **unset), prompt, self._ends, matcher)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        size = max(self._vocabulary_size, len(self._tokenizer))
        return llguidance.hf.from_tokenizer(self._tokenizer, size, self._ends)

    def _matcher(self, schema: dict[str, Any]) -> llguidance.LLMatcher:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), _JSON_STYLE)
        except ValueError as error:
            raise invalid(f"the JSON schema cannot be used: {error}") from None
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise invalid(f"the JSON schema cannot be used: {matcher.get_error():.300}")
        return matcher
