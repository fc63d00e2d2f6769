"""Each pass of the planner does its work. The tests read plans, and use no clock."""

import os
import re

import numpy as np
import pytest
from onnx import helper

import ort_recurrent
from graphs import Graph, branch
from helpers import assert_identical, declare, enabled, make_model
from internals import as_one_program
from many_sizes import plans_made
from ort_recurrent.cli.measuring.plans import task_times, trace_plans
from programs import program

needs_two_cores = pytest.mark.skipif(
    os.cpu_count() == 1, reason="no plan wants more threads than there are cores"
)


def planned(g, *results, threads=1):
    """Return the plan of a graph as one program, with its text after each pass."""
    (plan,) = trace_plans(
        as_one_program(g.model(*results)), g.feeds, threads=threads, every_pass=True
    )
    return plan


def planned_loop(g, *results):
    """Return the longest plan of a graph's one loop."""
    plans = trace_plans(ort_recurrent.rewrite(g.model(*results)), g.feeds, every_pass=True)
    return max(plans, key=lambda plan: int(re.search(r"chunks of (\d+)", plan.request)[1]))


def around(plan, name):
    """Return the plan's text before and after a pass."""
    names = list(plan.passes)
    return plan.passes[names[names.index(name) - 1]], plan.passes[name]


def kinds(text):
    return re.findall(r" = (\w+)\(", text)


def line_with(text, word):
    (line,) = (line for line in text.splitlines() if word in line)
    return line


def depth_of(line):
    return (len(line) - len(line.lstrip())) // 2


def section(text, title):
    return re.search(rf"^{title}:\n((?: .*\n)*)", text, re.MULTILINE)[1]


def test_lowering_makes_views_of_slices_and_transposes():
    g = Graph()
    x = g.input("x", g.random(6, 1, 40))
    plan = planned(g, g.Sin(g.Transpose(g.Slice(x, [1], [5], [0]), perm=[1, 0, 2])))
    assert kinds(plan.passes["lowering"]) == ["Sin", "copy"]
    assert "Sin(port0+40[" in plan.passes["lowering"]


def test_a_task_that_nothing_reads_is_dropped():
    g = Graph()
    x, y = g.input("x", g.random(3, 8)), g.input("y", g.random(3, 8))
    joined = g.Concat(g.Sin(x), g.Cos(y), axis=0)
    before, after = around(planned(g, g.Slice(joined, [0], [2], [0])), "dead tasks")
    assert "Cos" in kinds(before) and "Cos" not in kinds(after)


def test_what_follows_from_sizes_is_computed_once_for_the_plan():
    g = Graph()
    x = g.input("x", g.random(3, 8))
    scale = g.Sqrt(g.Cast(g.length(x), to=1))
    before, after = around(planned(g, g.Mul(x, scale)), "constants")
    assert "Sqrt" in kinds(before) and kinds(after) == ["Mul", "copy"]


def choice(g):
    xs = g.input("xs", g.random(5, 8))

    def step(b, x):
        is_loud = b.Greater(b.ReduceSum(x, keepdims=0), 0.0)

        # A lookup can fail, so the pass must not compute both sides.
        def look_up(c):
            return [c.Sin(c.Gather(c.weights(99), c.Cast(c.Exp(x), to=7)))]

        return branch(b, is_loud, look_up, lambda c: [c.Cos(x)])

    return g.scan(step, [], [xs])


def test_a_guard_spreads_to_all_that_only_its_branch_needs():
    g = Graph()
    before, after = around(planned_loop(g, *choice(g)), "guards")
    assert " if " not in line_with(before, "= Exp(")
    assert " if state0" in line_with(after, "= Exp(")
    assert " unless state0" in line_with(after, "= Cos(")
    assert "state0" not in line_with(after, "= reduce(")


def test_tasks_with_one_guard_share_one_test_of_it():
    g = Graph()
    text = planned_loop(g, *choice(g)).passes["branches"]
    assert text.count("if state0:") == text.count("unless state0:") == 1
    assert depth_of(line_with(text, "= Exp(")) == depth_of(line_with(text, "= Sin(")) == 2


def test_a_product_applies_the_relu_that_follows_it():
    g = Graph()
    a, b = g.input("a", g.random(4, 8)), g.input("b", g.random(8, 32))
    before, after = around(planned(g, g.Relu(g.MatMul(a, b))), "epilogues")
    assert "Relu" in kinds(before) and "Relu" not in kinds(after)
    assert "then Relu" in line_with(after, "= product(")


def test_a_product_with_another_reader_does_not():
    g = Graph()
    y = g.MatMul(g.input("a", g.random(4, 8)), g.input("b", g.random(8, 32)))
    assert "Relu" in kinds(planned(g, g.Relu(y), g.Sin(y)).text)


