"""Serves generation requests: text to tokens, the engine, and tokens back to a stream of text."""

import asyncio
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np
import transformers
from tokenizers.decoders import DecodeStream

from tritoncore.backend import Batch, Code, Request, ServingError, Tensor, on_host
from tritoncore_transformers.generation.continuous import ContinuousBatching
from tritoncore_transformers.generation.engine import Engine, Sampling, Token
from tritoncore_transformers.generation.prompts import Chat, render
from tritoncore_transformers.generation.stops import Stops
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.runtime.texts import CHARACTERS_PER_TOKEN
from tritoncore_transformers.signatures import SWITCHES
from tritoncore_transformers.values import convert, invalid, parse_json, strings, texts_of

# Enough of a prompt for the decoder to know whether the answer starts with a space.
_DECODER_CONTEXT = 8


class Generator:
    def __init__(self, loader: Loader) -> None:
        self._tokenizer = loader.part(transformers.AutoTokenizer)
        # Unlike its wrapper, this can be shared by threads.
        self._codec = self._tokenizer.backend_tokenizer
        self._codec.no_truncation()
        self._codec.no_padding()
        self._engine: Engine = ContinuousBatching(loader, self._tokenizer)
        loader.callback(self._engine.close)
        self._logger = loader.context.model.logger
        self._tasks: set[asyncio.Task[None]] = set()

    async def execute(self, requests: Batch) -> None:
        for request in requests:
            self._start(request)

    def _start(self, request: Request) -> None:
        def finished(_: object) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                request.fail(ServingError("the request was cancelled", Code.CANCELLED))
            elif isinstance(error := task.exception(), ServingError):
                request.fail(error)
            elif error:
                self._logger.error("A generation failed", exc_info=error)
                request.fail(ServingError(f"{type(error).__name__}: {error}"))

        def cancel() -> None:
            task.cancel()

        self._tasks.add(task := asyncio.create_task(self._generate(request)))
        task.add_done_callback(finished)
        request.on_cancel(cancel)

    async def _generate(self, request: Request) -> None:
        text, prompt, sampling, max_tokens = await asyncio.to_thread(self._read, request)
        answer = _Answer(request, len(prompt))
        if not answer.switches.get("exclude_input_in_output", answer.is_streamed or not text):
            answer.text.append(text)
        if answer.switches.get("return_cumulative_logprob") and sampling.logprobs is None:
            sampling.logprobs = 0
        decoder = DecodeStream(prompt[-_DECODER_CONTEXT:] if text else None, True)
        stops = Stops([sampling.stop] if isinstance(sampling.stop, str) else sampling.stop)
        reason = "length"
        async with aclosing(self._engine.generate(prompt, max_tokens, sampling)) as tokens:
            async for token in tokens:
                answer.count += 1
                if not token.is_end:
                    answer.text.append(stops.feed(decoder.step(self._codec, token.id) or ""))
                    if token.logprobs:
                        answer.add_logprobs(token, self._described(token))
                if token.is_end or stops.found:
                    reason = "stop"
                    break
                answer.offer()
        answer.text.append("" if stops.found else stops.held)
        request.respond(answer.take(reason))

    def _read(self, request: Request) -> tuple[str, list[int], Sampling, int]:
        """The text is empty for a conversation."""
        inputs, limit = request.inputs, self._engine.context_length
        sampling = _sampling_of(request)
        if ("text_input" in inputs) == ("chat_input" in inputs):
            raise invalid("the request needs exactly one of 'text_input' and 'chat_input'")
        if "text_input" in inputs:
            text = whole = texts_of(inputs, "text_input")[0]
        else:
            chat = parse_json(texts_of(inputs, "chat_input")[0], "'chat_input'")
            text, whole = "", render(self._tokenizer, convert(chat, Chat, "'chat_input'"))
        most = limit * CHARACTERS_PER_TOKEN
        # A chat template writes its own special tokens.
        prompt = self._codec.encode_batch([whole[:most]], add_special_tokens=bool(text))[0].ids
        if not prompt:
            raise invalid("the prompt is empty")
        max_tokens = sampling.max_tokens or max(limit - len(prompt), 1)
        if len(whole) > most or len(prompt) + max_tokens > limit:
            raise invalid(
                f"This model's maximum context length is {limit} tokens, but the prompt has "
                f"{'over ' * (len(whole) > most)}{len(prompt)} and the answer may have {max_tokens}"
            )
        return text, prompt, sampling, max_tokens

    def _described(self, token: Token) -> dict[int, dict[str, Any]]:
        return {
            id: {"logprob": logprob, "rank": rank, "decoded_token": self._codec.decode([id], False)}
            for id, (logprob, rank) in token.logprobs.items()
        }


def _sampling_of(request: Request) -> Sampling:
    """As in Triton's vLLM backend, the request's parameters do if the input is missing."""
    fields: Any = {k: v for k, v in request.parameters.items() if k in Sampling.__struct_fields__}
    if "sampling_parameters" in request.inputs:
        text = texts_of(request.inputs, "sampling_parameters")[0]
        fields = parse_json(text, "'sampling_parameters'")
    else:
        # `generate` gives arrays and objects as JSON text.
        for name in fields.keys() & {"stop", "logit_bias", "structured_outputs"}:
            if str(fields[name]).startswith(('["', "{")) and fields[name][-1] in "]}":
                fields[name] = parse_json(fields[name], f"'{name}'")
    return convert(fields, Sampling, "sampling parameters")


class _Answer:
    """What has not been sent yet. A slow reader gets more at a time, and stalls nobody."""

    def __init__(self, request: Request, prompt_tokens: int) -> None:
        inputs = request.inputs
        self.switches = {
            name: bool(on_host(inputs[name])[0]) for name in SWITCHES if name in inputs
        }
        self.is_streamed = self.switches.get("stream", False)
        self.text: list[str] = []
        self.count = 0
        self._request = request
        self._prompt_tokens = prompt_tokens
        self._logprobs: list[dict[int, dict[str, Any]]] = []
        self._cumulative_logprob = 0.0
        self._room = request.window.count if request.window else 1

    def add_logprobs(self, token: Token, described: dict[int, dict[str, Any]]) -> None:
        self._logprobs.append(described)
        self._cumulative_logprob += token.logprobs[token.id][0]

    def offer(self) -> None:
        if self.is_streamed and self._room and any(self.text):
            self._room -= 1
            self._request.send_nowait(self.take(), on_read=self._note_read)

    def _note_read(self) -> None:
        self._room += 1

    def take(self, finish_reason: str = "None") -> dict[str, Tensor]:
        """vLLM's backend spells an unfinished answer's reason so."""
        extras: dict[str, Tensor] = {
            "finish_reason": strings([finish_reason]),
            "cumulative_logprob": np.array([self._cumulative_logprob], np.float32),
            "logprobs": np.array([msgspec.json.encode(self._logprobs)], object),
            "num_input_tokens": np.array([self._prompt_tokens], np.uint32),
            "num_output_tokens": np.array([self.count], np.uint32),
        }
        outputs = {k: v for k, v in extras.items() if self.switches.get(f"return_{k}")}
        outputs["text_output"] = strings(["".join(self.text)])
        self.text, self.count, self._logprobs = [], 0, []
        return outputs
