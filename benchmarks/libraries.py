"""Unmodified libraries, with and without `ort-recurrent run`."""

import json
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from typing import Any

from report import Figures, Table, section
from settings import ROOT, CannotRun, Settings

# Each program of library_programs.py, its package, and what it times.
PROGRAMS = {
    "faster_whisper": ("faster-whisper", "`get_speech_timestamps`, on a minute"),
    "silero_vad": ("silero-vad", "`get_speech_timestamps`, on a minute"),
    "livekit": ("livekit-plugins-silero", "its model's wrapper, on each frame of a minute"),
    "pipecat": ("pipecat-ai", "`voice_confidence`, on each frame of a minute"),
    "piper": ("piper-tts", "`TashkeelDiacritizer`, on a sentence"),
}
ROUNDS = 2


def measure(name: str, before: list[str], seconds: float) -> dict[str, Any]:
    script = ROOT / "benchmarks/library_programs.py"
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(
            [*before, sys.executable, script, name, str(seconds)],
            env=os.environ | {"ORT_RECURRENT_CACHE": cache},
        )
    return json.loads(output)


def run(settings: Settings) -> Figures:
    columns = "library", "call", "alone, ms", "under `run`, ms", "speed-up"
    table, missing = Table("The time of a call, with the library's own settings", *columns), []
    sides = [], [sys.executable, "-m", "ort_recurrent", "run"]
    for name in filter(settings.wants, PROGRAMS):
        package, call = PROGRAMS[name]
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            missing.append(package)
            continue
        rounds = [[measure(name, side, settings.effort) for side in sides] for _ in range(ROUNDS)]
        assert all(a["result"] == b["result"] for a, b in rounds), f"{package}'s results differ"
        theirs, ours = (min(each["time"] for each in side) for side in zip(*rounds, strict=True))
        times = f"{1000 * theirs:.1f}", f"{1000 * ours:.1f}"
        table.add(f"{package} {version}", call, *times, f"{theirs / ours:.2f}")
    if len(missing) == len(PROGRAMS):
        raise CannotRun(f"it needs any of {', '.join(missing)}")
    if missing:
        table.note(f"Not installed, and so not run: {', '.join(missing)}.")
    return {"libraries": section("libraries", [table])}
