"""Print where a recording has speech, running Silero VAD a frame at a time."""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
from audio import RATE, SAMPLE, read_audio, segments

import ort_recurrent

FRAME = 512
CONTEXT = 64  # the model also sees this much of the frame before


def packaged_model() -> Path:
    # Found without importing the package, which would need PyTorch.
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise SystemExit("run `pip install --no-deps silero-vad`, or pass --model PATH")
    return Path(package.origin).parent / "data" / "silero_vad.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path, nargs="?", default=SAMPLE)
    parser.add_argument("--model", type=Path, help="by default, the silero-vad package's")
    arguments = parser.parse_args()
    if arguments.model and not arguments.model.is_file():
        parser.error(f"there is no file {arguments.model}")
    samples = read_audio(arguments.wav)
    samples = np.pad(samples, (CONTEXT, -len(samples) % FRAME))

    stream = ort_recurrent.Stream(
        ort_recurrent.InferenceSession(arguments.model or packaged_model())
    )
    rate, chances = np.array(RATE, np.int64), []
    for start in range(0, len(samples) - CONTEXT, FRAME):
        frame = samples[np.newaxis, start : start + CONTEXT + FRAME]
        chances.append(stream.step({"input": frame, "sr": rate})["output"].item())

    for start, end in segments(np.array(chances) > 0.5, FRAME / RATE):
        print(f"{start:7.2f} - {end:7.2f}  speech")


if __name__ == "__main__":
    main()
