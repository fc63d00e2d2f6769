"""Print where each recording in a folder has speech, with one Stream.run for each, on Ray."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime as ort
import ray
from audio import RATE, read_audio, segments
from numpy.lib.stride_tricks import sliding_window_view
from ray.util import ActorPool
from voice_detection import CONTEXT, FRAME, packaged_model

import ort_recurrent


@ray.remote(num_cpus=1)
class Detector:
    """Holds a session, on one core. The recordings must be where its machine can read them."""

    def __init__(self, model: bytes) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.stream = ort_recurrent.Stream(ort_recurrent.InferenceSession(model, options))

    def describe(self, path: Path) -> list[str]:
        try:
            samples = read_audio(path)
        except SystemExit as error:
            return [str(error)]
        samples = np.pad(samples, (CONTEXT, -len(samples) % FRAME))
        frames = sliding_window_view(samples, CONTEXT + FRAME)[::FRAME, np.newaxis]
        self.stream.reset()
        chances = self.stream.run({"input": frames, "sr": np.array(RATE)})["output"]
        speech = segments(chances.ravel() > 0.5, FRAME / RATE)
        return [f"{start:7.2f} - {end:7.2f}  {path.name}" for start, end in speech]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, help="by default, the silero-vad package's")
    parser.add_argument("--address", default="local", help="of a Ray cluster; by default a new one")
    arguments = parser.parse_args()
    paths = sorted(
        path for path in arguments.folder.resolve().glob("*") if path.suffix.lower() == ".wav"
    )
    if not paths:
        parser.error(f"{arguments.folder} holds no .wav file")

    # The workers get this file's classes by value, and import its helpers from here.
    ray.init(
        arguments.address, runtime_env={"py_modules": [str(Path(__file__).with_name("audio.py"))]}
    )
    model = ray.put((arguments.model or packaged_model()).read_bytes())
    count = min(len(paths), int(ray.cluster_resources()["CPU"]))
    detectors = ActorPool([Detector.remote(model) for _ in range(count)])
    for lines in detectors.map(lambda detector, path: detector.describe.remote(path), paths):
        for line in lines:
            print(line)


if __name__ == "__main__":
    main()
