"""Full-size streaming speech models, in float32 and as published in int8, beside OpenVINO."""

import dataclasses
import importlib.util
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import ort_recurrent
import peers
import runtimes
from frames import Clip, load_clip
from report import Figures, Table, on_threads, section
from runtimes import Call, Feeds
from serving import serve
from settings import CannotRun, Settings
from starting import mebibytes
from static_copy import static_copy

NAMES = "zipformer-3m", "zipformer-20m", "zipformer-66m", "fastconformer-114m", "transducer-decoder"
TOLERANCE = 1e-4
PEER_TOLERANCE = 0.1  # only to tell that it runs the same model, also where that is int8
# Rounding is chaotic, so two exact runs of an int8 model lie only about as far from the float one.
INT8_SLACK = 1.25
POOLED, CALLERS = "zipformer-20m", 16
WARM_CALLS = 50


def _folder(name: str, settings: Settings) -> Path:
    """Return a model's folder, which is made the first time."""
    root = settings.cache / "encoders"
    if not (root / f"{name}-int8/model.onnx").exists():
        if not all(map(importlib.util.find_spec, ("torch", "zipformer", "nemo"))):
            raise CannotRun("benchmarks/trace_encoders.py says what to install for the models")
        script = Path(__file__).with_name("trace_encoders.py")
        subprocess.run([sys.executable, script, root, name], check=True)
    return root / name


