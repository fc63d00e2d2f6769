"""What the audio examples share: reading a recording, and turning frames into segments."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16000
SAMPLE = Path(__file__).with_name("two_voices.wav")  # synthetic speech, from eSpeak NG


@contextlib.contextmanager
def open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    """Open a recording, or exit with the reason."""
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if not sound.frames:
                raise SystemExit(f"{path} holds no sound")
            yield sound
    except (OSError, soundfile.LibsndfileError) as error:
        raise SystemExit(f"cannot read {path}: {getattr(error, 'error_string', error)}") from None


def read_audio(path: Path) -> np.ndarray:
    """Return the recording as 16 kHz mono."""
    with open_audio(path) as sound:
        samples = sound.read(sound.frames, dtype="float32", always_2d=True).mean(axis=1)
        return soxr.resample(samples, sound.samplerate, RATE)


def segments(active: np.ndarray, frame_seconds: float) -> list[tuple[float, float]]:
    """Return the start and the end, in seconds, of each run of active frames."""
    edges = np.flatnonzero(np.diff(active, prepend=False, append=False)) * frame_seconds
    return list(zip(edges[::2], edges[1::2], strict=True))
