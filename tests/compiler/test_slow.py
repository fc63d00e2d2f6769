"""Checks that take minutes or gigabytes. `.ci/full` runs them."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_recurrent
from graphs import Graph, ops_in
from helpers import (
    SHARED,
    assert_close,
    check_case,
    enabled,
    load_arrays,
    needs_shared,
    resident_bytes,
    rewritten,
    stock,
)
from ort_recurrent.cli import main

pytestmark = pytest.mark.slow


def fresh_exports(pattern):
    if "FRESH_EXPORTS" not in os.environ:
        pytest.skip("FRESH_EXPORTS must name the folder that tests/exports/ wrote to")
    paths = Path(os.environ["FRESH_EXPORTS"]).glob(f"{pattern}/model.onnx")
    return sorted(path.parent for path in paths)


def test_fresh_decoders_are_compiled_and_right():
    folders, stay = fresh_exports("decoders/*"), []
    for folder in folders:
        check_case(folder, rewritten)
        decisions = ort_recurrent.explain(folder / "model.onnx")
        assert decisions, f"nothing is said of {folder.name}"
        if not all(each.becomes for each in decisions):
            stay.append(folder.name)
    print(f"{len(folders) - len(stay)} of {len(folders)} compiled; these stay: {stay}")
    assert len(folders) >= 20
    assert len(stay) <= 0.1 * len(folders)


def test_fresh_exports_are_lifted_and_right():
    folders = fresh_exports("*")
    lifted = 0
    for folder in folders:
        model = ort_recurrent.rewrite(folder / "model.onnx")
        check_case(folder, lambda path, model=model: enabled(model))
        ops = ops_in(model)
        lifted += not {"Loop", "Scan"} & set(ops) and any(
            op.endswith(("Sequence", "Iterator")) for op in ops
        )
    print(f"{lifted} of {len(folders)} lifted")
    assert len(folders) >= 20
    assert lifted >= 0.9 * len(folders)


@needs_shared
@pytest.mark.parametrize(
    ("name", "state", "output"),
    [("dtln-1", "input_3", "tf_op_layer_stack_2"), ("silero-vad-6.3", "state", "stateN")],
)
def test_100000_frames_do_not_drift_or_leak(name, state, output):
    folder = SHARED / "models" / name
    feeds, clip = load_arrays(folder / "inputs.npz"), load_arrays(folder / "stream.npz")
    path = folder / "model.onnx"
    theirs, stream = stock(path), ort_recurrent.Stream(rewritten(path))
    carried, worst, memory = np.zeros_like(feeds.pop(state)), np.zeros(10), np.zeros(10)
    for index in range(100_000):
        frame = feeds | {
            key: np.asarray(frames[index % len(frames)]) for key, frames in clip.items()
        }
        ((key, actual),) = stream.step(frame).items()
        expected, carried = theirs.run([key, output], frame | {state: carried})
        worst[index // 10_000] = max(worst[index // 10_000], np.abs(actual - expected).max())
        if index % 10_000 == 9_999:
            memory[index // 10_000] = resident_bytes()
    print(f"{name}: largest difference in each tenth {worst}")
    assert worst.max() < 1e-4
    assert np.ptp(memory) < 1 << 20


def test_a_model_over_2_gb(tmp_path):
    g = Graph()
    tokens = g.input("tokens", np.array([[3], [139_999]]))
    rows = g.Gather("table", tokens)
    model = g.model(g.GRU(rows, g.weights(1, 6, 4096), g.weights(1, 6, 2), hidden_size=2))
    table = model.graph.initializer.add(
        name="table", data_type=1, dims=[140_000, 4096], data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    values = np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=(140_000, 4096))
    values[[3, -1]] = g.random(2, 4096, scale=0.02)
    del values
    onnx.save(model, path := tmp_path / "model.onnx")
    expected = stock(path).run(None, g.feeds)
    assert_close(ort_recurrent.InferenceSession(path).run(None, g.feeds), expected)
    assert main(["optimize", str(path), "-o", str(tmp_path / "out.onnx")]) == 0
    assert ops_in(onnx.load(tmp_path / "out.onnx", load_external_data=False))[-1] == "GRUSequence"
    assert_close(enabled(tmp_path / "out.onnx").run(None, g.feeds), expected)
