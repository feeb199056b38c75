"""Transcription with a real Whisper, beside transformers' pipeline."""

import io
import re

import av
import openai
import pytest

from tests.transformers_backend.hub import SPEECH, WHISPER, client_of, folder_of
from tritoncore.backend import ServingError
from tritoncore_transformers.runtime.audio import decode_audio


def recoded(container, codec, rate=44100, layout="stereo", times=1):
    with av.open(file := io.BytesIO(), "w", format=container) as target:
        stream = target.add_stream(codec, rate=rate, layout=layout)
        for _ in range(times):
            with av.open(SPEECH) as source:
                for frame in source.decode(audio=0):
                    frame.pts = None
                    target.mux(stream.encode(frame))
        target.mux(stream.encode(None))
    return file.getvalue()


@pytest.fixture(scope="module")
def transcribe(serve):
    create = client_of(serve(f"hf:{WHISPER}", "--cpu-budget=1")).audio.transcriptions.create
    return lambda file=SPEECH, **options: create(model=WHISPER, file=file, **options)


@pytest.fixture(scope="module")
def library():
    from transformers import pipeline

    recognise = pipeline("automatic-speech-recognition", str(folder_of(WHISPER)), device="cpu")
    return lambda file, **options: recognise(decode_audio(file, 16000, 100), **options)[
        "text"
    ].strip()


def test_the_text_is_the_pipelines(transcribe, library):
    text = transcribe().text
    assert text == library(SPEECH.read_bytes())
    assert "this is a test" in text.lower()


@pytest.mark.slow
def test_audio_longer_than_a_window(transcribe, library):
    file = recoded("flac", "flac", 16000, "mono", times=6)
    answer = transcribe(file, response_format="verbose_json")
    assert answer.text == library(file, return_timestamps=True)
    assert answer.duration >= answer.segments[-1].end > 30
    assert answer.language == "english"


def test_the_other_forms(transcribe):
    options = {"language": "en", "prompt": "A speech server."}
    assert "This is a test" in transcribe(response_format="text", **options)
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n\w", transcribe(response_format="srt"))
    *_, done = transcribe(stream=True, temperature=0.1)
    assert (done.type, "This is a test" in done.text) == ("transcript.text.done", True)
    words = transcribe(response_format="verbose_json", timestamp_granularities=["word"]).words
    assert "test" in [each.word for each in words]
    assert words[0].end <= words[-1].start


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"file": b"not audio"}, "cannot be decoded"),
        ({"file": b""}, "cannot be decoded"),
        ({"language": "klingon"}, "no language 'klingon'"),
        ({"prompt": "<|endoftext|>"}, "prompt"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
    ],
)
def test_a_bad_request_names_the_cause(transcribe, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        transcribe(**options)


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 8000),
        ("wav", "pcm_f32le", 96000),
        ("mp3", "libmp3lame", 44100),
        ("mp4", "aac", 44100),
        ("adts", "aac", 22050),
        ("webm", "libopus", 48000),
        ("flac", "flac", 44100),
        ("aiff", "pcm_s16be", 44100),
    ],
)
def test_common_formats_decode_to_the_same_sound(container, codec, rate):
    plain, other = (
        decode_audio(file, 16000, 100)
        for file in (SPEECH.read_bytes(), recoded(container, codec, rate))
    )
    assert len(other) == pytest.approx(len(plain), rel=0.03)
    assert other.std() == pytest.approx(plain.std(), rel=0.15)


@pytest.mark.slow
def test_a_ctc_model(serve):
    from transformers import pipeline

    name = "facebook/wav2vec2-base-960h"
    answer = client_of(serve(f"hf:{name}")).audio.transcriptions.create(model=name, file=SPEECH)
    recognise = pipeline("automatic-speech-recognition", str(folder_of(name)))
    assert answer.text == recognise(decode_audio(SPEECH.read_bytes(), 16000, 100))["text"]


def test_a_playlist_cannot_make_the_server_open_other_files():
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{SPEECH}\n#EXT-X-ENDLIST\n"
    for text in (playlist, f"ffconcat version 1.0\nfile {SPEECH}\n"):
        with pytest.raises(ServingError, match="cannot be decoded"):
            decode_audio(text.encode(), 16000, 100)


def test_audio_past_the_limit_is_refused():
    with pytest.raises(ServingError, match="limit of 2 s"):
        decode_audio(SPEECH.read_bytes(), 16000, 2)
