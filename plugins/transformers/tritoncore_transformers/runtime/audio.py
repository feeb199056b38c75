"""From an audio or video file to mono samples at a model's rate."""

import io

import av
import numpy as np

from tritoncore.backend import Array
from tritoncore_transformers.values import invalid

# FFmpeg's other formats include playlists, which would have it open files and addresses.
_FORMATS = "wav,mp3,flac,ogg,mov,matroska,aac,aiff,mpeg,amr"


def decode_audio(file: bytes, rate: int, max_secs: float) -> Array:
    resampler, pieces, count = av.AudioResampler("flt", "mono", rate), [], 0
    try:
        with av.open(io.BytesIO(file), "r", options={"format_whitelist": _FORMATS}) as container:
            if not container.streams.audio:
                raise invalid("the file has no sound track")
            for frame in container.decode(audio=0):
                pieces += resampler.resample(frame)
                count += frame.samples
                if count > max_secs * frame.sample_rate:
                    raise invalid(
                        f"the audio is longer than the limit of {max_secs:g} s "
                        "(the model parameter tritoncore.max_audio_secs)"
                    )
            pieces += resampler.resample(None)
    except (av.FFmpegError, ValueError) as error:
        raise invalid(
            f"the audio cannot be decoded ({getattr(error, 'strerror', error)}); "
            "send WAV, MP3, FLAC, Ogg, MP4, M4A, WebM, AAC, AIFF or AMR"
        ) from None
    if not pieces:
        raise invalid("the audio is empty")
    return np.concatenate([piece.to_ndarray()[0] for piece in pieces])
