"""Writes the programs and plans of the test models as text, for one fixed machine.

    python tests/support/keep_plans.py                   # renews tests/kept_plans/
    python tests/support/keep_plans.py OUT FOLDER...     # other models, each with its inputs.npz

A change that should alter no program or plan must leave these files as they are.
"""

import os
import re
import sys
from pathlib import Path

# The library reads these when it loads.
os.environ |= {"ORT_RECURRENT_TARGET": "avx2", "ORT_RECURRENT_MACHINE": "32768,1048576,2"}

import numpy as np
import onnx
import onnxruntime as ort

import ort_recurrent
from frame_models import frame_at, frame_model, random_frames
from graphs import ops_in
from helpers import load_arrays, rewritten
from node_cases import ORT_ERRORS
from ort_recurrent.cli.inspect import programs_in
from ort_recurrent.cli.measuring.plans import trace_plans
from random_graphs.checking import draw
from random_graphs.families import FAMILIES
from random_graphs.transforms import transformed

TESTS = Path(__file__).parents[1]
SEEDS = range(2)


def without_names(program):
    """Names come from counters, and the last digit of a folded constant from the CPU."""
    program = re.sub(r"input '.*'", "input", program)
    return re.sub(r"(float32\[.*\] = constant) \[.*\]", r"\1", program)


def text_of(model, feeds=None):
    """Return the ops and the programs of a rewritten model, and its plans if there are feeds."""
    parts = ["Ops: " + " ".join(ops_in(model))]
    parts += ["Program:\n" + without_names(each["text"]) for each in programs_in(model)]
    try:
        plans = trace_plans(model, feeds) if feeds else []
    except ORT_ERRORS:
        plans = []
        parts.append("It fails on these inputs.")
    parts += sorted(f"Plan for {plan.request}:\n{plan.text.rstrip()}" for plan in plans)
    return "\n\n".join(parts) + "\n"


def with_first_state(model, feeds):
    session = rewritten(model)
    if {port.name for port in session.get_inputs()} <= feeds.keys():
        return feeds
    stream = ort_recurrent.Stream(session)
    stream.step(feeds)
    return feeds | dict(stream.state)


def folder_texts(folders):
    for folder in folders:
        model, feeds = onnx.load(folder / "model.onnx"), load_arrays(folder / "inputs.npz")
        yield folder.name, text_of(ort_recurrent.rewrite(model), feeds)


def frame_texts():
    for seed in range(4):
        model = frame_model(seed)
        feeds = with_first_state(model, frame_at(random_frames(model, 1), 0))
        yield f"frame_{seed}", text_of(ort_recurrent.rewrite(model), feeds)
        rows = {name: np.stack([value] * 200) for name, value in feeds.items()}
        if seed == 0:
            shared = {"mode": feeds["mode"]}
            streams = ort_recurrent.over_streams(model, shared=shared)
            yield "frame_0_over_streams", text_of(streams, rows | shared)
        if seed == 1:
            clip = ort_recurrent.over_frames(model, shared=["gain", "mode"])
            yield "frame_1_over_frames", text_of(clip, feeds | {"x": rows["x"]})


def random_texts():
    for family in FAMILIES:
        for seed in SEEDS:
            case, _ = draw(family, seed)
            feeds = case.clips[0][0] | case.initial
            text = text_of(ort_recurrent.rewrite(case.model), feeds)
            if case.transform != "rewrite":
                try:
                    text += f"\nAfter {case.transform}:\n" + text_of(transformed(case, case.model))
                except ValueError:
                    text += f"\n{case.transform} refuses it.\n"
            yield f"{family}_{seed}", text


def write(out, *texts):
    out.mkdir(exist_ok=True)
    for each in texts:
        for name, text in each:
            (out / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    out, *folders = list(map(Path, sys.argv[1:])) or [TESTS / "kept_plans"]
    if folders:
        write(out, folder_texts(folders))
    else:
        # The one that is left out has a thousand instructions, all alike.
        faults = sorted(set((TESTS / "faults").iterdir()) - {TESTS / "faults/known_budget"})
        write(out, folder_texts(faults), frame_texts(), random_texts())
