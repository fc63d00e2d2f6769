"""Bad input to a standard node gives an error that names the node and the cause."""

import numpy as np
import pytest
from onnx import helper

from helpers import STANDARD_INPUTS, declare, enabled, make_model, random_tensors, standard_model


def valid():
    tensors = random_tensors(np.random.default_rng(0), "LSTM", 4, 2, 3, 5, 1, STANDARD_INPUTS)
    tensors["sequence_lens"][:] = 4
    return tensors


def failure(tensors, fed=STANDARD_INPUTS, op="LSTM", **attributes):
    model, feeds = standard_model(op, tensors, fed, **attributes)
    with pytest.raises(Exception, match=f"{op} node 'cell'") as caught:
        enabled(model).run(None, feeds)
    return str(caught.value)


@pytest.mark.parametrize("fed", [STANDARD_INPUTS, ["X"]], ids=["run time", "constant"])
@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("X", (4, 2), "input X must have rank 3 (TNI), but has shape [4, 2]"),
        ("X", (4, 2, 9), "input X must have shape [4, 2, 3] (TNI), but has shape [4, 2, 9]"),
        (
            "W",
            (1, 19, 3),
            "input W must have shape [1, 20, 3] (D, 4H, I), but has shape [1, 19, 3]",
        ),
        ("W", (20, 3), "input W must have rank 3"),
        ("R", (2, 20, 5), "input R must have shape [1, 20, 5]"),
        ("R", (1, 0, 0), "at least one hidden unit"),
        ("B", (1, 20), "input B must have shape [1, 40]"),
        ("P", (1, 20), "input P must have shape [1, 15]"),
        ("initial_h", (1, 3, 5), "input initial_h must have shape [1, 2, 5]"),
        ("initial_c", (2, 5), "input initial_c must have rank 3"),
        ("sequence_lens", (3,), "input sequence_lens must have shape [2]"),
    ],
)
def test_wrong_shape(name, shape, expected, fed):
    tensors = valid()
    tensors[name] = np.zeros(shape, tensors[name].dtype)
    assert expected in failure(tensors, fed)


@pytest.mark.parametrize("length", [-1, 5])
def test_length_out_of_range(length):
    tensors = valid()
    tensors["sequence_lens"][1] = length
    message = failure(tensors)
    assert (
        f"sequence_lens must lie between 0 and the 4 steps of X, but is {length} in row 1"
        in message
    )


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"hidden_size": 6}, "hidden_size is 6, but input R has shape [1, 20, 5]"),
        ({"hidden_size": 0}, "hidden_size must be positive"),
        (
            {"direction": "up"},
            "direction must be one of forward, reverse, bidirectional, but is 'up'",
        ),
        ({"direction": "\x1b[2J"}, "but is '\\x1b[2J'"),
        ({"activations": ["Sigmoid", "Gelu", "Tanh"]}, "but holds 'Gelu'"),
        ({"activations": ["Sigmoid"]}, "activations must hold 3 names, but holds 1"),
        ({"clip": -1.0}, "clip must be positive"),
        ({"layout": 2}, "layout must be 0 or 1, but is 2"),
    ],
)
def test_wrong_attribute(attributes, expected):
    assert expected in failure(valid(), **attributes)


def test_wrong_weights_in_a_branch_that_does_not_run():
    tensors = {name: valid()[name] for name in "XWR"} | {"B": np.zeros((1, 7), np.float32)}
    broken = helper.make_node("LSTM", list("XWRB"), ["a"], "cell", hidden_size=5)
    branch = helper.make_node(
        "If",
        ["flag"],
        ["Y"],
        then_branch=helper.make_graph([broken], "then", [], [declare("a")]),
        else_branch=helper.make_graph(
            [helper.make_node("Neg", ["X"], ["b"])], "else", [], [declare("b")]
        ),
    )
    x = tensors.pop("X")
    session = enabled(
        make_model([branch], [declare("X"), declare("flag", bool)], [declare("Y")], tensors)
    )
    np.testing.assert_array_equal(session.run(None, {"X": x, "flag": np.array(False)})[0], -x)
    with pytest.raises(Exception, match="input B must have shape"):
        session.run(None, {"X": x, "flag": np.array(True)})
