"""The sequence and cell ops."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import oracle
import ort_recurrent
from helpers import (
    CELLS,
    STANDARD_INPUTS,
    assert_close,
    declare,
    enabled,
    own_model,
    own_outputs,
    own_tensors,
    random_tensors,
)

DIRECTIONS = ["forward", "reverse", "bidirectional"]


def case(
    op,
    attributes,
    direction="forward",
    steps=5,
    optional=("B", "initial_h", "initial_c", "sequence_lens"),
):
    rng = np.random.default_rng(0)
    tensors = random_tensors(rng, op, steps, 3, 4, 7, 1 + (direction == "bidirectional"), optional)
    if "sequence_lens" in tensors:
        tensors["sequence_lens"][:] = [steps, 1, max(steps - 2, 1)]
    return tensors, own_tensors(op, tensors, attributes)


def run_own(op, tensors, fed=("X",), **attributes):
    model, feeds = own_model(op, tensors, fed, **attributes)
    return enabled(model).run(None, feeds)


def run_openvino(op, tensors, **attributes):
    ov = pytest.importorskip("openvino")
    from openvino.utils.node_factory import NodeFactory

    names = [name for name in ("X", "H0", "C0", "lengths", "W", "R", "B") if name in tensors]
    x = ov.opset13.parameter(tensors["X"].shape, np.float32)
    inputs = [x, *(ov.opset13.constant(tensors[name]) for name in names[1:])]
    usual = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
    attributes |= {
        "activations": usual[op.removesuffix("Cell").removesuffix("Sequence")],
        "activations_alpha": [],
        "activations_beta": [],
        "clip": 0.0,
    }
    if op.startswith("GRU"):
        attributes["linear_before_reset"] = bool(attributes.get("linear_before_reset"))
    node = NodeFactory("opset5").create(op, [each.output(0) for each in inputs], attributes)
    compiled = ov.compile_model(
        ov.Model(node.outputs(), [x]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return compiled([tensors["X"]]).to_tuple()


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_sequence_ops_match_openvino(op, attributes, direction):
    _, own = case(op, attributes, direction)
    attributes = {**attributes, "direction": direction, "hidden_size": 7}
    assert_close(
        run_own(f"{op}Sequence", own, **attributes),
        run_openvino(f"{op}Sequence", own, **attributes),
    )


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_cell_ops_match_openvino(op, attributes):
    _, own = case(op, attributes, steps=1, optional=("B", "initial_h", "initial_c"))
    own = {name: value[0] if name in "WRB" else value[:, 0] for name, value in own.items()}
    attributes = {**attributes, "hidden_size": 7}
    assert_close(
        run_own(f"{op}Cell", own, **attributes), run_openvino(f"{op}Cell", own, **attributes)
    )


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("fed", [("X",), ("X", "W", "R", "B", "P", "lengths")])
def test_every_input_against_the_oracle(op, attributes, fed):
    attributes = {**attributes, "direction": "bidirectional", "clip": 1.5}
    tensors, own = case(op, attributes, "bidirectional", optional=STANDARD_INPUTS)
    own["lengths"] = own["lengths"].astype(np.int64)
    assert_close(
        run_own(f"{op}Sequence", own, fed, **attributes),
        own_outputs(oracle.run(op, tensors, attributes)),
    )


def test_openvinos_spelling_of_activation_parameters():
    tensors, own = case("RNN", {}, "bidirectional")
    ours = run_own(
        "RNNSequence", own, direction="bidirectional", activations=["elu"], activations_alpha=[0.3]
    )
    attributes = {
        "direction": "bidirectional",
        "activations": ["Elu"] * 2,
        "activation_alpha": [0.3] * 2,
    }
    assert_close(ours, own_outputs(oracle.run("RNN", tensors, attributes)))


def test_layouts():
    _, own = case("LSTM", {}, "bidirectional", optional=("initial_h", "initial_c"))
    y, h, c = run_own("LSTMSequence", own, direction="bidirectional")
    own |= {"X": own["X"].transpose(2, 1, 0)[:, None], "H0": own["H0"].T, "C0": own["C0"].T}
    layouts = {
        "x_layout": "I1TN",
        "state_layout": "HDN",
        "y_layout": "(HD)NT",
        "final_state_layout": "N(DH)",
    }
    actual = run_own("LSTMSequence", own, direction="bidirectional", reverse_y=1, **layouts)
    assert_close(
        actual,
        [y.transpose(3, 1, 0, 2).reshape(14, 3, 5)[..., ::-1], h.reshape(3, 14), c.reshape(3, 14)],
    )


@pytest.mark.parametrize("empty_rows", ["zero", "initial"])
def test_a_row_without_steps(empty_rows):
    _, own = case("GRU", {})
    own["lengths"][1] = 0
    h = run_own("GRUSequence", own, empty_rows=empty_rows)[1]
    np.testing.assert_array_equal(h[1], own["H0"][1] * (empty_rows == "initial"))


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", DIRECTIONS[:2])
@pytest.mark.parametrize("masked_output", ["zero", "previous", "state"])
def test_masked_steps_are_skipped(op, attributes, direction, masked_output):
    tensors, own = case(op, attributes, steps=6, optional=("B", "initial_h", "initial_c"))
    attributes = {**attributes, "direction": direction}
    mask = np.array([[0, 1, 0, 0, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]], bool)
    own["X"][~mask] = np.nan
    y, *finals = run_own(
        f"{op}Sequence", own | {"mask": mask}, masked_output=masked_output, **attributes
    )
    for row, live in enumerate(mask):
        alone = {k: v[:, row : row + 1] if k[0] in "Xi" else v for k, v in tensors.items()}
        steps, *states = oracle.run(op, alone | {"X": alone["X"][live]}, attributes)
        by_time = dict(zip(np.flatnonzero(live), steps[:, 0, 0], strict=True))
        held = own["H0"][row, 0] * (masked_output == "state")
        for t in range(6)[:: -1 if direction == "reverse" else 1]:
            held = by_time.get(t, held * (masked_output != "zero"))
            assert_close([y[row, 0, t]], [held])
        wanted = (
            [s[0, 0] for s in states]
            if live.any()
            else [own[k][row, 0] for k in ("H0", "C0") if k in own]
        )
        assert_close([final[row, 0] for final in finals], wanted)


@pytest.mark.parametrize(("hidden", "state"), [(40, 9), (5, 20)])
def test_projection(hidden, state):
    rng = np.random.default_rng(1)
    shapes = {
        "X": (2, 4, 3),
        "W": (1, 4 * hidden, 3),
        "R": (1, 4 * hidden, state),
        "projection": (1, state, hidden),
    }
    own = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    h, c, ys = np.zeros((2, state)), np.zeros((2, hidden)), []
    for x in own["X"].swapaxes(0, 1):
        f, i, g, o = np.split(x @ own["W"][0].T + h @ own["R"][0].T, 4, 1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = (np.tanh(c) / (1 + np.exp(-o))) @ own["projection"][0].T
        ys.append(h)
    assert_close(run_own("LSTMSequence", own), [np.stack(ys, 1)[:, None], h[:, None], c[:, None]])


@pytest.mark.parametrize("shape", [["rows", "steps", 4], [3, None, 4], None])
def test_shapes_are_inferred_and_never_folded_wrongly(shape):
    _, own = case("LSTM", {}, "bidirectional")
    model, feeds = own_model("LSTMSequence", own, ["X"], direction="bidirectional")
    model.graph.input[0].CopyFrom(declare("X", shape=shape))
    model.graph.node.append(helper.make_node("Shape", ["Y"], ["size"]))
    model.graph.output.append(declare("size", np.int64))
    session = ort.InferenceSession(model.SerializeToString(), ort_recurrent.enable())
    inferred = session.get_outputs()[0].shape
    assert inferred[1::2] == [2, 7]
    assert shape is None or inferred[0] == shape[0]
    assert session.run(["size"], feeds)[0].tolist() == [3, 2, 5, 7]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"format_version": 1000}, "upgrade ort-recurrent"),
        ({"non_finite": "drop"}, "non_finite must be one of keep, as_ort"),
        ({"layout": 1}, "GRUSequence has no attribute layout"),
        ({"input_forget": 1}, "GRUSequence has no attribute input_forget"),
        ({"clip": 1}, "clip must be a float, but is an integer"),
        ({"x_layout": "NNI"}, "x_layout must order the axes"),
        ({"y_layout": "TH"}, "lacks N"),
        ({"gate_order": "zzh"}, "gate_order must order the gates zrh"),
        ({"linear_before_reset": 1}, r"input B must have shape \[1, 28\]"),
    ],
)
def test_wrong_attributes(attributes, expected):
    with pytest.raises(Exception, match=f"GRUSequence node 'cell'.*{expected}"):
        run_own("GRUSequence", case("GRU", {})[1], **attributes)
