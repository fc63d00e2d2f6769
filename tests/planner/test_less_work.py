"""Plans leave out work whose result is known or unread, and still give stock's answers."""

import re

import numpy as np
import pytest
from onnx.shape_inference import infer_shapes

from graphs import Graph
from helpers import assert_close, assert_identical, enabled, stock
from internals import as_one_program
from ort_recurrent import cpu_target, over_streams, rewrite
from ort_recurrent.cli.measuring.plans import trace_plans

END = 2**62


def checked_plan(g, *results, compiled=as_one_program):
    model = g.model(*results)
    program = compiled(model)
    assert_close(enabled(program).run(None, g.feeds), stock(model).run(None, g.feeds))
    return "".join(plan.text for plan in trace_plans(program, g.feeds))


@pytest.mark.skipif(not cpu_target().startswith("avx"), reason="its vectors hold one cell")
@pytest.mark.parametrize(("second_reads_first", "tasks"), [(False, 1), (True, 2)])
def test_tiny_layers_are_paired_unless_one_reads_the_other(second_reads_first, tasks):
    g, states = Graph(), []

    def layer(x):
        h = g.input(f"h{len(states)}", g.random(1, 1, 4), [1, 1, 4])
        y, last = g.RNN(
            x, g.weights(1, 4, 4), g.weights(1, 4, 4), "", "", h, hidden_size=4, outputs=2
        )
        states.append(last)
        return g.Squeeze(y, [1])

    x = g.input("x", g.random(9, 1, 4), [9, 1, 4])
    first = layer(x)
    second = layer(first if second_reads_first else x)
    assert (
        checked_plan(g, g.Add(first, second), *states, compiled=rewrite).count("= recurrent(")
        == tasks
    )


