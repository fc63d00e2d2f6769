"""The time to create a session, and the memory that it holds."""

import tempfile
from functools import partial
from pathlib import Path

import onnx
import onnxruntime as ort

import ort_recurrent
import runtimes
from memory import held_bytes, in_new_process
from report import Figures, Table, section
from settings import Settings
from shapes import Shape

SHAPES = (
    Shape("LSTM", 1, 1, 128, 128),
    Shape("GRU", 1, 1, 512, 512),
    Shape("LSTM", 1, 1, 1024, 1024),
)
SESSIONS = 4


def create(path: Path, is_enabled: bool) -> ort.InferenceSession:
    """From a file, since a session that is given bytes keeps them too."""
    settings = runtimes.options(1)
    return ort.InferenceSession(path, ort_recurrent.enable(settings) if is_enabled else settings)


def session_bytes(path: Path, is_enabled: bool) -> int:
    """Return how much each further session adds to the process."""
    sessions = [create(path, is_enabled)]
    before = held_bytes()
    sessions += [create(path, is_enabled) for _ in range(SESSIONS)]
    return (held_bytes() - before) // SESSIONS


def run(settings: Settings) -> Figures:
    columns = "ORT, ms", "`enable`, ms", "weights, MiB", "ORT, MiB", "`enable`, MiB"
    table = Table("The time to create a session, and what it holds", "shape", *columns)
    for shape in filter(settings.wants, SHAPES):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            onnx.save(shape.model(), path)
            calls = {"ORT": partial(create, path, False), "ours": partial(create, path, True)}
            times = runtimes.medians(calls, 1, 0.1 * settings.effort, rounds=3)
            held = [in_new_process(session_bytes, path, is_enabled) for is_enabled in (False, True)]
            sizes = [f"{size / 2**20:.1f}" for size in (path.stat().st_size, *held)]
        table.add(shape, *(f"{1000 * time:.1f}" for time in times.values()), *sizes)
    return {"sessions": section("sessions", [table])}
