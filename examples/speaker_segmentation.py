"""Print who speaks when in a recording, with pyannote's segmentation model."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from audio import RATE, SAMPLE, read_audio, segments

import ort_recurrent

REPOSITORY = "onnx-community/pyannote-segmentation-3.0"
FRAME = 270  # samples between the model's outputs
WINDOW = 10 * RATE
HOP_FRAMES = 296  # half a window
# The model's seven classes are the sets of at most two of three speakers.
SPEAKERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])


def download() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(REPOSITORY, "onnx/model.onnx")
    except Exception as error:
        raise SystemExit(f"cannot download {REPOSITORY}; pass --model PATH. ({error})") from None


def who_speaks(session: ort.InferenceSession, samples: np.ndarray) -> np.ndarray:
    """Return [frames, 3] booleans. The model numbers speakers anew in each window, so each is
    matched to the last where they overlap; one who is silent there may come back as another."""
    active = np.zeros((0, 3), bool)
    for start in range(0, max(len(samples) - WINDOW + HOP_FRAMES * FRAME, 1), HOP_FRAMES * FRAME):
        window = np.zeros((1, 1, WINDOW), np.float32)
        piece = samples[start : start + WINDOW]
        window[0, 0, : len(piece)] = piece
        (scores,) = session.run(None, {session.get_inputs()[0].name: window})
        new, known = SPEAKERS[scores[0].argmax(axis=1)].astype(bool), active[start // FRAME :]
        orders = [list(order) for order in itertools.permutations(range(3))]
        order = orders[np.argmin([np.sum(new[: len(known), order] != known) for order in orders])]
        active = np.concatenate([active, new[len(known) :, order]])
    return active[: len(samples) // FRAME]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path, nargs="?", default=SAMPLE)
    parser.add_argument(
        "--model", type=Path, help=f"a local copy of {REPOSITORY}'s onnx/model.onnx"
    )
    parser.add_argument("--stock", action="store_true", help="run without ort-recurrent")
    arguments = parser.parse_args()
    if arguments.model and not arguments.model.is_file():
        parser.error(f"there is no file {arguments.model}")
    samples = read_audio(arguments.wav)

    options = ort.SessionOptions()
    if not arguments.stock:
        ort_recurrent.enable(options)
    session = ort.InferenceSession(arguments.model or download(), options)

    started = time.perf_counter()
    active = who_speaks(session, samples)
    milliseconds = 1000 * (time.perf_counter() - started)
    turns = [(*s, i + 1) for i, own in enumerate(active.T) for s in segments(own, FRAME / RATE)]
    for start, end, speaker in sorted(turns):
        print(f"{start:7.2f} - {end:7.2f}  speaker {speaker}")
    kernels = "stock ONNX Runtime" if arguments.stock else f"{ort_recurrent.cpu_target()} kernels"
    print(
        f"{len(samples) / RATE:.1f} s of audio in {milliseconds:.0f} ms, {kernels}", file=sys.stderr
    )


if __name__ == "__main__":
    main()
