"""A new size costs no new plan. The tests count plans in the trace, and use no clock."""

import numpy as np
import onnx_ir as ir
import pytest

import ort_recurrent
from graphs import Graph, branch, ops_in
from helpers import enabled, measures_memory, resident_bytes
from internals import as_one_program
from many_sizes import plans_made
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.ports import ConcatenatedOutput, SlicedInput
from ort_recurrent.compiler.program.registers import FLOAT, INT64
from programs import model_of
from random_graphs.dice import Dice
from random_graphs.forms import finished
from sized_graphs import END, attend

# How many there are depends on the width of a vector, and on the caches.
FEW = 8
MANY = np.random.default_rng(0).permutation(np.arange(2, 302)).tolist()


def growing_cache():
    g = Graph()
    x, past = g.input("x", g.random(1, 16), [1, 16]), g.input("past", g.random(2, 16))
    cache = g.Concat(past, g.MatMul(x, g.weights(16, 16)), axis=0)
    model = as_one_program(g.model(attend(g, x, cache), cache))
    return model, lambda n: g.feeds | {"past": g.random(n, 16)}


def text():
    g = Graph()
    x = g.Gather(g.weights(30, 16), g.input("ids", np.zeros(2, np.int64), [None]))
    x = g.LayerNormalization(g.Add(x, attend(g, x, x)), g.weights(16))
    model = as_one_program(g.model(g.MatMul(x, g.weights(16, 8))))
    return model, lambda n: {"ids": np.arange(n) % 30}


def pictures():
    g = Graph()
    x = g.input("x", g.random(1, 3, 4, 4), [1, 3, None, None])
    x = g.Relu(g.Conv(x, g.weights(16, 3, 3, 3), pads=[1] * 4, strides=[2, 2]))
    x = g.HardSwish(g.Conv(x, g.weights(16, 1, 3, 3), pads=[1] * 4, group=16))
    x = g.MaxPool(g.Conv(x, g.weights(16, 16, 1, 1)), kernel_shape=[3, 3], pads=[1] * 4)
    return as_one_program(g.model(x)), lambda n: {"x": g.random(1, 3, 20 + n % 17, 20 + n // 17)}


def loop_of_any_length():
    g = Graph()
    xs = g.input("xs", g.random(2, 1, 16), [None, 1, 16])

    def step(b, h, x):
        return [b.Sin(b.Add(h, b.MatMul(x, b.weights(16, 16))))] * 2

    model = ort_recurrent.rewrite(g.model(*g.scan(step, [g.random(1, 16)], [xs])))
    return model, lambda n: {"xs": g.random(n, 1, 16)}


def counter_that_selects_a_branch():
    g = Graph()
    x, h = (g.input(name, g.random(1, 16, 4), [1, 16, 4]) for name in ("x", "h_in"))
    is_first = g.Equal(g.input("frame", np.array([0]), [1]), [0])
    (y,) = branch(g, is_first, lambda b: [b.Identity(x)], lambda b: [b.Add(x, h)])
    for _ in range(3):
        y = g.Add(y, g.Tanh(g.Conv(y, g.weights(16, 16, 3), pads=[1, 1])))
    model = finished(Dice(0), g, {"h_out": y}, 17)
    return ort_recurrent.rewrite(model), lambda n: g.feeds | {"frame": np.array([n - 2])}


@pytest.mark.parametrize("order", [sorted(MANY), MANY], ids=["rising", "shuffled"])
@pytest.mark.parametrize(
    "make", [growing_cache, text, pictures, loop_of_any_length, counter_that_selects_a_branch]
)
def test_three_hundred_sizes_cost_a_few_plans(make, order):
    model, feeds_of = make()
    assert 0 < len(plans_made(model, map(feeds_of, order))) <= FEW


@pytest.mark.parametrize("limit", [100, END])
def test_a_cache_that_grows_in_a_loop_costs_a_few_plans(limit):
    g = Graph()
    xs, start = g.input("xs", g.random(300, 1, 16), [None, 1, 16]), g.random(1, 16)

    def step(b, i, cache, h):
        x = b.Gather(xs, i)
        kept = b.Slice(b.Concat(cache, x, axis=0), [-limit], [END])
        return True, kept, attend(b, b.Add(x, h), kept)

    model = ort_recurrent.rewrite(g.model(*g.loop(step, g.length(xs), [start, start], 0)))
    assert "Loop" not in ops_in(model)
    assert 0 < len(plans_made(model, [g.feeds])) <= FEW


def test_a_size_that_keeps_coming_gets_one_plan_of_its_own():
    model, feeds_of = text()
    feeds = feeds_of(300)
    (free,) = plans_made(model, [feeds] * 2)
    first, exact = plans_made(model, [feeds] * 500 + [feeds_of(299), feeds])
    assert first.request == free.request != exact.request and "[300]" in exact.request


def test_a_size_that_a_keyed_input_makes_vast_is_planned_again():
    b = Builder()
    x, n = b.input(ir.Value(name="x"), FLOAT, [1]), b.input(ir.Value(name="n"), INT64, [])
    b.program.sliced_inputs.append(SlicedInput(x, 0))
    b.program.keyed_inputs.append(n)
    y = b.elementwise("Mul", x, b.cast(b.range(0, n, 1), FLOAT))
    b.program.outputs.append(ConcatenatedOutput(b.reduce("ReduceMax", y, [0], True), 0))
    feed_sets = [{"x": np.ones((128, 1), "f"), "n": np.array(n)} for n in (20, 21, 22, 200_000)]
    model, _ = model_of(b.program, feed_sets[0])
    assert len(plans_made(model, feed_sets)) > len(plans_made(model, feed_sets[:-1]))


@measures_memory
def test_memory_stays_bounded_after_thousands_of_sizes():
    model, feeds_of = pictures()
    session, pixels = enabled(model), feeds_of(0)["x"].flatten()
    sizes = [(height, width) for height in range(80, 1, -1) for width in range(80, 1, -1)]

    def resident_after(some):
        for size in some:
            session.run(None, {"x": np.resize(pixels, (1, 3, *size))})
        return resident_bytes()

    before = resident_after(sizes[:500])
    assert resident_after(sizes[500:]) - before < 8 << 20
