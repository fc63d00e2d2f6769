"""Lifting Loop and Scan."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, ops_in
from helpers import assert_close, enabled, options
from loop_checks import declined, lifted, smooth, start

INDICES = {
    "forwards": lambda b, i, steps: i,
    "backwards": lambda b, i, steps: b.Sub(b.Sub(steps, 1), i),
    "negative": lambda b, i, steps: b.Sub(-1, i),
    "one behind": lambda b, i, steps: b.Sub(i, 1),
    "reversed and shifted": lambda b, i, steps: b.Neg(i),
    "not linear": lambda b, i, steps: b.Div(i, 2),
}


@pytest.mark.parametrize("index", INDICES)
def test_indices(index):
    g, x, h = start()
    steps = g.length(x)

    def step(b, i, h):
        return True, *[smooth(b, h, b.Gather(x, INDICES[index](b, i, steps)))] * 2

    model = g.model(*g.loop(step, steps, [h]))
    ops = lifted(model, g.feeds, g.feeds | {"x": g.random(1, 2, 3)})
    assert (ops == ["TensorIterator"]) == (index in ("forwards", "backwards", "negative"))


@pytest.mark.parametrize("cell", [False, True])
def test_a_trip_count_from_an_input(cell):
    g, x, h = start()

    def step(b, i, h, count):
        entry = b.Gather(x, b.Mul(i, 2))
        return True, gru_step(b, entry, h, 3, 3) if cell else smooth(b, h, entry), b.Add(count, 3)

    model = g.model(
        *g.loop(step, g.input("n", 3), [h, 10], stacked=0, types=[np.float32, np.int64])
    )
    lifted(model, *(g.feeds | {"n": np.array(n)} for n in (3, 1, 0, -2)))
    with pytest.raises(Exception, match=r"out of (data bounds|range)"):
        ort_recurrent.InferenceSession(model).run(None, g.feeds | {"n": np.array(4)})


@pytest.mark.parametrize("guarded", [True, False])
def test_a_loop_bounded_by_its_condition(guarded):
    g, _, h = start()
    limit = g.input("n", 4)

    def step(b, i, h, t):
        t = b.Add(t, 1)
        return b.Less(t, limit), b.Cos(h), t

    h, _ = g.loop(
        step, "", [h, 0], 0, g.Less(0, limit) if guarded else True, [np.float32, np.int64]
    )
    ops = check_rewrite(g.model(h), g.feeds, g.feeds | {"n": np.array(0)})
    assert "Cos" not in ops and ops.count("Loop") == 1  # no tensor bounds it, so it runs in batches


def test_the_counter_as_data():
    g, x, h = start()
    lengths = g.input("n", np.array([[2], [1 << 40]]))

    def step(b, i, h):
        return True, b.Where(
            b.Less(i, lengths), b.Add(smooth(b, h, b.Gather(x, i)), b.Cast(i, to=1)), h
        )

    lifted(g.model(*g.loop(step, g.length(x), [h], 0)), g.feeds)


@pytest.mark.parametrize("cell", [False, True])
def test_a_state_that_broadcasts_and_zero_steps(cell):
    g, x, h = start()

    def step(b, i, h):
        entry = b.Gather(x, i)
        return True, gru_step(b, entry, h, 3, 3) if cell else b.Add(b.ReduceSum(h, [0]), entry)

    model = g.model(*g.loop(step, g.length(x), [h], 0))
    sizes = [
        (steps, rows, state) for steps in (0, 1, 5) for rows, state in ((2, 2), (4, 1), (1, 3))
    ]
    lifted(model, *({"x": g.random(t, n, 3), "h": g.random(m, 3)} for t, n, m in sizes))


def test_states_that_swap():
    g, x, h = start()
    results = g.scan(
        lambda b, p, q, r, x: (q, b.Transpose(b.Transpose(p)), b.Add(p, x), r),
        [h, g.Neg(h), h],
        [x],
    )
    lifted(g.model(*results), g.feeds)


@pytest.mark.parametrize("front", [False, True])
@pytest.mark.parametrize("start_length", [0, 2])
def test_a_growing_concat(front, start_length):
    g, x, h = start()

    def step(b, i, h, ys):
        h = smooth(b, h, b.Gather(x, i))
        return True, h, b.Concat(*[ys, b.Unsqueeze(h, [1])][:: -1 if front else 1], axis=1)

    lifted(g.model(*g.loop(step, g.length(x), [h, g.random(2, start_length, 3)], 0)), g.feeds)


def test_run_time_weights_and_a_table():
    g, _, h = start()
    ids, r = g.input("ids", np.array([[0, 4], [-1, 2], [3, 3]])), g.input("r", g.random(3, 6))

    def step(b, h, token):
        return [
            b.Tanh(b.Add(b.Gather(b.weights(5, 3), token), b.MatMul(h, b.Slice(r, [3], [6], [1]))))
        ] * 2

    model = g.model(*g.scan(step, [h], [ids]))
    lifted(model, g.feeds, g.feeds | {"r": g.random(3, 6)})
    with pytest.raises(Exception, match=r"index 5.* is out of range"):
        ort_recurrent.InferenceSession(model).run(None, g.feeds | {"ids": np.array([[0, 5]])})


def test_a_joint_product_is_split_so_that_half_can_be_hoisted():
    g, x, h = start(300)
    model = g.model(
        *g.scan(
            lambda b, h, x: [b.Sin(b.MatMul(b.Concat(x, h, axis=1), b.weights(6, 3)))] * 2, [h], [x]
        )
    )
    lifted(model, g.feeds)
    (names,) = (
        a.strings
        for a in ort_recurrent.rewrite(model).graph.node[0].attribute
        if a.name == "instructions"
    )
    assert names == [b"Linear", b"Linear", b"Add", b"Sin"]


@pytest.mark.parametrize("also", [None, "returned", "seen whole", "along time"])
def test_stepwise_nodes_before_a_loop_move_into_it(also):
    g = Graph()
    x, h = g.input("x", g.random(6, 2, 3), [6, None, 3]), g.input("h", g.random(2, 3))
    linear = g.Add(
        g.MatMul(x, g.weights(3, 3)), g.weights(*(6, 1, 3) if also == "along time" else (3,))
    )
    rate = g.Where(g.Greater(linear, 0.2), linear, g.Softplus(linear))

    def step(b, h, x, rate):
        extra = b.ReduceSum(linear, [0], keepdims=0) if also == "seen whole" else x
        return [b.Add(smooth(b, h, extra), rate)] * 2

    results = g.scan(step, [h], [x, rate], scan_input_directions=[1, 1])
    ops = lifted(g.model(*results, *[linear] * (also == "returned")), g.feeds)
    assert (ops == ["TensorIterator"]) == (also is None)


def test_cells_inside_a_larger_body():
    g, x, h = start(40)

    def step(b, first, second, x):
        first = gru_step(b, x, first, 3, 3)
        second = gru_step(b, first, second, 3, 3, after=False)
        return first, second, b.Softmax(second)

    assert lifted(
        g.model(*g.scan(step, [h, h], [x])), g.feeds, g.feeds | {"x": g.random(5, 1, 3)}
    ) == ["TensorIterator"]


@pytest.mark.parametrize("lengths", ["full", "given"])
def test_reversals_become_strides_only_when_whole(lengths):
    g, x, h = start()
    n = (
        g.Expand(g.length(x), g.Gather(g.Shape(x), [1]))
        if lengths == "full"
        else g.input("n", np.array([6, 2]))
    )
    h, y = g.scan(lambda b, h, x: [smooth(b, h, x)] * 2, [h], [g.ReverseSequence(x, n)])
    ops = lifted(g.model(h, g.Slice(y, [-1], [-(2**63)], [0], [-1])), g.feeds)
    assert ops == ["ReverseSequence"] * (lengths == "given") + ["TensorIterator"]


def test_an_exit_on_the_data():
    g, x, h = start()

    def step(b, i, h):
        return b.Less(b.ReduceSum(h, keepdims=0), 0.5), smooth(b, h, b.Gather(x, i))

    assert lifted(g.model(*g.loop(step, g.length(x), [h], 0)), g.feeds) == ["TensorIterator"]


def test_an_op_outside_the_set_stays():
    g, x, h = start()
    results = g.loop(
        lambda b, i, h: (True, b.Add(b.Asinh(h, name="odd"), b.Gather(x, i))),
        g.length(x),
        [h],
        0,
    )
    declined(g.model(*results), g.feeds, "Asinh node 'odd'")


def test_random_numbers_are_not_hoisted():
    g, x, h = start()
    results = g.loop(
        lambda b, i, h: (True, b.Add(h, b.RandomNormal(shape=[3], seed=1.0))), g.length(x), [h], 0
    )
    declined(g.model(*results), g.feeds, "RandomNormal")


def test_a_branch_that_shapes_decide():
    g, x, h = start()

    def step(b, h, x):
        yes, no = Graph(), Graph()
        branches = {
            "then_branch": yes.body(yes.Add(smooth(yes, h, x), yes.weights(3))),
            "else_branch": no.body(no.Neg(h)),
        }
        return [b.If(b.Equal(b.length(x, 1), 3), **branches)] * 2

    assert lifted(g.model(*g.scan(step, [h], [x])), g.feeds) == ["TensorIterator"]


def test_a_body_that_ort_has_fused(tmp_path):
    g, x, h = start()

    def step(b, h, x):
        y = b.Add(x, b.LeakyRelu(b.Gemm(h, b.weights(3, 3), b.weights(3), transB=1), alpha=0.3))
        return [b.Mul(y, b.Sigmoid(y))] * 2

    settings = options()
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(g.model(*g.scan(step, [h], [x])).SerializeToString(), settings)
    model = onnx.load(tmp_path / "saved.onnx")
    assert "FusedGemm" in ops_in(model)
    lifted(model, g.feeds)


def test_a_nested_loop():
    g = Graph()

    def outer(b, h, block):
        return [
            b.Sin(b.scan(lambda c, h, x: [gru_step(c, x, h, 3, 4)], [h], [block], stacked=0)[0])
        ] * 2

    model = g.model(
        *g.scan(outer, [g.input("h", g.random(2, 4))], [g.input("x", g.random(5, 3, 2, 3))])
    )
    assert lifted(model, g.feeds) == ["TensorIterator"]


def test_zero_steps_give_empty_outputs():
    g, x, h = start(0)
    model = g.model(*g.scan(lambda b, h, x: [smooth(b, h, x)] * 2, [h], [x]))
    assert_close(
        enabled(ort_recurrent.rewrite(model)).run(None, g.feeds), [g.feeds["h"], g.feeds["x"]]
    )


@pytest.mark.parametrize("stacks", [False, True])
def test_a_read_that_an_empty_input_would_fail_is_not_hoisted(stacks):
    g, x, h = start(0)

    def step(b, i, h):
        return True, *[b.Add(h, b.Sub(b.Gather(x, i), b.Gather(x, 0)))] * (1 + stacks)

    model = g.model(*g.loop(step, g.length(x), [h], stacks))
    if stacks:
        declined(model, g.feeds, "takes no steps")
    else:
        lifted(model, g.feeds, g.feeds | {"x": g.random(4, 2, 3)})


def test_dropout_that_is_switched_on_stays():
    g, x, h = start()
    results = g.loop(
        lambda b, i, h: (True, b.Dropout(b.Add(h, b.Gather(x, i)), "", True, seed=1)),
        g.length(x),
        [h],
        0,
    )
    declined(g.model(*results), g.feeds, "Dropout")


def test_a_cast_to_integers_has_no_negative_zero():
    g, x, _ = start()
    lifted(
        g.model(*g.scan(lambda b, x: [b.Reciprocal(b.Cast(b.Cast(x, to=7), to=1))], [], [x])),
        g.feeds,
    )


@pytest.mark.parametrize("in_order", [True, False])
def test_a_buffer_that_is_filled_batch_first(in_order):
    g = Graph()
    x = g.input("x", g.random(3, 7, 4))
    rows = g.length(x)

    def step(b, i, h, y):
        h = b.Tanh(b.Add(h, b.Gather(x, i, axis=1)))
        numbers = b.Range(0, rows, 1) if in_order else b.Range(b.Sub(rows, 1), -1, -1)
        row = b.Reshape(numbers, [-1, 1, 1])
        indices = b.Concat(row, b.Expand(i, b.Shape(row)), axis=-1)
        return b.Not(False), h, b.ScatterND(y, indices, b.Unsqueeze(h, [1]))

    states = [g.Gather(x, 0, axis=1), g.ConstantOfShape(g.Shape(x))]
    model = g.model(g.loop(step, g.length(x, 1), states, 0)[1])
    ops = check_rewrite(model, g.feeds, {"x": g.random(1, 2, 4)})
    assert ("Loop" not in ops) == in_order


def test_no_steps_of_a_body_that_could_not_run_keep_the_known_sizes():
    g = Graph()
    x = g.input("x", g.random(0, 5), [None, None])
    model = g.model(
        *g.loop(lambda b, i: (True, b.Sin(b.Reshape(b.Gather(x, i), [2, 3]))), g.length(x), [])
    )
    assert "TensorIterator" in lifted(model, g.feeds, {"x": g.random(4, 6)})
    assert enabled(ort_recurrent.rewrite(model)).run(None, g.feeds)[0].shape == (0, 2, 3)
