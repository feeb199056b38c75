"""Speech to text, through transformers' own pipeline."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from tritoncore.backend import Array, Batch, Code, Request, ServingError, Tensor, on_host
from tritoncore_transformers.runtime.audio import decode_audio
from tritoncore_transformers.runtime.loader import Loader
from tritoncore_transformers.values import convert, invalid, strings

_WINDOW_SECS = 30
# Whisper has 448 positions, of which the pipeline keeps 256 for the text.
_PROMPT_TOKENS = 180
_SHORTEST_SECS = 0.1


class AudioOptions(msgspec.Struct):
    """A request's parameters."""

    language: str = ""
    prompt: str = ""
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0
    timestamps: Literal["", "segment", "word"] = ""


class Transcriber:
    def __init__(self, loader: Loader) -> None:
        self._is_whisper = loader.part(transformers.AutoConfig).model_type == "whisper"
        kind = "AutoModelForSpeechSeq2Seq" if self._is_whisper else "AutoModelForCTC"
        network = loader.network(getattr(transformers, kind))
        self._pipeline: Any = transformers.AutomaticSpeechRecognitionPipeline(
            network,
            loader.part(transformers.AutoFeatureExtractor),
            loader.part(transformers.AutoTokenizer),
            device=loader.device,
        )
        self._rate = self._pipeline.feature_extractor.sampling_rate
        self._max_secs = loader.options.max_audio_secs
        self._request: Request | None = None
        network.register_forward_pre_hook(self._stop_if_cancelled)

    def execute(self, requests: Batch) -> None:
        for self._request in requests:
            try:
                self._request.respond(self._transcribe(self._request))
            except ServingError as error:
                self._request.fail(error)
        self._request = None

    def _stop_if_cancelled(self, *_: object) -> None:
        if self._request and self._request.cancelled:
            raise ServingError("the request was cancelled", Code.CANCELLED)

    def _transcribe(self, request: Request) -> dict[str, Tensor]:
        options = convert(request.parameters, AudioOptions, "parameters")
        arguments = self._for_whisper(options) if self._is_whisper else _for_ctc(options)
        samples = decode_audio(on_host(request.inputs["audio"])[0], self._rate, self._max_secs)
        duration = len(samples) / self._rate
        if duration < _SHORTEST_SECS:
            raise invalid(f"the audio is shorter than {_SHORTEST_SECS} s")
        if self._is_whisper and duration > _WINDOW_SECS:
            # It finds each window's start by the last one's timestamps.
            arguments.setdefault("return_timestamps", True)
        result = self._pipeline(samples, **arguments)
        pieces = result.get("chunks", [])
        return {
            "text": strings([result["text"].strip()]),
            "language": strings([(pieces and pieces[0].get("language")) or options.language]),
            "duration": np.array([duration], np.float32),
            "piece_text": strings(each["text"] for each in pieces if options.timestamps),
            "piece_times": _times(pieces if options.timestamps else [], duration),
        }

    def _for_whisper(self, options: AudioOptions) -> dict[str, Any]:
        generation: dict[str, Any] = {}
        language = TO_LANGUAGE_CODE.get(options.language.lower(), options.language.lower())
        known = getattr(self._pipeline.model.generation_config, "lang_to_id", {})
        if f"<|{language}|>" in known:
            generation["language"] = LANGUAGES[language]
        elif language not in ("", "en"):
            raise invalid(f"the model has no language {language!r:.40}; give a code such as 'en'")
        if options.prompt:
            try:
                ids = self._pipeline.tokenizer.get_prompt_ids(options.prompt, return_tensors="pt")
            except ValueError as error:
                raise invalid(f"'prompt': {error}") from None
            kept = [0, *range(max(len(ids) - _PROMPT_TOKENS, 1), len(ids))]
            generation["prompt_ids"] = ids[kept].to(self._pipeline.device)
        if options.temperature:
            generation |= {"temperature": options.temperature, "num_beams": 1}
        arguments = {"generate_kwargs": generation, "return_language": True}
        if options.timestamps:
            arguments["return_timestamps"] = "word" if options.timestamps == "word" else True
        return arguments


def _for_ctc(options: AudioOptions) -> dict[str, Any]:
    for name in ("language", "prompt", "temperature"):
        if getattr(options, name):
            raise invalid(f"'{name}' is for Whisper, and this model cannot follow it")
    # Such a model has no segments of its own.
    timestamps = {"return_timestamps": "word"} if options.timestamps else {}
    return {"chunk_length_s": _WINDOW_SECS, **timestamps}


def _times(pieces: list[dict[str, Any]], duration: float) -> Array:
    """A piece that the audio cut short has no end."""
    times = np.array([each["timestamp"] for each in pieces], np.float32).reshape(-1, 2)
    return np.minimum(np.nan_to_num(times, nan=duration), np.float32(duration))
