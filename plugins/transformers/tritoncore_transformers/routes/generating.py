"""What chat and completion share: asking a model with the tensors of Triton's vLLM backend."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple, TypeVar

import anyio
import anyio.to_process
import msgspec
import numpy as np

from tritoncore.api import CONFIG_DTYPES, InferRequest, ModelView, ServingError, Tensor
from tritoncore_transformers.generation import prompts
from tritoncore_transformers.generation.engine import Sampling
from tritoncore_transformers.generation.prompts import Chat
from tritoncore_transformers.routes.catalog import public_name
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.signatures import parameter
from tritoncore_transformers.values import convert, invalid, strings

Result = TypeVar("Result")

MAX_CHOICES = 64
TOKENIZER_KEY = "tokenizer"
# vLLM's own default is 16.
_OTHER_BACKENDS_MAX_TOKENS = 1024
_one_child = anyio.CapacityLimiter(1)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationBody(msgspec.Struct, kw_only=True):
    """Ranges are checked when these become a `Sampling`."""

    model: str = ""
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None

    def sampling(self, **others: Any) -> Sampling:
        fields = {name: getattr(self, name, None) for name in Sampling.__struct_fields__} | others
        given = {name: value for name, value in fields.items() if value is not None}
        return convert(given, Sampling, "the request has the wrong form")

    def refuse(self, *names: str) -> None:
        """For fields that would change the answer."""
        for name in names:
            if getattr(self, name):
                raise invalid(f"'{name}' is not supported")


class Piece(NamedTuple):
    """What is new in one choice."""

    choice: int
    text: str
    logprobs: list[list[tuple[str, float]]]
    """For each token, its own text and log-probability, then those of the likeliest."""
    finish_reason: str | None


class Generation:
    def __init__(
        self, visit: Visit, model: ModelView, body: GenerationBody, sampling: Sampling, kind: str
    ) -> None:
        """`kind` starts its id."""
        self.head = {
            "id": f"{kind}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": public_name(model),
        }
        self._visit, self._model, self._body, self._sampling = visit, model, body, sampling
        self._inputs = {each.name: each for each in model.config.input}
        self._tokenizer = parameter(model.config, TOKENIZER_KEY)
        self._prompt_tokens = self._completion_tokens = 0

    @property
    def usage(self) -> dict[str, int]:
        given, made = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}

    async def pieces(self, asked: Sequence[str | Chat]) -> AsyncGenerator[Piece, None]:
        """Each prompt's `n` choices, as they come. A choice's last piece has its reason."""
        n = self._body.n
        if not 0 < len(asked) * n <= MAX_CHOICES:
            raise invalid(f"a request may ask for 1 to {MAX_CHOICES} choices in all")
        inputs = [await self._prompt(each) for each in asked]
        arrivals: asyncio.Queue[Piece | BaseException] = asyncio.Queue(1)

        async def forward(choice: int) -> None:
            try:
                async with aclosing(self._choice(choice, *inputs[choice // n])) as pieces:
                    async for piece in pieces:
                        await arrivals.put(piece)
            except Exception as error:
                await arrivals.put(error)

        tasks = [asyncio.create_task(forward(choice)) for choice in range(len(asked) * n)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(arrival := await arrivals.get(), BaseException):
                    raise arrival
                unfinished -= arrival.finish_reason is not None
                yield arrival
        finally:
            for task in tasks:
                task.cancel()

    async def events(
        self, kind: str, choices: AsyncGenerator[dict[str, Any], None]
    ) -> AsyncGenerator[object, None]:
        async with aclosing(choices):
            async for choice in choices:
                yield self.head | {"object": kind, "choices": [choice]}
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self.head | {"object": kind, "choices": [], "usage": self.usage}

    async def _prompt(self, asked: str | Chat) -> tuple[str, str]:
        """An input's name and text."""
        if isinstance(asked, str):
            return "text_input", asked
        if "chat_input" in self._inputs:
            return "chat_input", msgspec.json.encode(asked).decode()
        if not self._tokenizer:
            raise invalid(
                f"model '{self._model.name}' needs the parameter '{TOKENIZER_KEY}' "
                "in its config to chat: a name on the hub, or a folder, with a chat template"
            )
        return "text_input", await self._with_tokenizer(prompts.render_with, asked)

    async def _choice(self, choice: int, name: str, prompt: str) -> AsyncGenerator[Piece, None]:
        texts, reason, given, made = [], None, None, None
        request = self._request(choice % self._body.n, name, prompt)
        async with aclosing(self._visit.server.stream(request)) as responses:
            async for response in responses:
                outputs: dict[str, Any] = response.outputs
                values = {key: array.flat[0] for key, array in outputs.items() if array.size}
                texts.append(values.get("text_output", b"").decode(errors="replace"))
                reason = values.get("finish_reason", reason)
                given = values.get("num_input_tokens", given)
                if "num_output_tokens" in values:
                    made = (made or 0) + int(values["num_output_tokens"])
                yield Piece(choice, texts[-1], self._logprobs(values.get("logprobs")), None)
        if (given is None or made is None) and self._tokenizer:
            given, made = await self._with_tokenizer(prompts.count_with, prompt, "".join(texts))
        self._prompt_tokens += 0 if choice % self._body.n else int(given or 0)
        self._completion_tokens += made or 0
        yield Piece(choice, "", [], "length" if reason == b"length" else "stop")

    def _request(self, attempt: int, name: str, prompt: str) -> InferRequest:
        sampling = msgspec.to_builtins(self._sampling)
        if "seed" in sampling:
            sampling["seed"] += attempt
        if "chat_input" not in self._inputs:
            sampling.setdefault("max_tokens", _OTHER_BACKENDS_MAX_TOKENS)
        if "logprobs" in sampling and "return_logprobs" not in self._inputs:
            raise invalid(f"model '{self._model.name}' has no input 'return_logprobs'")
        values: dict[str, str | bool] = {
            name: prompt,
            "sampling_parameters": msgspec.json.encode(sampling).decode(),
            "stream": self._body.stream,
            "exclude_input_in_output": True,
            "return_finish_reason": True,
            "return_logprobs": "logprobs" in sampling,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }
        inputs = {k: self._tensor(k, v) for k, v in values.items() if k in self._inputs}
        if "sampling_parameters" in inputs:
            return self._visit.asking(self._model.name, inputs)
        # As the generate route would give them.
        flat = {
            key: msgspec.json.encode(value).decode() if isinstance(value, list | dict) else value
            for key, value in sampling.items()
        }
        return self._visit.asking(self._model.name, inputs, **flat)

    def _tensor(self, name: str, value: str | bool) -> Tensor:
        spec = self._inputs[name]
        dtype = CONFIG_DTYPES[spec.data_type]
        array = strings([value]) if isinstance(value, str) else np.array([value], dtype)
        return array.reshape([1] * (len(spec.dims) + bool(self._model.config.max_batch_size)))

    def _logprobs(self, text: bytes | None) -> list[list[tuple[str, float]]]:
        count, tokens = self._sampling.logprobs, []
        if count is not None and text:
            for by_id in msgspec.json.decode(text) or ():
                chosen, *_ = entries = list(by_id.values())
                best = sorted(entries, key=lambda entry: entry["rank"])[:count]
                tokens.append(
                    [(each["decoded_token"], each["logprob"]) for each in (chosen, *best)]
                )
        return tokens

    async def _with_tokenizer(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """In a child, since transformers takes seconds to import, and keeps the GIL."""
        try:
            return await anyio.to_process.run_sync(
                function, self._tokenizer, *arguments, limiter=_one_child
            )
        except (OSError, ValueError) as error:
            raise ServingError(
                f"the tokenizer '{self._tokenizer}' cannot be used: {error}"
            ) from None
