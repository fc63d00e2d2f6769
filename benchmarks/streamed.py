"""What `with_stft` costs, what a sliding window gains by streaming, and what `undo` costs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx

import generated
import ort_recurrent
import runtimes
from frames import load_clip
from networks.builder import Builder
from report import Figures, Table, micros, section
from settings import Settings

TOLERANCE = 1e-4
SIZE, HOP = 512, 256
WINDOW = np.sqrt(np.hanning(SIZE + 1)[:-1])
ON_SPECTRA = "gtcrn", "ul-unas", "fastenhancer-b", "lisennet"
FRAMES, NEW_FRAMES, BANDS = 76, 8, 32
CHANNELS = (24, 24, 24, 24), (24, 48, 72, 96), (96, 96, 96, 96)


def _check_transforms(
    alone: ort_recurrent.Stream, wrapped: ort_recurrent.Stream, name: str
) -> None:
    """Compare the wrapped model with the model between transforms in NumPy."""
    samples = np.pad(generated.normal(20 * HOP, scale=0.1), (SIZE - HOP, 0))
    expected = np.zeros(len(samples))
    for at in range(0, len(samples) - SIZE + 1, HOP):
        spectrum = np.fft.rfft(samples[at : at + SIZE] * WINDOW).astype(np.complex64)
        (parts,) = alone.step({name: spectrum.view(np.float32).reshape(1, -1, 1, 2)}).values()
        expected[at : at + SIZE] += np.fft.irfft(parts.view(np.complex64).ravel()) * WINDOW
    actual = wrapped.step({"samples": samples[SIZE - HOP :]})["samples_out"]
    np.testing.assert_allclose(actual, expected[: len(actual)], atol=TOLERANCE)


def stft_table(settings: Settings) -> Table:
    columns = "alone", "and then `undo`", "`with_stft`", "over alone"
    table = Table("Microseconds for a hop in `Stream`, on one thread", "model", *columns)
    for folder in (each for each in settings.folders("models/*") if each.name in ON_SPECTRA):
        model, feeds = runtimes.load_case(folder)
        clip = load_clip(folder, feeds, runtimes.stock_session(model, 1))
        assert clip is not None
        session = runtimes.our_session(model, 1)
        alone, undoing, (name,) = clip.stream(session), clip.stream(session), clip.frames[0]
        on_samples = ort_recurrent.with_stft(model, window=WINDOW, hop=HOP)
        wrapped = ort_recurrent.Stream(runtimes.our_session(on_samples, 1))
        _check_transforms(alone, wrapped, name)
        for frame in clip.frames[:4]:
            undoing.step(frame)
        calls = {
            "alone": partial(alone.step, clip.frames[0]),
            "undo": partial(_step_and_undo, undoing, clip.frames[0]),
            "wrapped": partial(wrapped.step, {"samples": generated.normal(HOP, scale=0.1)}),
        }
        took = runtimes.medians(calls, 1, 0.25 * settings.effort)
        table.add(
            folder.name, *map(micros, took.values()), f"{took['wrapped'] / took['alone']:.2f}"
        )
    return table


def _step_and_undo(stream: ort_recurrent.Stream, frame: runtimes.Feeds) -> None:
    stream.step(frame)
    stream.undo()


def wake_word_network(channels: Sequence[int]) -> onnx.ModelProto:
    """Return separable convolutions and pools that make one vector of a window of FRAMES."""
    g = Builder(0)
    g.opset = 17
    x, width = g.input("x", [1, 1, FRAMES, BANDS]), 1

    def weights(outputs: int, inputs: int, *taps: int) -> np.ndarray:
        return generated.normal(outputs, inputs, *taps, scale=(inputs * max(taps)) ** -0.5)

    pools = [2, 2], [1, 2], [2, 2], [2, 4]
    for outputs, pairs, pool in zip(channels, (1, 2, 2, 2), pools, strict=True):
        for _ in range(pairs):
            x = g.LeakyRelu(g.Conv(x, weights(outputs, width, 1, 3), pads=[0, 1, 0, 1]))
            x, width = g.LeakyRelu(g.Conv(x, weights(outputs, outputs, 3, 1))), outputs
        x = g.MaxPool(x, kernel_shape=pool, strides=pool)
    g.output("y", g.Conv(x, weights(width, width, 5, 1)), [1, width, 1, 1])
    return g.model()


def window_table(settings: Settings) -> Table:
    title = f"Microseconds for {NEW_FRAMES} new frames of a window of {FRAMES}, on one thread"
    table = Table(title, "channels", "ORT, the whole window", "`Stream`", "speed-up")
    for channels in CHANNELS:
        name = ", ".join(map(str, channels))
        if not settings.wants(name):
            continue
        model = wake_word_network(channels)
        streamable = ort_recurrent.make_streamable(model, time={"x": 2})
        stream, x = (
            ort_recurrent.Stream(runtimes.our_session(streamable, 1)),
            generated.normal(1, 1, 80, BANDS),
        )
        calls = {
            "ORT": partial(
                runtimes.stock_session(model, 1).run, None, {"x": x[:, :, :FRAMES].copy()}
            ),
            "ours": partial(stream.step, {"x": x[:, :, :NEW_FRAMES].copy()}),
        }
        np.testing.assert_allclose(stream.step({"x": x})["y"], calls["ORT"]()[0], atol=TOLERANCE)
        took = runtimes.medians(calls, 1, 0.25 * settings.effort)
        table.add(name, *map(micros, took.values()), f"{runtimes.over_stock(took):.1f}")
    return table


def run(settings: Settings) -> Figures:
    return {"streamed": section("streamed", [stft_table(settings), window_table(settings)])}
