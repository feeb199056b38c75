"""OpenAI's `/v1/audio/transcriptions`."""

from collections.abc import AsyncGenerator
from typing import Any, Literal

import msgspec
import numpy as np
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.responses import PlainTextResponse

from tritoncore_transformers.routes.catalog import find
from tritoncore_transformers.routes.web import Visit
from tritoncore_transformers.values import invalid

_GRANULARITIES = "timestamp_granularities[]"


class TranscriptionForm(msgspec.Struct):
    file: bytes
    model: str = ""
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False
    granularities: set[Literal["segment", "word"]] = msgspec.field(
        default_factory=set, name=_GRANULARITIES
    )


async def transcriptions(visit: Visit) -> object:
    form = await _read_form(visit)
    model, style = await find(visit.server, form.model, "transcribe"), form.response_format
    if form.granularities and style != "verbose_json":
        raise invalid("'timestamp_granularities' needs the response_format verbose_json")
    if form.stream and style not in ("json", "text"):
        raise invalid("'stream' needs the response_format json or text")

    async def transcribe(timestamps: str | None) -> dict[str, Any]:
        options = {
            "language": form.language,
            "prompt": form.prompt,
            "temperature": form.temperature,
        }
        inputs: Any = {"audio": np.array([form.file], object)}
        return await visit.infer(visit.asking(model.name, inputs, timestamps=timestamps, **options))

    if style == "verbose_json":
        kinds = sorted(form.granularities) or ["segment"]
        return _verbose({kind: await transcribe(kind) for kind in kinds})
    if style in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(await transcribe("segment"), style))
    text = (await transcribe(None))["text"][0].decode()
    if form.stream:
        return _events(text)
    return {"text": text} if style == "json" else PlainTextResponse(text + "\n")


async def _read_form(visit: Visit) -> TranscriptionForm:
    try:
        async with visit.request.form(max_files=1, max_fields=64) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise invalid("send the audio as the file 'file' of a multipart form")
            fields = {
                **form,
                "file": await file.read(),
                _GRANULARITIES: form.getlist(_GRANULARITIES),
            }
    except (HTTPException, MultiPartException, ValueError) as error:
        raise invalid(f"the form cannot be read: {getattr(error, 'message', error)}") from None
    return visit.checked(fields, TranscriptionForm)


def _pieces(outputs: dict[str, Any]) -> list[tuple[str, float, float]]:
    timed = zip(outputs["piece_text"], outputs["piece_times"].tolist(), strict=True)
    return [(text.decode(), round(start, 3), round(end, 3)) for text, (start, end) in timed]


def _verbose(results: dict[str, dict[str, Any]]) -> dict[str, object]:
    first = next(iter(results.values()))
    document = {name: first[name][0].decode() for name in ("language", "text")}
    document |= {"task": "transcribe", "duration": round(float(first["duration"][0]), 3)}
    if "segment" in results:
        document["segments"] = [
            {"id": number, "start": start, "end": end, "text": text}
            for number, (text, start, end) in enumerate(_pieces(results["segment"]))
        ]
    if "word" in results:
        document["words"] = [
            {"word": text.strip(), "start": start, "end": end}
            for text, start, end in _pieces(results["word"])
        ]
    return document


def _subtitles(outputs: dict[str, Any], style: str) -> str:
    def clock(seconds: float) -> str:
        minutes, millis = divmod(round(seconds * 1000), 60_000)
        mark = "," if style == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{millis // 1000:02}{mark}{millis % 1000:03}"

    cues = []
    for number, (text, start, end) in enumerate(_pieces(outputs), 1):
        # A blank line or an arrow in the text would start another cue.
        line = " ".join(text.split()).replace("-->", "->")
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{line}\n\n")
    return "WEBVTT\n\n" * (style == "vtt") + "".join(cues)


async def _events(text: str) -> AsyncGenerator[object, None]:
    """The pipeline gives its text all at once."""
    yield {"type": "transcript.text.delta", "delta": text}
    yield {"type": "transcript.text.done", "text": text}
