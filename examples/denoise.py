"""Clean a recording with a per-frame denoiser, such as GTCRN: whole, or in live blocks."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
from audio import RATE, open_audio
from tqdm import tqdm

import ort_recurrent

WINDOW, HOP = 512, 256  # as GTCRN, UL-UNAS and others were trained, at 16 kHz
SECONDS_AT_ONCE = 10  # of a whole file


class Denoiser:
    """Cleans one channel at any rate, in blocks of any length that line up with the input."""

    def __init__(self, session: ort_recurrent.InferenceSession, rate: int) -> None:
        self.stream = ort_recurrent.Stream(session)
        self.down = soxr.ResampleStream(rate, RATE, 1)
        self.up = soxr.ResampleStream(RATE, rate, 1)
        self.waiting = np.zeros(0, np.float32)  # less than a hop
        self.lateness = WINDOW - HOP  # the samples that are still to be dropped

    def clean(self, block: np.ndarray, is_last: bool) -> np.ndarray:
        samples = np.concatenate([self.waiting, self.down.resample_chunk(block, is_last)])
        if is_last:
            samples = np.pad(samples, (0, WINDOW + HOP))  # silence pushes out the end
        samples, self.waiting = np.split(samples, [len(samples) // HOP * HOP])
        cleaned = self.stream.step({"samples": samples})["samples_out"]
        early, cleaned = np.split(cleaned, [self.lateness])
        self.lateness -= len(early)
        return self.up.resample_chunk(cleaned, is_last)


def cleaned_blocks(denoisers: list[Denoiser], blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Take and yield blocks of [samples, channels]."""

    def clean(block: np.ndarray, is_last: bool) -> np.ndarray:
        channels = zip(denoisers, block.T.copy(), strict=True)
        return np.stack([each.clean(samples, is_last) for each, samples in channels], axis=1)

    for block in blocks:
        yield clean(block, is_last=False)
    yield clean(np.zeros((0, len(denoisers)), np.float32), is_last=True)


def load_denoiser(path: Path) -> ort_recurrent.InferenceSession:
    window = np.sqrt(np.hanning(WINDOW + 1)[:-1])
    try:
        model = ort_recurrent.with_stft(path, window=window, hop=HOP)
        session = ort_recurrent.InferenceSession(model)
        # This fails if the model needs another input, before anything is written.
        ort_recurrent.Stream(session).step({"samples": np.zeros(HOP, np.float32)})
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot use {path}: {error}") from None
    return session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="takes and gives one frame of 257 complex bins")
    parser.add_argument("noisy", type=Path)
    parser.add_argument("clean", type=Path, help="the WAV file to write, which must be new")
    parser.add_argument("--live", type=float, metavar="MS", help="take blocks of this length")
    arguments = parser.parse_args()
    if arguments.live is not None and not 0 < arguments.live <= 1000 * SECONDS_AT_ONCE:
        parser.error(f"--live must be above 0, and at most {1000 * SECONDS_AT_ONCE}")
    seconds = SECONDS_AT_ONCE if arguments.live is None else arguments.live / 1000

    with open_audio(arguments.noisy) as noisy:
        session, rate, left = load_denoiser(arguments.model), noisy.samplerate, noisy.frames
        denoisers = [Denoiser(session, rate) for _ in range(noisy.channels)]
        size = max(round(seconds * rate), 1)
        blocks = noisy.blocks(size, frames=left, dtype="float32", always_2d=True)
        try:
            file = arguments.clean.open("xb")
        except OSError as error:
            raise SystemExit(f"cannot write {arguments.clean}: {error.strerror}") from None
        # The bar shows only on a terminal, and only once a second has passed.
        bar = tqdm(total=left, unit=" samples", unit_scale=True, delay=1, disable=None)
        with file, bar, soundfile.SoundFile(file, "w", rate, noisy.channels, format="WAV") as clean:
            for block in cleaned_blocks(denoisers, blocks):
                clean.write(block[:left].clip(-1, 1))
                bar.update(len(block[:left]))
                left -= len(block[:left])


if __name__ == "__main__":
    main()
