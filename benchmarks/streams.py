"""Time `Stream` against stock ORT with the state carried by hand, on one thread.

Each model is a folder with model.onnx, inputs.npz, and a clip of frames in stream.npz.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import onnxruntime as ort

import ort_recurrent
import runtimes
from ort_recurrent.state_metadata import read_pairs
from ort_recurrent.timing import time_in_turns
from runtimes import micros, print_header, print_row


def measure(folder: Path, seconds: float) -> None:
    path, feeds, clip = (
        folder / "model.onnx",
        np.load(folder / "inputs.npz"),
        np.load(folder / "stream.npz"),
    )
    ours = ort_recurrent.InferenceSession(path, runtimes.options(1))
    stock, stream = ort.InferenceSession(path, runtimes.options(1)), ort_recurrent.Stream(ours)
    names = [output.name for output in stock.get_outputs()]
    pairs = {
        name: names.index(pair.output)
        for name, pair in read_pairs(ours.get_modelmeta().custom_metadata_map).items()
    }
    state = {name: np.zeros_like(feeds[name]) for name in pairs}
    fixed = {name: feeds[name] for name in feeds if name not in state}
    frames = [
        fixed | dict(zip(clip, map(np.asarray, values), strict=True))
        for values in zip(*clip.values(), strict=True)
    ]
    for_stock, for_stream = itertools.cycle(frames), itertools.cycle(frames)

    def by_hand() -> np.ndarray:
        results = stock.run(names, next(for_stock) | state)
        for name, position in pairs.items():
            state[name] = results[position]
        return results[0]

    def streamed() -> np.ndarray:
        return stream.step(next(for_stream))[names[0]]

    for _ in frames:
        np.testing.assert_allclose(streamed(), by_hand(), rtol=1e-3, atol=1e-3)
    theirs, own = time_in_turns({"stock": by_hand, "ours": streamed}, seconds=seconds).values()
    megabytes = path.stat().st_size / 1e6
    print_row(
        folder.name,
        f"{megabytes:.1f}",
        *map(micros, (theirs.median, theirs.p99, own.median, own.p99)),
        f"{theirs.median / own.median:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each side and model")
    arguments = parser.parse_args()
    print_header("model", "MB", "by hand, µs", "p99", "Stream, µs", "p99", "speed-up")
    for folder in arguments.folders:
        if (folder / "stream.npz").exists():
            measure(folder, arguments.seconds)


if __name__ == "__main__":
    main()
