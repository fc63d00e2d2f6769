"""What the audio examples share: reading a recording, and turning frames into segments."""

from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

RATE = 16000
SAMPLE = Path(__file__).with_name("two_voices.wav")  # synthetic speech, from eSpeak NG


def read_audio(path: Path) -> np.ndarray:
    """Return the recording as 16 kHz mono."""
    try:
        with path.open("rb") as file:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.LibsndfileError) as error:
        raise SystemExit(f"cannot read {path}: {getattr(error, 'error_string', error)}") from None
    if not samples.size:
        raise SystemExit(f"{path} holds no sound")
    return resample_poly(samples.mean(axis=1), RATE, rate).astype(np.float32)


def segments(active: np.ndarray, frame_seconds: float) -> list[tuple[float, float]]:
    """Return the start and the end, in seconds, of each run of active frames."""
    edges = np.flatnonzero(np.diff(active, prepend=False, append=False)) * frame_seconds
    return list(zip(edges[::2], edges[1::2], strict=True))
