"""Speed, size and agreement with the float model, for each weight type, on two real models.

Speech is synthesised with eSpeak NG. Agreement is the share of the float model's labels that stay.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

import ort_recurrent
import runtimes
from ort_recurrent.precision import WEIGHT_TYPES
from ort_recurrent.timing import time_in_turns
from runtimes import print_header, print_row

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from audio import RATE, read_audio

VOICES = ["en-us+m1", "en+f2", "en-us+m3", "en+f4", "de+m2", "fr+f1", "es+m7"]
SENTENCES = [
    "The ferry leaves at half past six, unless the wind turns.",
    "Did you remember to water the plants on the balcony?",
    "Seven of the twelve boxes were still wet this morning.",
    "I would rather walk than wait another hour for the bus.",
    "Please read the second page aloud, a little more slowly.",
]
NOISE_DECIBELS = 20  # below the speech


def conversations() -> Iterator[np.ndarray]:
    """Yield ten seconds for each pair of voices, who take turns and sometimes overlap."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for pair in itertools.combinations(VOICES, 2):
            clip, start = np.zeros(20 * RATE, np.float32), RATE // 2
            for voice in (*pair, pair[0]):
                path = Path(folder, "turn.wav")
                subprocess.run(
                    ["espeak-ng", "-v", voice, "-w", path, rng.choice(SENTENCES)], check=True
                )
                turn = read_audio(path)
                clip[start : start + len(turn)] += 0.5 * turn
                start += len(turn) + int(rng.uniform(-0.8, 0.5) * RATE)
            yield clip[None, None, : 10 * RATE]


def speech_sets(name: str) -> dict[str, list[runtimes.Feeds]]:
    clips, rng = list(conversations()), np.random.default_rng(1)
    noisy = [
        c + rng.normal(0, c.std() / 10 ** (NOISE_DECIBELS / 20), c.shape).astype(np.float32)
        for c in clips
    ]
    return {"clean": [{name: clip} for clip in clips], "noisy": [{name: clip} for clip in noisy]}


def text_sets(feeds: runtimes.Feeds) -> dict[str, list[runtimes.Feeds]]:
    """The given text, its words shuffled, and those with a tenth of the letters replaced."""
    rng, text = np.random.default_rng(0), feeds["char_inputs"][0]
    space = np.bincount(text).argmax()
    words = np.split(text, np.flatnonzero(text == space) + 1)
    clean = [
        text,
        *(np.concatenate([words[i] for i in rng.permutation(len(words))]) for _ in range(24)),
    ]
    noisy = [np.where(rng.random(len(t)) < 0.1, rng.choice(text, len(t)), t) for t in clean]
    return {
        name: [{**feeds, "char_inputs": t[None]} for t in texts]
        for name, texts in (("clean", clean), ("noisy", noisy))
    }


def report(folder: Path, keep_float: list[str]) -> None:
    model, feeds = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    sets = text_sets(feeds) if "char_inputs" in feeds else speech_sets(next(iter(feeds)))
    models = {"stock": model} | {w: ort_recurrent.rewrite(model, weights=w) for w in WEIGHT_TYPES}
    if kept := [each.node for each in ort_recurrent.explain(model) if each.node in keep_float]:
        models[f"int8 but {', '.join(kept)}"] = ort_recurrent.rewrite(
            model, weights="int8", keep_float=kept
        )

    def call(name: str, inputs: runtimes.Feeds) -> runtimes.Call:
        return (runtimes.stock if name == "stock" else runtimes.enabled)(models[name], inputs, 1)

    def labels(name: str, cases: list[runtimes.Feeds]) -> np.ndarray:
        inputs: dict[str, np.ndarray] = {}
        run = call(name, inputs)
        return np.stack([inputs.update(case) or run()[-1].argmax(-1).ravel() for case in cases])

    expected = {kind: labels("stock", cases) for kind, cases in sets.items()}
    times = time_in_turns({name: call(name, feeds) for name in models}, seconds=1)
    print(f"\n{folder.name}, {len(sets['clean'])} inputs of each kind\n")
    print_header(
        "weights",
        "speed-up",
        "MB",
        *(f"{kind}: {what}" for kind in sets for what in ("mean", "worst")),
    )
    for name in list(models)[1:]:
        shares = [
            np.mean(labels(name, cases) == expected[kind], axis=1) for kind, cases in sets.items()
        ]
        cells = (f"{value:.2%}" for share in shares for value in (share.mean(), share.min()))
        print_row(
            name,
            f"{times['stock'].median / times[name].median:.2f}",
            f"{models[name].ByteSize() / 1e6:.1f}",
            *cells,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", help="pyannote's and tashkeel's, with inputs.npz"
    )
    parser.add_argument(
        "--keep-float", nargs="+", default=[], metavar="NODE", help="also try int8 without these"
    )
    arguments = parser.parse_args()
    for folder in arguments.folders:
        report(folder, arguments.keep_float)


if __name__ == "__main__":
    main()
