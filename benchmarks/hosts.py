"""Native programs: a C++ host through each way in, sherpa-onnx under `run`, and the C example.

The row for recognition needs a streaming transducer in sherpa-onnx's layout, in the folder
`transducer` of `--cache`: model.onnx, decoder.onnx, joiner.onnx and tokens.txt.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import soundfile

import ort_recurrent
import runtimes
from frames import load_clip
from from_tests import native_hosts
from report import Figures, Table, micros, section
from settings import CannotRun, Settings

TOLERANCE = 1e-4
ROUNDS = 5
WAYS = "stock", "offline", "run", "option"
# sherpa-onnx reads these from a denoiser's metadata, with the shape of each state.
DENOISER = {
    "model_type": "gtcrn",
    "version": "1",
    "sample_rate": "16000",
    "n_fft": "512",
    "hop_length": "256",
    "window_length": "512",
    "window_type": "hann_sqrt",
}


def _host_times(folder: Path, scratch: Path, settings: Settings) -> dict[tuple[str, str], float]:
    """Return the least time of a load and of a call, by way. Each round is a new process."""
    model, feeds = runtimes.load_case(folder)
    clip = load_clip(folder, feeds, runtimes.stock_session(model, 1))
    options = (
        ["threads=1", *(f"state={out}={name}" for out, name in clip.pairs.items())]
        if clip
        else ["threads=1"]
    )
    onnx.save(ort_recurrent.rewrite(model), scratch / "offline.onnx")
    library = f"library={ort_recurrent.get_library_path()}"
    hosts = {
        way: partial(native_hosts.host, folder / "model.onnx", feeds, *options, way=way)
        for way in WAYS
    }
    hosts["offline"] = partial(
        native_hosts.host, scratch / "offline.onnx", feeds, *options, library
    )
    answers = {way: [*start().outputs.values()] for way, start in hosts.items()}
    assert all(runtimes.agree(each, answers["stock"], TOLERANCE) for each in answers.values())
    times: dict[tuple[str, str], float] = defaultdict(lambda: np.inf)
    for _ in range(ROUNDS):
        for way, start in hosts.items():
            seen = start(f"seconds={0.1 * settings.effort}").seen
            for kind in "load", "call":
                times[kind, way] = min(times[kind, way], seen[kind] / 1e6)
    return times


def host_table(scratch: Path, settings: Settings) -> Table:
    title = (
        "A C++ host on one thread: microseconds for a call, and milliseconds to load from the cache"
    )
    calls = "stock", "rewritten offline", "`run`", "the option", "the option over offline"
    table = Table(title, "model", *calls, "stock's load", "`run`'s", "the option's")
    for folder in settings.folders("models/*"):
        took = _host_times(folder, scratch, settings)
        loads = (f"{took['load', way] * 1e3:.0f}" for way in ("stock", "run", "option"))
        ratio = took["call", "option"] / took["call", "offline"]
        table.add(folder.name, *(micros(took["call", way]) for way in WAYS), f"{ratio:.2f}", *loads)
    return table


def _sherpa_models(scratch: Path, settings: Settings) -> Iterator[tuple[str, str, Path]]:
    yield "detection", "silero-vad-6.2", settings.data / "models/silero-vad-6.2/model.onnx"
    denoiser = onnx.load(settings.data / "models/gtcrn/model.onnx")
    shapes = {
        f"{port.name}_shape": ",".join(
            str(dim.dim_value) for dim in port.type.tensor_type.shape.dim
        )
        for port in denoiser.graph.input[1:]
    }
    onnx.helper.set_model_props(denoiser, DENOISER | shapes)
    onnx.save(denoiser, scratch / "denoiser.onnx")
    yield "denoising", "gtcrn", scratch / "denoiser.onnx"
    if (transducer := settings.cache / "transducer").exists():
        yield "recognition", transducer.resolve().name, transducer / "model.onnx"


def sherpa_table(sound: np.ndarray, scratch: Path, settings: Settings) -> Table:
    title = f"Milliseconds for {len(sound) / 16000:.0f} s of sound in sherpa-onnx, on one thread"
    table = Table(title, "task", "model", "as it is", "under `run`", "speed-up")
    np.save(scratch / "sound.npy", sound)
    program = [sys.executable, Path(__file__).with_name("sherpa_programs.py")]
    for task, name, model in _sherpa_models(scratch, settings):
        if not settings.wants(task):
            continue
        command = [*program, task, model, scratch / "sound.npy", str(0.5 * settings.effort)]
        times = defaultdict(list)
        for _ in range(3):
            for way, before in ("stock", []), ("run", native_hosts.RUN):
                printed = subprocess.check_output([*before, *command, scratch / f"{way}.npy"])
                times[way].append(float(printed))
            answers = np.load(scratch / "run.npy"), np.load(scratch / "stock.npy")
            assert answers[1].size, f"sherpa-onnx gave nothing for {task}"
            np.testing.assert_allclose(*answers, atol=TOLERANCE)
        theirs, ours = min(times["stock"]), min(times["run"])
        table.add(task, name, f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.2f}")
    return table


def c_example_table(sound: np.ndarray, settings: Settings) -> Table:
    table = Table("Microseconds for a frame", "model", "`Stream` in Python", "the C example")
    model = settings.data / "models/silero-vad-6.2/model.onnx"
    program = native_hosts.built("examples/voice_detection.c")
    command = [program, ort_recurrent.get_library_path(rewrite=True), model]
    stream = ort_recurrent.Stream(runtimes.our_session(onnx.load(model), 1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]
    frames = [{"input": window[None].copy(), "sr": np.array(16000)} for window in windows]
    expected = [stream.step(frame)["output"].item() for frame in frames]
    in_python, in_c = [], []
    for _ in range(ROUNDS):
        done = subprocess.run(
            command, input=np.tile(sound, 10).tobytes(), capture_output=True, check=True
        )
        printed = list(map(float, done.stdout.split()))
        np.testing.assert_allclose(printed[: len(expected)], expected, atol=TOLERANCE)
        in_c.append(float(done.stderr.split()[0]) / 1e6)
        in_python += runtimes.medians(
            {"": partial(stream.step, frames[99])}, 1, 0.1 * settings.effort
        ).values()
    table.add(model.parent.name, micros(min(in_python)), micros(min(in_c)))
    return table


def run(settings: Settings) -> Figures:
    if not native_hosts.CAN_BUILD or not importlib.util.find_spec("sherpa_onnx"):
        raise CannotRun("it needs Linux, a build in this checkout, and sherpa-onnx")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ORT_RECURRENT_CACHE=f"{folder}/cache"),
    ):
        tables = [host_table(Path(folder), settings)]
        sound = np.tile(soundfile.read(settings.data / "cases/speech.wav", dtype="float32")[0], 3)
        tables += [sherpa_table(sound, Path(folder), settings), c_example_table(sound, settings)]
    return {"hosts": section("hosts", tables)}
