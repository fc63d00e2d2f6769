"""Speed and error of each weight type on every pretrained model, on one thread.

A per-frame model runs its whole clip, and each type carries its own state.
"""

from pathlib import Path

import numpy as np

import runtimes
from frames import load_clip
from ort_recurrent.cli.checking.frames import largest_error
from report import Figures, Table, micros, section
from runtimes import WEIGHT_TYPES
from settings import Settings


def measure(folder: Path, effort: float) -> tuple[dict[str, float], dict[str, float]]:
    """Return the seconds for a call, and the largest error of any output but the state."""
    model, feeds = runtimes.load_case(folder)
    stock = runtimes.stock_session(model, 1)
    sessions = {weights: runtimes.our_session(model, 1, weights) for weights in WEIGHT_TYPES}
    clip = load_clip(folder, feeds, stock)
    if clip:
        calls = {"ORT": clip.by_hand(runtimes.running(stock))}
        calls |= {weights: clip.streamed(session) for weights, session in sessions.items()}
    else:
        calls = {n: runtimes.calling(each, feeds) for n, each in {"ORT": stock, **sessions}.items()}

    def outputs(name: str) -> list[np.ndarray]:
        if not clip:
            return list(calls[name]())
        run = clip.by_hand(runtimes.running(sessions.get(name, stock)))
        by_output = zip(*(run() for _ in clip.frames), strict=True)
        state = clip.state_positions.values()
        return [np.stack(frames) for index, frames in enumerate(by_output) if index not in state]

    expected = outputs("ORT")
    errors = {weights: largest_error(outputs(weights), expected) for weights in WEIGHT_TYPES}
    return runtimes.medians(calls, 1, 0.2 * effort), errors


def run(settings: Settings) -> Figures:
    results = {each.name: measure(each, settings.effort) for each in settings.folders("models/*")}
    speed = Table("Speed-up over stock ORT on one thread", "model", "ORT, µs", *WEIGHT_TYPES)
    for name, (times, _) in results.items():
        ratios = (f"{times['ORT'] / times[weights]:.2f}" for weights in WEIGHT_TYPES)
        speed.add(name, micros(times["ORT"]), *ratios)
    error = Table("The largest error", "model", *WEIGHT_TYPES)
    for name, (_, errors) in results.items():
        error.add(name, *(f"{errors[weights]:.1e}" for weights in WEIGHT_TYPES))
    return {"weight_types": section("weight_types", [speed, error])}