@pytest.mark.parametrize("length", [0, 1, 2, 9])
@pytest.mark.parametrize("bounds", [[(0, -4), (4, END)], [(6, -1)], [(1, 3), (1, -1)], [(9, -9)]])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_convolution_whose_ends_are_cut_off(groups, bounds, length):
    g = Graph()
    x = g.input("x", g.random(1, 16, length + 4), [1, 16, "T"])
    y = g.Conv(x, g.weights(16, 16 // groups, 5), pads=[4, 4], group=groups)
    for start, end in bounds:
        y = g.Slice(y, [start], [end], [2])
    checked_plan(g, y)


@pytest.mark.parametrize(("has_other_reader", "results"), [(False, 16 * 3), (True, 16 * 11)])
def test_only_the_results_that_are_read_are_computed(has_other_reader, results):
    g = Graph()
    y = g.Conv(g.input("x", g.random(1, 16, 7), [1, 16, "T"]), g.weights(16, 16, 5), pads=[4, 4])
    text = checked_plan(g, g.Slice(y, [4], [-4], [2]), *[g.Neg(y)] * has_other_reader)
    written = re.search(r"\[([^]]*)\] = (?:product|convolution)", text)[1]
    assert np.prod([int(size) for size in re.findall(r"(\d+)\*?:", written)]) == results


@pytest.mark.parametrize(("inputs", "outputs"), [(192, 64), (64, 200), (700, 80)])
def test_a_bank_of_filters_skips_its_zeros_but_not_a_nan(inputs, outputs):
    g = Graph()
    distances = np.linspace(0, 1, inputs)[:, None] - np.linspace(0, 0.7, outputs)
    bank = np.where(np.abs(distances) < 0.03, g.random(inputs, outputs), 0)
    x = g.input("x", g.random(5, inputs))
    model = g.model(g.Relu(g.Add(g.MatMul(x, bank), g.weights(outputs))))
    session = enabled(as_one_program(model))
    (clean,) = session.run(None, g.feeds)
    assert_close([clean], stock(model).run(None, g.feeds))
    g.feeds["x"][2, -1] = np.inf
    (spoiled,) = session.run(None, g.feeds)
    assert np.isnan(spoiled[2]).all()
    assert_identical([spoiled[[0, 1, 3, 4]]], [clean[[0, 1, 3, 4]]])


@pytest.mark.parametrize("count", [3, 8, 12, 16, 17, 45])
@pytest.mark.parametrize("rows", [1, 3])
def test_copies_to_and_from_every_other_place(rows, count):
    g = Graph()
    a, b = (g.input(name, g.random(rows, count, 1)) for name in "ab")
    pairs = g.input("pairs", g.random(rows, count, 2))
    shuffled = g.Reshape(g.Concat(a, b, axis=2), [rows, -1])
    scaled = g.Mul(pairs, a)
    text = checked_plan(g, shuffled, scaled, g.Gather(pairs, 0, axis=2), g.Gather(pairs, 1, axis=2))
    assert "= zip(" in text


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shape", [(5, 19), (5, 1), (19,), ()])
@pytest.mark.parametrize(
    "chain", ["Add+Add", "Add+Mul", "Sub+Mul", "Mul+Mul", "PRelu+Add", "Sigmoid+Mul", "Tanh+Mul"]
)
def test_a_function_and_the_sum_or_product_after_it_are_one_pass(chain, shape, side):
    g, (first, second) = Graph(), chain.split("+")
    x, y, z = (
        g.input(name, g.random(*s), list(s))
        for name, s in zip("xyz", [(5, 19), shape, shape], strict=True)
    )
    between = getattr(g, first)(*[x] if first in ("Sigmoid", "Tanh") else [x, y])
    result = getattr(g, second)(*[between, z][:: 1 - 2 * side])
    assert f"= {chain}(" in checked_plan(g, result)
    assert f"= {chain}(" not in checked_plan(g, result, g.Neg(between))


@pytest.mark.parametrize(("kept", "has_gaps"), [([9], True), ([3, 7], True), ([2], False)])
@pytest.mark.parametrize("new_first", [False, True])
def test_a_cache_that_slides_along_an_inner_axis_is_copied_in_one_piece(kept, has_gaps, new_first):
    g, parts, start = Graph(), [], 0
    cache, x = g.input("cache", g.random(24, sum(kept), 13)), g.input("x", g.random(24, 1, 13))
    for count in kept:
        old = g.Slice(cache, [start + 1 - new_first], [start + count - new_first], [1])
        parts += [g.Tanh(x), old] if new_first else [old, g.Tanh(x)]
        start += count
    following = g.Concat(*parts, axis=1)
    assert ("= copy_with_gaps(" in checked_plan(g, following)) == has_gaps
    rows = {name: g.random(5, *value.shape) for name, value in g.feeds.items()}
    step = as_one_program(infer_shapes(g.model(following)))
    each = [enabled(step).run(None, {k: v[i] for k, v in rows.items()})[0] for i in range(5)]
    assert_identical(enabled(over_streams(step), 2).run(None, rows), [np.array(each)])


@pytest.mark.parametrize("columns", [2, 3, 24, 70])
@pytest.mark.parametrize(
    "op", ["ReduceMean", "ReduceSumSquare", "ReduceMax", "ReduceProd", "Softmax"]
)
def test_rows_that_are_reduced_together_give_the_bits_of_each_alone(op, columns):
    g = Graph()
    x = g.input("x", 1 + g.random(37, columns))
    model = g.model(g.Softmax(x) if op == "Softmax" else getattr(g, op)(x, axes=[1]))
    session = enabled(as_one_program(model))
    (together,) = session.run(None, g.feeds)
    assert_close([together], stock(model).run(None, g.feeds))
    alone = [session.run(None, {"x": row[None]})[0][0] for row in g.feeds["x"]]
    assert_identical([together], [np.array(alone)])


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum"])
def test_the_sign_of_a_zero_does_not_depend_on_the_place_of_its_row(op):
    g = Graph()
    x = g.input("x", np.tile(np.array([0.0, -0.0, -0.0], "f"), (32, 1)))
    reduced = g.ReduceSum(x, [1]) if op == "ReduceSum" else getattr(g, op)(x, axes=[1])
    (signs,) = enabled(as_one_program(g.model(g.Reciprocal(reduced)))).run(None, g.feeds)
    assert len(np.unique(signs)) == 1
