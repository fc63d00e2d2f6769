"""Speed, size and agreement with the float model, for each weight type, on two real models.

Speech is synthesised with eSpeak NG. Agreement is the share of the float model's labels that stay.
"""

import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ort_recurrent
import runtimes
from report import Figures, Table, section
from runtimes import WEIGHT_TYPES
from settings import ROOT, CannotRun, Settings

sys.path.append(str(ROOT / "examples"))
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


def speech_sets(feeds: runtimes.Feeds) -> dict[str, list[runtimes.Feeds]]:
    if not shutil.which("espeak-ng"):
        raise CannotRun("espeak-ng is not installed")
    (name,) = feeds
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


INPUT_MAKERS = {"pyannote-segmentation": speech_sets, "tashkeel": text_sets}


def measure(folder: Path, effort: float) -> Table:
    model, feeds = runtimes.load_case(folder)
    sets = INPUT_MAKERS[folder.name](feeds)
    models = {weights: ort_recurrent.rewrite(model, weights=weights) for weights in WEIGHT_TYPES}
    sessions = {"ORT": runtimes.stock_session(model, 1)}
    sessions |= {weights: runtimes.our_session(model, 1, weights) for weights in WEIGHT_TYPES}

    def labels(name: str, kind: str) -> np.ndarray:
        scores = [sessions[name].run(None, inputs)[-1] for inputs in sets[kind]]
        return np.stack([each.argmax(-1).ravel() for each in scores])

    expected = {kind: labels("ORT", kind) for kind in sets}
    calls = {name: runtimes.calling(session, feeds) for name, session in sessions.items()}
    times = runtimes.medians(calls, 1, 0.3 * effort)
    columns = [f"{kind}: {what}" for kind in sets for what in ("mean", "worst")]
    title = f"`{folder.name}`, on {len(sets['clean'])} inputs of each kind"
    table = Table(title, "weights", "speed-up", "MB", *columns)
    for weights in WEIGHT_TYPES:
        shares = [np.mean(labels(weights, kind) == expected[kind], axis=1) for kind in sets]
        cells = [f"{value:.2%}" for share in shares for value in (share.mean(), share.min())]
        megabytes = models[weights].ByteSize() / 1e6
        table.add(weights, f"{times['ORT'] / times[weights]:.2f}", f"{megabytes:.1f}", *cells)
    return table


def run(settings: Settings) -> Figures:
    folders = [folder for name in INPUT_MAKERS for folder in settings.folders(f"models/{name}")]
    tables = [measure(folder, settings.effort) for folder in folders]
    return {"agreement": section("agreement", tables)}
