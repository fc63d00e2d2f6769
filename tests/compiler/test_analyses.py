"""The analyses that the passes rest on, each asked directly."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import Graph, gru_step, lstm_step
from ort_recurrent.compiler.cells.algebra import Algebra, Leaf
from ort_recurrent.compiler.cells.recognize import find_cells
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.facts.queries import picks_of, reader_chain, reversal_of
from ort_recurrent.compiler.facts.trip_count import trip_count
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, values_in
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.pipeline import Pass, restructure, run_in_order


def analysed(g, *outputs):
    """Return an editor of the graph, and its values by name."""
    editor = Editor(normalize(g.model(*outputs)))
    return editor, {value.name: value for value in values_in(editor.model.graph)}


def rows(g, names, width=4):
    return [g.input(name, g.random(2, width)) for name in names]


def meanings(g, *outputs):
    editor, values = analysed(g, *outputs)
    algebra = Algebra(editor.facts)
    return [algebra(values[name]) for name in outputs]


def test_two_spellings_of_a_blend_mean_the_same():
    g = Graph()
    z, h, n = rows(g, "zhn")
    first = g.Add(g.Mul(z, h), g.Mul(g.Sub(1.0, z), n))
    second = g.Add(n, g.Mul(z, g.Sub(h, n)))
    swapped = g.Add(h, g.Mul(z, g.Sub(n, h)))
    a, b, c = meanings(g, first, second, swapped)
    assert a == b != c


def test_a_split_may_come_before_or_after_an_activation():
    g = Graph()
    (x,) = rows(g, "x")
    product = g.MatMul(x, g.weights(4, 6))
    before = [g.Tanh(half) for half in g.Split(product, axis=1, outputs=2)]
    after = g.Split(g.Tanh(product), axis=1, outputs=2)
    found = meanings(g, *before, *after)
    assert found[:2] == found[2:]
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "formula",
    [
        lambda g, x, y: g.Sub(g.Add(x, y), y),
        lambda g, x, y: g.Add(x, 12582912.0),
        lambda g, x, y: g.Mul(x, 0.0),
        lambda g, x, y: g.Div(x, y),
    ],
    ids=["cancelling", "large constant", "times zero", "quotient"],
)
def test_what_floats_do_not_obey_means_only_itself(formula):
    g = Graph()
    result = formula(g, *rows(g, "xy"))
    (((term, factor),),) = meanings(g, result)
    assert isinstance(term[0], Leaf)
    assert (len(term), factor, term[0].value.name) == (1, 1, result)


def cells_of(g, state):
    editor, values = analysed(g, state)
    algebra = Algebra(editor.facts)
    return list(find_cells(algebra, values[state])), algebra


@pytest.mark.parametrize("order", ["ifco", "ocfi"])
def test_an_lstms_gates_come_out_in_one_order(order):
    g = Graph()
    x, (h, c) = g.input("x", g.random(2, 3)), rows(g, "hc")
    (cell, *_), algebra = cells_of(g, lstm_step(g, x, h, c, 3, 4, order)[0])
    assert [algebra.value_of[each].name for each in (cell.x, cell.h, cell.c)] == ["x", "h", "c"]
    (written,) = (array for array in g.constants.values() if array.shape == (3, 16))
    gates = dict(zip(order, np.split(written.T, 4), strict=True))
    np.testing.assert_array_equal(cell.weights["W"], np.concatenate([gates[k] for k in "fico"]))


@pytest.mark.parametrize("after", [False, True])
def test_a_grus_reset_is_found_on_either_side_of_the_product(after):
    g = Graph()
    x, (h,) = g.input("x", g.random(2, 3)), rows(g, "h")
    (cell,), _ = cells_of(g, gru_step(g, x, h, 3, 4, after))
    assert (cell.kind, cell.attributes.get("linear_before_reset", 0)) == ("GRU", after)
    assert cell.weights["B"].shape == (16 if after else 12,)


@pytest.mark.parametrize("change", [{"resets_x": True}, {"keeps_by_r": True}, {"one": 0.9}])
def test_a_near_miss_is_no_cell(change):
    g = Graph()
    x, (h,) = g.input("x", g.random(2, 3)), rows(g, "h")
    assert cells_of(g, gru_step(g, x, h, 3, 4, **change))[0] == []


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (lambda g, x: g.Gather(x, 2, axis=1), [(1, False, 2)]),
        (lambda g, x: g.Slice(x, [1], [2], [1]), [(1, True, 1)]),
        (lambda g, x: g.Split(x, [1, 2], axis=1, outputs=2)[0], [(1, True, 0)]),
        (lambda g, x: g.Slice(x, [0], [2], [1]), []),
        (lambda g, x: g.Gather(x, 3, axis=1), []),
    ],
)
def test_picks(pick, expected):
    g = Graph()
    result = pick(g, g.input("x", g.random(2, 3, 4), [None, 3, 4]))
    editor, values = analysed(g, result)
    found = picks_of(editor.facts, values[result].producer()).values()
    assert [(picked.axis, picked.keeps_axis, index) for picked, index in found] == expected


@pytest.mark.parametrize(("end", "axis"), [(-(2**63) + 1, 1), (0, None)])
def test_only_a_slice_of_the_whole_axis_is_a_reversal(end, axis):
    g = Graph()
    result = g.Slice(g.input("x", g.random(2, 3, 4)), [-1], [end], [1], [-1])
    editor, values = analysed(g, result)
    found = reversal_of(editor.facts, values[result].producer())
    assert (found and found.axis) == axis


def test_a_chain_of_readers_waits_for_the_users_of_a_shape():
    g = Graph()
    x = g.Relu(g.input("x", g.random(2, 4)))
    result = g.Reshape(g.Transpose(x), g.Shape(x))
    editor, values = analysed(g, result)
    chain = [(node.op_type, is_only) for node, is_only in reader_chain(editor.facts, values[x])]
    assert chain[:2] == [("Transpose", False), ("Reshape", True)]


def test_layouts_follow_a_reshape():
    steps = new_size()
    sizes = {"T": steps, "N": 3, "D": 2, "H": 8}
    assert layouts.reshaped("TNDH", sizes, (steps, 3, 16)) == "TN(DH)"
    assert layouts.reshaped("TNDH", sizes, (steps, 1, 6, 8)) == "T1(ND)H"
    assert layouts.reshaped("TNDH", sizes, (steps, 12, 4)) is None


def summing_loop(index=lambda b, i: i, goes_on=lambda b, i, h: True):
    g = Graph()
    x, (h,) = g.input("x", g.random(5, 2, 4)), rows(g, "h")

    def step(b, i, state):
        new = b.Sin(b.Add(state, b.Gather(x, index(b, i))))
        return goes_on(b, i, new), new, new

    return g, g.loop(step, g.length(x), [h])


def test_a_loop_counts_to_its_trip_count():
    g, outputs = summing_loop()
    editor, values = analysed(g, *outputs)
    steps = trip_count(editor.facts, values[outputs[0]].producer())
    assert steps == editor.facts(values["x"]).shape[0]


def test_an_exit_on_the_data_is_no_count():
    g, outputs = summing_loop(goes_on=lambda b, i, h: b.Less(b.ReduceSum(h, keepdims=0), 9.0))
    editor, values = analysed(g, *outputs)
    with pytest.raises(Declined, match="depends on the data"):
        trip_count(editor.facts, values[outputs[0]].producer())


def scan_backwards():
    g = Graph()
    x, (h,) = g.input("x", g.random(5, 2, 4)), rows(g, "h")
    step = lambda b, s, e: [b.Sin(b.Add(s, e))] * 2  # noqa: E731
    return g, g.scan(step, [h], [x], scan_input_directions=[1])


def standard_gru():
    g = Graph()
    x, h = g.input("x", g.random(5, 2, 4)), g.input("h", g.random(1, 2, 4))
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4)
    return g, g.GRU(x, *weights, "", "", h, hidden_size=4, outputs=2)[::-1]


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize(
    ("make", "forwards"), [(summing_loop, True), (scan_backwards, False), (standard_gru, True)]
)
def test_every_kind_of_recurrence_has_the_same_ports(make, forwards, is_rewritten):
    g, (final, stacked) = make()
    editor, values = analysed(g, final, stacked)
    if is_rewritten:
        restructure(editor)
    (ports,) = filter(None, (ports_of(editor, node) for node in list(editor.model.graph)))
    assert [(port.value.name, port.axis) for port in ports.sliced_inputs] == [("x", 0)]
    assert [state.initial.name for state in ports.states] == ["h"]
    assert len(ports.concatenated) == 1
    assert ports.steps == editor.facts(values["x"]).shape[0]
    assert ports.runs_forwards == forwards


def test_asking_for_ports_leaves_the_graph_as_it_is():
    g, outputs = summing_loop(index=lambda b, i: b.Mul(i, 2))
    editor, values = analysed(g, *outputs)
    before = ir.serde.serialize_model(editor.model)
    uses = values["x"].uses()
    ports = ports_of(editor, values[outputs[0]].producer())
    assert ports.sliced_inputs[0].value is not values["x"]  # lifting had to gather the even entries
    assert ir.serde.serialize_model(editor.model) == before
    assert values["x"].uses() == uses


@pytest.mark.parametrize("only_prepares", [False, True])
def test_the_runner_tidies_after_a_pass(only_prepares):
    g = Graph()
    result = g.Relu(g.input("x", g.random(2, 4)))
    editor, values = analysed(g, result)

    def swap(editor):
        relu = values[result].producer()
        editor.add(relu, "Neg", values["x"])
        editor.replace(values[result], editor.add(relu, "Abs", values["x"]))

    seen = []
    look = Pass(lambda editor: seen.extend(n.op_type for n in all_nodes(editor.model.graph)))
    run_in_order(editor, [Pass(swap, only_prepares), look])
    assert seen == ["Abs", "Identity"]
    assert editor.changed != only_prepares
