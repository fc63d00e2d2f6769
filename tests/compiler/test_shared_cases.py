"""Exported models, reported faults and pretrained models, from ../shared."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import ops_in
from helpers import (
    SHARED,
    assert_close,
    check_case,
    enabled,
    load_arrays,
    needs_shared,
    options,
    rewritten,
    shared_cases,
    stock,
)

pytestmark = needs_shared

MODELS = sorted(path.parent for path in SHARED.glob("models/*/model.onnx"))
LOOPS = [
    f
    for f in shared_cases("exports")
    if {"Loop", "Scan"} & set(ops_in(onnx.load(f / "model.onnx")))
]


def optimised_by_ort_first(path):
    with tempfile.TemporaryDirectory() as folder:
        settings = ort_recurrent.enable(options())
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.optimized_model_filepath = str(Path(folder, "saved.onnx"))
        ort.InferenceSession(path, settings)
        model = ort_recurrent.rewrite(settings.optimized_model_filepath)
    check_nothing_is_left(path.parent, model)
    return enabled(model)


def check_nothing_is_left(folder, model):
    left = {"LSTM", "GRU", "RNN", "Loop", "Scan"} & set(ops_in(model))
    assert not left or (folder / "error.txt").exists()


OPENERS = [enabled, rewritten, optimised_by_ort_first]


def tolerance_for(folder):
    """Over its 312 steps, stock's own cell state drifts 3e-5 from what float64 gives."""
    return 1e-4 if folder.name == "silero-vad-sequence" else None