class Encoder:
    """One model on some threads, with its clip."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self.threads = folder, threads
        self.feeds = dict(np.load(folder / "inputs.npz"))
        self.stock = ort.InferenceSession(folder / "model.onnx", runtimes.options(threads))
        self.ours = ort_recurrent.InferenceSession(folder / "model.onnx", runtimes.options(threads))
        clip = load_clip(folder, self.feeds, self.stock)
        assert clip is not None
        self.clip: Clip = clip

    def by_hand(self, session: ort.InferenceSession) -> Call:
        return self.clip.by_hand(runtimes.running(session))

    def answers(self, call: Call) -> np.ndarray:
        """Return the first output over the whole clip."""
        return np.stack([np.array(call()[0]) for _ in self.clip.frames])

    def exact_stock(self) -> ort.InferenceSession:
        """Return stock ORT with sums of int8 that do not saturate."""
        settings = runtimes.options(self.threads)
        settings.add_session_config_entry("session.x64quantprecision", "1")
        return ort.InferenceSession(self.folder / "model.onnx", settings)

    def calls(self, settings: Settings, expected: np.ndarray) -> dict[str, Call]:
        calls = {"ORT": self.by_hand(self.stock), "ours": self.by_hand(self.ours)}
        calls["Stream"] = self.clip.streamed(self.ours)
        for peer in peers.installed(settings, "OpenVINO"):
            static = static_copy(onnx.load(self.folder / "model.onnx"), self.feeds, settings.cache)
            call = self.clip.by_hand(peers.openvino(onnx.load(static), self.feeds, self.threads))
            if _distance(self.answers(call), expected) < PEER_TOLERANCE:
                calls[peer] = call
        for name, _ in itertools.product(("ours", "Stream"), range(WARM_CALLS)):
            calls[name]()
        return calls


def _distance(answers: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(answers - expected) / np.linalg.norm(expected))


def _millis(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.2f}"


def _checked_errors(encoder: Encoder, in_floats: np.ndarray) -> tuple[str, str]:
    """Return how far stock's answers and ours are from the float model's. Ours must be near."""
    ours = encoder.answers(encoder.by_hand(encoder.ours))
    if not encoder.folder.name.endswith("int8"):
        largest = np.abs(ours - in_floats).max()
        assert largest <= TOLERANCE, f"{encoder.folder.name}: we are {largest} from stock ORT"
        return "", f"{largest:.0e}"
    theirs = encoder.answers(encoder.by_hand(encoder.exact_stock()))
    distances = _distance(theirs, in_floats), _distance(ours, in_floats)
    assert distances[1] <= INT8_SLACK * distances[0], f"{encoder.folder.name}: {distances}"
    return f"{distances[0]:.3%}", f"{distances[1]:.3%}"


def speed_table(names: list[str], threads: int, settings: Settings) -> Table:
    times = "ORT", "OpenVINO", "ours", "in `Stream`", "speed-up", "in `Stream`"
    errors = "ORT's error", "our error"
    table = Table(f"Milliseconds a call {on_threads(threads)}", "model", *times, *errors)
    for name in names:
        folder, in_floats = _folder(name, settings), None
        for each in (folder, folder.with_name(f"{name}-int8")):
            encoder = Encoder(each, threads)
            if in_floats is None:
                in_floats = encoder.answers(encoder.by_hand(encoder.stock))
            found = _checked_errors(encoder, in_floats)
            took = runtimes.medians(encoder.calls(settings, in_floats), threads, settings.effort)
            columns = (_millis(took.get(key)) for key in ("ORT", "OpenVINO", "ours", "Stream"))
            ratios = (f"{took['ORT'] / took[key]:.2f}" for key in ("ours", "Stream"))
            table.add(each.name, *columns, *ratios, *found)
    return table


def _as_one_batch(encoder: Encoder) -> Clip:
    def repeated(feeds: Feeds) -> Feeds:
        ports = {port.name: port.shape for port in encoder.stock.get_inputs()}
        axes = {name: [isinstance(size, str) for size in ports[name]].index(True) for name in feeds}
        return {name: np.repeat(value, CALLERS, axes[name]) for name, value in feeds.items()}

    clip = encoder.clip
    frames = list(map(repeated, clip.frames))
    return dataclasses.replace(clip, frames=frames, zero_state=repeated(clip.zero_state))


def _pool_times(encoder: Encoder, settings: Settings) -> dict[str, float]:
    pool = ort_recurrent.StreamPool(encoder.ours, encoder.clip.pairs)
    callers, alone = [pool.open() for _ in range(CALLERS)], encoder.clip.streamed(encoder.ours)
    frames = itertools.cycle(
        [{k: np.stack([v] * CALLERS) for k, v in each.items()} for each in encoder.clip.frames]
    )

    def last_caller() -> list[np.ndarray]:
        return [rows[-1] for rows in pool.step(callers, next(frames)).values()]

    for _ in range(4):
        ways = {"Stream": lambda: [*alone().values()], "pool": last_caller}
        runtimes.check_agreement(ways, TOLERANCE)
    batch = _as_one_batch(encoder).by_hand(runtimes.running(encoder.stock))
    return runtimes.medians({"ORT": batch, "ours": last_caller}, encoder.threads, settings.effort)


def pool_table(settings: Settings) -> Table:
    title = f"Milliseconds for a call of each of {CALLERS} callers"
    table = Table(title, "model", "threads", "ORT's own batch", "`StreamPool`", "speed-up")
    folder = _folder(POOLED, settings)
    twins = folder, folder.with_name(f"{POOLED}-int8")
    for each, threads in itertools.product(twins, settings.threads):
        took = _pool_times(Encoder(each, threads), settings)
        speed_up = f"{runtimes.over_stock(took):.2f}"
        table.add(each.name, threads, *map(_millis, took.values()), speed_up)
    return table


def start_table(names: list[str], settings: Settings) -> Table:
    starts = "ORT", "our first", "our second"
    columns = *(f"{each}, s" for each in starts), "ORT, MiB", "our second, MiB"
    table = Table("From the file to the first answer, and the memory then held", "model", *columns)
    for name in names:
        folder = _folder(name, settings)
        for each in (folder, folder.with_name(f"{name}-int8")):
            request = [dict(np.load(each / "inputs.npz"))]
            with tempfile.TemporaryDirectory() as cache:
                ways = "ORT", "ours", "ours"
                served = [serve(way, each / "model.onnx", request, 1, Path(cache)) for way in ways]
            seconds = (f"{figures['start'] + figures['time']:.2f}" for figures in served)
            table.add(each.name, *seconds, *(mebibytes(served[i]["held"]) for i in (0, 2)))
    return table


def run(settings: Settings) -> Figures:
    names = list(filter(settings.wants, NAMES))
    tables = [speed_table(names, threads, settings) for threads in settings.threads]
    if POOLED in names:
        tables.append(pool_table(settings))
    tables.append(start_table(names, settings))
    return {"encoders": section("encoders", tables, peers.installed(settings, "OpenVINO"))}
