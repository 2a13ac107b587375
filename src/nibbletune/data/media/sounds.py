"""Sound files as one channel at the rate that a model takes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soundfile
import soxr

from nibbletune.data.media import Media
from nibbletune.errors import NibbletuneError

_FRAMES_AT_ONCE = 1 << 18
_SECONDS_OF_A_PAUSE = 0.2
_LAST_SHARE = 0.25  # of a window, in which it may end


def read_sound(media: Media, rate: int, most_seconds: float, advice: str) -> np.ndarray:
    return np.concatenate(list(_blocks(media, rate, most_seconds, advice)))


def windows_of(media: Media, rate: int, size: int, most_seconds: float) -> Iterator[np.ndarray]:
    """Pieces of at most `size` samples, each of which ends at a quiet place."""
    waiting, pause = np.empty(0, np.float32), max(int(_SECONDS_OF_A_PAUSE * rate), 2)
    for block in _blocks(media, rate, most_seconds, "Split it."):
        waiting = np.concatenate([waiting, block])
        while len(waiting) > size:
            first = min(int(size * (1 - _LAST_SHARE)), size - pause - 1)
            energy = np.square(waiting[first:size], dtype=np.float64).cumsum()
            end = first + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
            yield waiting[:end]
            waiting = waiting[end:]
    yield waiting


def as_wav(samples: Any, rate: Any) -> bytes:
    try:
        values, file = np.asarray(samples, np.float32), io.BytesIO()
        soundfile.write(file, values.T, int(rate), "FLOAT", format="WAV")
    except (ValueError, TypeError, OverflowError, IndexError, soundfile.SoundFileError):
        raise NibbletuneError("a sound's 'array' needs numbers, and a 'sampling_rate'.") from None
    return file.getvalue()


def _blocks(media: Media, rate: int, most_seconds: float, advice: str) -> Iterator[np.ndarray]:
    with _opened(media) as file:
        if (seconds := file.frames / file.samplerate) > most_seconds:
            raise NibbletuneError(
                f"{media.name} lasts {seconds:,.2f} seconds, over the limit of "
                f"{most_seconds:,g}. {advice}"
            )
        resampler, count = soxr.ResampleStream(file.samplerate, rate, 1), 0
        while len(block := file.read(_FRAMES_AT_ONCE, "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise NibbletuneError(f"{media.name} holds samples that are not numbers.")
            count += len(block)
            yield resampler.resample_chunk(block.mean(1))
        if not count:
            raise NibbletuneError(f"{media.name} holds no sound.")
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


@contextmanager
def _opened(media: Media) -> Iterator[soundfile.SoundFile]:
    try:
        with media.opened() as file, soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.SoundFileError:
        raise NibbletuneError(
            f"{media.name} is damaged, or is no sound in WAV, FLAC, MP3, Ogg or AIFF. "
            "Save it as one of those."
        ) from None