def name_of(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize("open_session", OPENERS)
@pytest.mark.parametrize("folder", shared_cases(), ids=name_of)
def test_case(folder, open_session):
    path = folder / "model.onnx"
    if "DynamicQuantizeLSTM" not in ops_in(onnx.load(path)):
        check_case(folder, open_session)
        return
    # That node stays with ORT, whose 8-bit products saturate on a CPU without VNNI.
    feeds = load_arrays(folder / "inputs.npz")
    assert_close(open_session(path).run(None, feeds), stock(path).run(None, feeds))


@pytest.mark.parametrize("open_session", OPENERS)
@pytest.mark.parametrize("folder", MODELS, ids=name_of)
def test_pretrained_model(folder, open_session):
    path, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    assert_close(
        open_session(path).run(None, feeds), stock(path).run(None, feeds), tolerance_for(folder)
    )


@pytest.mark.parametrize("folder", shared_cases() + MODELS, ids=name_of)
def test_what_rewriting_leaves(folder):
    original = onnx.load(folder / "model.onnx")
    model = ort_recurrent.rewrite(original)
    check_nothing_is_left(folder, model)
    assert ort_recurrent.rewrite(model) == model
    assert ops_in(model).count("Transpose") <= ops_in(original).count("Transpose")
    assert model.graph.input == original.graph.input
    for ours, theirs in zip(model.graph.output, original.graph.output, strict=True):
        sizes = (each.type.tensor_type.shape.dim for each in (ours, theirs))
        for new, old in zip(*sizes, strict=True):
            if new.HasField("dim_value") and not old.HasField("dim_value"):
                old.dim_value = new.dim_value  # it was free, and is proved
        assert ours == theirs


@pytest.mark.parametrize("name", ["silero-vad-6.3", "dtln-2"])
def test_spelled_out_cells_are_found(name):
    decisions = ort_recurrent.explain(SHARED / "models" / name / "model.onnx")
    assert [(each.op, each.becomes) for each in decisions] == [("spelled-out LSTM", "LSTMCell")] * 2


@pytest.mark.parametrize("folder", LOOPS, ids=name_of)
@pytest.mark.parametrize(("steps", "rows"), [(1, 1), (137, 5)])
def test_loops_at_other_sizes(folder, steps, rows):
    model, feeds = onnx.load(folder / "model.onnx"), load_arrays(folder / "inputs.npz")
    theirs = stock(model)
    for port in theirs.get_inputs():
        for axis, dim in enumerate(port.shape):
            if not isinstance(dim, int):
                size = feeds[port.name].shape[axis]
                feeds[port.name] = feeds[port.name].take(
                    np.arange(steps if size > 5 else rows) % size, axis
                )
    if "lens" in feeds:
        feeds["lens"] = np.minimum(feeds["lens"], steps)
    assert_close(rewritten(model).run(None, feeds), theirs.run(None, feeds))


PER_FRAME = [folder for folder in MODELS if (folder / "stream.npz").exists()]
WHOLE_SEQUENCE = [folder for folder in MODELS if folder not in PER_FRAME]


@pytest.mark.parametrize("folder", PER_FRAME, ids=name_of)
def test_a_per_frame_model_is_one_node(folder):
    model = ort_recurrent.rewrite(folder / "model.onnx")
    assert [node.op_type for node in model.graph.node] == ["TensorIterator"]
    assert model.ByteSize() <= (folder / "model.onnx").stat().st_size
    frames, feeds = load_arrays(folder / "stream.npz"), load_arrays(folder / "inputs.npz")
    settings = {name: value for name, value in feeds.items() if not value.ndim}
    ours = ort_recurrent.Stream(enabled(model))
    # Stock is told what ours must find out. Each state's output has its place and its shape.
    session = stock(folder / "model.onnx")
    states = [port.name for port in session.get_inputs() if port.name not in frames | settings]
    outputs = [port.name for port in session.get_outputs()][-len(states) :]
    theirs = ort_recurrent.Stream(session, dict(zip(outputs, states, strict=True)))
    for index in range(40):
        frame = settings | {name: values[index] for name, values in frames.items()}
        assert_close(list(ours.step(frame).values()), list(theirs.step(frame).values()))


@pytest.mark.parametrize("name", ["silero-vad-6.2", "silero-vad-6.3"])
@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_at_each_rate_and_batch(name, rate, samples):
    path = SHARED / "models" / name / "model.onnx"
    frames = load_arrays(path.with_name("stream.npz"))["input"][:, 0, :samples]
    ours, theirs = rewritten(path), stock(path)
    for rows in (1, 3, 40):
        state = np.random.default_rng(rows).normal(0, 0.3, (2, rows, 128)).astype(np.float32)
        feeds = {"input": frames[50 : 50 + rows], "state": state, "sr": np.array(rate)}
        assert_close(ours.run(None, feeds), theirs.run(None, feeds), 1e-4)


@pytest.mark.parametrize("folder", WHOLE_SEQUENCE, ids=name_of)
def test_a_whole_sequence_model_leaves_no_layer_to_ort(folder):
    layers = {
        "Conv",
        "ConvTranspose",
        "Einsum",
        "MatMul",
        "MaxPool",
        "Relu",
        "Softmax",
        "Transpose",
    }
    assert not layers & set(ops_in(ort_recurrent.rewrite(folder / "model.onnx")))


@pytest.mark.parametrize("folder", WHOLE_SEQUENCE, ids=name_of)
@pytest.mark.parametrize(("share", "rows"), [(0.05, 3), (1.3, 1)])
def test_whole_sequences_at_other_sizes(folder, share, rows):
    theirs, feeds = stock(folder / "model.onnx"), load_arrays(folder / "inputs.npz")
    for port in theirs.get_inputs():
        for axis, dim in enumerate(port.shape):
            size = feeds[port.name].shape[axis]
            if not isinstance(dim, int) and "channels" not in dim:
                wanted = rows if "batch" in dim else int(size * share)
                # From the middle: a normalisation would magnify the rounding in a silent start.
                entries = size // 2 + np.arange(wanted)
                feeds[port.name] = feeds[port.name].take(entries % size, axis)
    if "input_lengths" in feeds:
        feeds["input_lengths"] = feeds["char_inputs"].shape[1] - np.arange(rows) % 2
    ours = rewritten(folder / "model.onnx")
    assert_close(ours.run(None, feeds), theirs.run(None, feeds), tolerance_for(folder))