def convolved(g, inputs, groups):
    x = g.input("x", g.random(1, inputs, 6, 21, scale=3), [1, inputs, 6, 21])
    return g.Conv(x, g.weights(20, inputs // groups, 3, 3), pads=[1] * 4, group=groups)


PRODUCTS = {
    "matrices": lambda g: g.MatMul(g.input("x", g.random(7, 8, scale=9)), g.weights(8, 37)),
    "few channels": lambda g: convolved(g, 3, 1),
    "dense": lambda g: convolved(g, 16, 1),
    "depthwise": lambda g: convolved(g, 20, 20),
}
ACTIVATIONS = {
    "clip": lambda g, y: g.Clip(y, -0.5, 6.0),
    "crossed clip": lambda g, y: g.Clip(y, 2.0, 1.0),
    "leaky": lambda g, y: g.LeakyRelu(y, alpha=-1.5),
    "hard swish": lambda g, y: g.HardSwish(y),
    "gate first": lambda g, y: g.Mul(g.HardSigmoid(y, alpha=0.3, beta=0.4), y),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_an_epilogue_gives_the_bits_of_its_own_tasks(product, activation):
    g = Graph()
    y = PRODUCTS[product](g)
    z = ACTIVATIONS[activation](g, y)
    g.feeds["x"].flat[[0, 20, -1]] = np.nan, np.inf, -np.inf
    model = g.model(z, y)  # with a second reader, there is no epilogue
    apart = as_one_program(model)
    del model.graph.output[1], model.graph.node[-1]
    fused = as_one_program(model)
    has_epilogue = [" then " in trace_plans(each, g.feeds)[0].text for each in (fused, apart)]
    assert has_epilogue == [True, False]
    assert_identical(enabled(fused).run(None, g.feeds), enabled(apart).run(None, g.feeds)[:1])


def test_a_gate_of_another_value_is_no_epilogue():
    g = Graph()
    y = PRODUCTS["dense"](g)
    assert " then " not in planned(g, g.Mul(y, g.HardSigmoid(g.Slice(y, [0], [1], [1])))).text


def recurrence(g):
    """Sin needs no state, Tanh is in the cycle, and Cos comes after it."""
    xs, h0 = g.input("xs", g.random(64, 16)), g.input("h0", g.random(16))

    def step(b, h, x):
        h = b.Tanh(b.Add(h, b.Sin(x)))
        return h, b.Cos(h)

    return g.scan(step, [h0], [xs])


def test_what_is_the_same_in_every_step_runs_once():
    g = Graph()
    xs, mask = g.input("xs", g.random(9, 16)), g.input("mask", np.arange(16) % 2 == 0)
    plan = planned_loop(g, *g.scan(lambda b, x: [b.Where(mask, b.Sin(x), x)], [], [xs]))
    before, after = around(plan, "invariants")
    assert " bool[" in section(before, "for each chunk")
    assert " bool[" in section(after, "once") and " bool[" not in section(after, "for each chunk")


def test_only_a_cycle_runs_step_by_step():
    g = Graph()
    text = planned_loop(g, *recurrence(g)).passes["segments"]
    depths = [depth_of(line_with(text, f"= {name}(")) for name in ("Sin", "Tanh", "Cos")]
    assert depths == [1, 2, 1]
    assert "64 times:" in text


def test_a_state_that_only_remembers_is_a_delay_line():
    g = Graph()
    xs, past = g.input("xs", g.random(64, 1, 16)), g.input("past", g.random(3, 16), [3, 16])

    def step(b, earlier, x):
        window = b.Concat(earlier, b.Sin(x), axis=0)
        return b.Slice(window, [1], [4], [0]), b.ReduceMax(window, axes=[0])

    text = planned_loop(g, *g.scan(step, [past], [xs])).passes["segments"]
    assert "line0" in text and " times:" not in text


def test_producers_write_straight_into_a_concat_and_an_output():
    g = Graph()
    x = g.input("x", g.random(3, 8))
    before, after = around(planned(g, g.Concat(g.Sin(x), g.Cos(x), axis=0)), "copies")
    assert kinds(before).count("copy") == 2 and kinds(after) == ["Sin", "Cos"]
    assert "port1+24[" in line_with(after, "= Cos(")


def long_chain(g):
    return g.Cos(g.Exp(g.Sin(g.input("x", g.random(2048, 2048)))))


def test_neighbours_share_a_loop_over_blocks():
    g = Graph()
    before, after = around(planned(g, long_chain(g)), "blocks")
    assert " times" not in before
    assert re.search(r" times.*:\n.* = Sin\(.*\n.* = Exp\(.*\n.* = Cos\(", after)
    # An array between them is reused by every block, so its stride in their loop is 0.
    assert re.search(r"tmp0\[\d+:0 ", after)


@needs_two_cores
def test_work_that_its_outer_group_cannot_share_is_shared_within_it():
    g = Graph()
    x = g.Cos(g.Exp(g.Sin(g.input("x", g.random(20, 16384)))))
    # The product has too few rows to divide, and the others are in its group.
    text = planned(g, g.MatMul(x, g.weights(16384, 128))).text
    assert re.search(r"useful threads:\n(.* times:\n)*.* = Sin\(", text)
    assert depth_of(line_with(text, "product(")) == 1


def scratch_bytes(plan):
    """Return the bytes that are shared, plus those of one worker."""
    return sum(map(int, re.findall(r"\d+", line_with(plan.text, "scratch:"))))


def test_arrays_that_are_never_live_together_share_memory():
    def chain(length):
        g = Graph()
        y = g.input("x", g.random(1, 256))
        for _ in range(length):
            y = g.Sin(y)
        return planned(g, y)

    assert 0 < scratch_bytes(chain(30)) == scratch_bytes(chain(4)) < 4 * 256 * 4


def test_a_trace_is_of_the_plan_for_the_sessions_threads():
    for rows in (1, 8192):  # the second is worth sharing, so it is planned again for one thread
        g = Graph()
        model = as_one_program(g.model(g.Tanh(g.input("x", g.random(rows, 64)))))
        plans = [trace_plans(model, g.feeds, threads=1, calls=calls) for calls in (2, 10)]
        few, many = (sorted(row["runs"] for row in task_times(each, {})) for each in plans)
        assert [plan.threads for (plan,) in plans] == [1, 1]
        assert few == many and min(few) >= 1


def test_a_trace_keeps_the_plans_of_both_the_first_step_and_the_rest():
    node = helper.make_node(
        "TensorIterator",
        ["x", "starts"],
        ["y"],
        domain="ort_recurrent",
        **program(("FirstStep", [1]), ("Neg", [0]), ("Choose", [2, 3, 0])),
        input_types=[1, 9],
        keyed_inputs=[1],
        sliced_inputs=[0, 0, 0, -1, 1, 1, 0],
        concatenated_outputs=[0, 4, 0, 1, 1],
    )
    feeds = {"x": np.ones((2, 3), np.float32), "starts": np.array(True)}
    inputs = [declare(name, value.dtype) for name, value in feeds.items()]
    first, rest = trace_plans(make_model([node], inputs, [declare("y", np.float32)], {}), feeds)
    assert "Neg" in kinds(first.text) and "Neg" not in kinds(rest.text)


def test_an_inner_loop_has_plans_of_its_own():
    g = Graph()
    xs = g.input("xs", g.random(3, 5, 8), [None, 5, 8])

    def outer(b, rows):
        return b.scan(lambda c, h, x: [c.Tanh(c.Add(h, x))], [g.weights(8)], [rows], 0)

    model = ort_recurrent.rewrite(g.model(*g.scan(outer, [], [xs])))
    outside, inside = trace_plans(model, g.feeds)
    assert "inner_loop" in kinds(outside.text) and not outside.inner_loop
    assert "Tanh" in kinds(inside.text)
    assert f"for Loop {inside.inner_loop}" in outside.text


def test_a_block_of_any_length_is_divided_as_one_of_a_fixed_length_is():
    g = Graph()
    x = g.Cos(g.Exp(g.Sin(g.input("x", g.random(150, 8, 4096), [None, 8, 4096]))))
    # Large weights stretch the outer block to many rows, and the inner one must shrink again.
    y = g.MatMul(g.ReduceMax(x, axes=[1], keepdims=0), g.weights(4096, 512))
    model = as_one_program(g.model(y))
    (exact,), (free,) = trace_plans(model, g.feeds), plans_made(model, [g.feeds])
    assert "*" in free.request
    assert scratch_bytes(free) < 2 * scratch_bytes(exact)


@needs_two_cores
def test_a_tiny_product_does_not_keep_a_small_batch_from_being_shared():
    g = Graph()
    x = g.MatMul(g.input("x", g.random(5, 2048, 64)), g.weights(64, 64))
    gate = g.Sigmoid(g.MatMul(g.ReduceMean(x, axes=[1]), g.weights(64, 64)))
    text = planned(g, g.MatMul(g.Mul(x, gate), g.weights(64, 64))).text
    assert re.match(r"for each chunk:\n.* useful threads:", text)
