"""Whole graphs as one program: their branches, and the pretrained models."""

import numpy as np
import onnx
import pytest

from graphs import Graph, ops_in
from helpers import SHARED, assert_close, enabled, load_arrays, needs_shared, stock
from internals import analyse, as_one_program
from node_cases import ORT_ERRORS
from ort_recurrent.compiler.cells.standard_nodes import rewrite_standard_nodes
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.ops.compiler import why_not_compiled


def branches(g, condition, if_true, if_false):
    yes, no = Graph(1), Graph(2)
    return g.If(condition, then_branch=yes.body(if_true(yes)), else_branch=no.body(if_false(no)))


def check(model, *feed_sets):
    compiled = as_one_program(model)
    assert ops_in(compiled) == ["TensorIterator"]
    ours, theirs = enabled(compiled), stock(model)
    for feeds in feed_sets:
        assert_close(ours.run(None, feeds), theirs.run(None, feeds))
    return ours


def test_a_branch_on_a_size():
    g = Graph()
    x = g.input("x", g.random(2, 3))
    is_long = g.Greater(g.length(x), 2)
    y = branches(g, is_long, lambda b: b.Gather(x, [2, 0]), lambda b: b.Tile(b.Sin(x), [2, 1]))
    flat = g.Reshape(y, g.Mul(g.Shape(y, end=1), 3))
    check(g.model(flat), *({"x": g.random(rows, 3)} for rows in (1, 5, 2, 3)))


@pytest.mark.parametrize("values", [(8000, 16000, 7), (False, True)])
def test_a_branch_on_a_setting(values):
    """Each branch fails on what the other takes."""
    g = Graph()
    x, setting = g.input("x", g.random(2, 3), [2, None]), g.input("setting", values[0])
    condition = setting if values[0] is False else g.Equal(setting, 16000)
    products = (lambda b, n=n: b.MatMul(x, b.weights(n, 4)) for n in (5, 3))
    feed_sets = [
        {"x": g.random(2, 5 if v == values[1] else 3), "setting": np.array(v)} for v in values
    ]
    check(g.model(branches(g, condition, *products)), *feed_sets * 2)


@pytest.mark.parametrize(
    "condition",
    [
        lambda g, x: g.Greater(g.ReduceSum(x, keepdims=0), 0.0),
        lambda g, x: g.Greater(g.input("counter", [3]), 0),  # each value would cost a plan
    ],
)
def test_a_branch_on_the_data_is_declined(condition):
    g = Graph()
    x = g.input("x", g.random(2, 3))
    with pytest.raises(Declined, match="depends on the data"):
        as_one_program(
            g.model(branches(g, condition(g, x), lambda b: b.Sin(x), lambda b: b.Cos(x)))
        )


def rank_by_size(g, reader):
    """Nothing in the first branch fails if the condition does not hold."""
    x = g.input("x", g.random(2, 3, 1), [None, 3, None])
    is_single = g.Equal(g.length(x, 2), 1)
    y = branches(g, is_single, lambda b: b.Sin(x), lambda b: b.Unsqueeze(x, [0]))
    return g.model(reader(y))


def test_a_branch_that_must_fail_is_left_out_and_stays_an_error():
    g = Graph()
    model = rank_by_size(g, lambda y: g.MaxPool(y, kernel_shape=[1]))
    for session in (check(model, g.feeds), stock(model)):
        with pytest.raises(ORT_ERRORS):
            session.run(None, {"x": g.random(2, 3, 4)})


@pytest.mark.parametrize(
    "reader", [lambda g, y: g.Relu(y), lambda g, y: g.Shape(g.MaxPool(y, kernel_shape=[1]))]
)
def test_branches_of_two_ranks_prove_nothing_unless_one_must_fail(reader):
    g = Graph()
    model, facts = analyse(rank_by_size(g, lambda y: reader(g, y)))
    (node,) = (node for node in model.graph if node.op_type == "If")
    assert facts(node.outputs[0]).rank is None


def with_our_ops(editor):
    rewrite_standard_nodes(editor)
    editor.tidy()
    editor.facts.refresh()


MODELS = sorted(path.parent for path in SHARED.glob("models/*/model.onnx"))


@needs_shared
@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
def test_a_pretrained_model_is_one_program(folder):
    model, feeds = onnx.load(folder / "model.onnx"), load_arrays(folder / "inputs.npz")
    if any(node.op_type in ("GRU", "LSTM") and any(node.input[4:5]) for node in model.graph.node):
        editor = Editor(normalize(model))
        with_our_ops(editor)
        graph = editor.model.graph
        left = why_not_compiled(editor.facts, list(graph), graph.inputs)
        # Rows are sorted by their lengths for these, and put back after them.
        others = [n for n, why in left.items() if "is uint8" not in why and "8 bits" not in why]
        assert {node.op_type for node in others} <= {"GRUSequence", "TopK", "ScatterElements"}
        return
    compiled = as_one_program(model, with_our_ops)
    assert ops_in(compiled) == ["TensorIterator"]
    assert_close(enabled(compiled).run(None, feeds), stock(model).run(None, feeds), 1e-4)
