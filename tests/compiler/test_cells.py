"""Cells are recognised by their meaning, and near misses are not."""

import itertools

import numpy as np
import pytest

from graphs import Graph, check_rewrite, gru_step, lstm_step
from helpers import assert_close, enabled
from ort_recurrent import over_frames, rewrite
from ort_recurrent.base.state_metadata import read_pairs
from ort_recurrent.compiler.pipeline import compile_model

LSTM_MISSES = [
    {"forget": "Tanh"},
    {"keeps_h": 1},
    {"join": "Sub"},
    {"squashes_old": 1},
    {"negates": 1},
]
GRU_MISSES = [
    {"reset": "Tanh"},
    {"resets_x": 1},
    {"complement": "Add"},
    {"one": 1.001},
    {"keeps_by_r": 1},
]


def lstm(**options):
    return 2, lambda g, h, c, x: lstm_step(g, x, h, c, 4, 5, **options)


def gru(**options):
    return 1, lambda g, h, x: [gru_step(g, x, h, 4, 5, **options)]


def in_a_scan(count, step, **attributes):
    g = Graph()
    states = [g.input(f"s{i}", g.random(3, 5)) for i in range(count)]

    def body(b, *values):
        new = step(b, *values)
        return *new, new[0]

    return check_rewrite(
        g.model(*g.scan(body, states, [g.input("x", g.random(7, 3, 4))], **attributes)), g.feeds
    )


def flat(count, step):
    g = Graph()
    results = step(
        g, *(g.input(f"s{i}", g.random(3, 5)) for i in range(count)), g.input("x", g.random(3, 4))
    )
    return check_rewrite(
        g.model(*results),
        g.feeds,
        g.feeds | {"s0": g.random(1, 5)},
        g.feeds | {"x": g.random(1, 4)},
    )


@pytest.mark.parametrize("order", ["".join(p) for p in itertools.permutations("ifco")])
def test_an_lstm_in_any_gate_order(order):
    assert in_a_scan(*lstm(order=order)) == ["LSTMSequence"]
    assert flat(*lstm(order=order)) == ["LSTMCell"]


@pytest.mark.parametrize("after", [True, False])
def test_a_gru_of_either_form(after):
    assert in_a_scan(*gru(after=after)) == ["GRUSequence"]
    assert flat(*gru(after=after)) == ["GRUCell"]


@pytest.mark.parametrize(
    "cell",
    [*(lstm(**m) for m in LSTM_MISSES), *(gru(after=a, **m) for m in GRU_MISSES for a in (0, 1))],
)
def test_a_near_miss_is_no_cell(cell):
    assert in_a_scan(*cell) == ["TensorIterator"]
    assert not [op for op in flat(*cell) if op.endswith("Cell")] or cell[0] == 2


@pytest.mark.parametrize("miss", [m for m in LSTM_MISSES if "keeps_h" not in m])
def test_a_flat_near_miss_of_an_lstm(miss):
    assert "LSTMCell" not in flat(*lstm(**miss))


def joint(g, x, h, width):
    return g.Add(g.MatMul(g.Concat(x, h, axis=1), g.weights(9, width)), g.weights(width))


def coupled_peephole_lstm(g, h, c, x):
    gates = joint(g, x, h, 15)
    i, n, o = (g.Slice(gates, [5 * k], [5 * k + 5], [1]) for k in range(3))
    i = g.Sigmoid(g.Add(i, g.Mul(c, g.weights(5))))
    c = g.Add(c, g.Mul(i, g.Sub(g.Softsign(n), c)))
    return g.Mul(g.Relu(c), g.Sigmoid(g.Sum(o, g.Mul(g.weights(1, 5), c), 1.0))), c


def turned_gru(g, h, x):
    z, r = g.Split(g.Sigmoid(joint(g, x, h, 10)), axis=1, outputs=2)
    return [g.Add(h, g.Mul(g.Sub(g.Tanh(joint(g, x, g.Mul(h, r), 5)), h), z))]


def scaled_rnn(g, h, x):
    return [
        g.LeakyRelu(
            g.Sub(
                g.Div(joint(g, x, h, 5), 3.0), g.Gemm(h, g.weights(5, 5), 0.5, alpha=0.25, beta=2.0)
            ),
            alpha=0.3,
        )
    ]


@pytest.mark.parametrize(
    ("cell", "op"),
    [((2, coupled_peephole_lstm), "LSTM"), ((1, turned_gru), "GRU"), ((1, scaled_rnn), "RNN")],
)
@pytest.mark.parametrize("backwards", list(itertools.product([0, 1], repeat=2)))
def test_other_spellings(cell, op, backwards):
    directions = {"scan_input_directions": backwards[:1], "scan_output_directions": backwards[1:]}
    assert in_a_scan(*cell, **directions) == [f"{op}Sequence"]


def masked(form):
    g = Graph()
    x, mask = (
        g.input("x", g.random(7, 3, 4), [7, 3, 4]),
        g.input("mask", g.rng.random((7, 3)) < 0.6, [7, 3]),
    )

    def body(b, h, previous, x, live):
        live, new = b.Unsqueeze(live, [1]), gru_step(b, x, h, 4, 5)
        held = b.Add(b.Mul(b.Cast(live, to=1), new), b.Mul(h, b.Cast(b.Not(live), to=1)))
        y = {
            "state": held,
            "zero": b.Where(live, new, 0.0),
            "previous": b.Where(live, new, previous),
            "other": b.Where(live, new, 1.0),
        }
        return held, y["previous"], y[form]

    h, _, y = g.scan(body, [g.random(3, 5), np.zeros((3, 5), np.float32)], [x, mask])
    return g, g.model(h, y)


@pytest.mark.parametrize("form", ["state", "zero", "previous"])
def test_a_mask_skips_its_steps(form):
    g, model = masked(form)
    assert check_rewrite(model, g.feeds) == ["GRUSequence"]
    session = enabled(rewrite(model))
    spoiled = np.where(g.feeds["mask"][..., None], g.feeds["x"], np.float32("nan"))
    assert_close(session.run(None, g.feeds | {"x": spoiled}), session.run(None, g.feeds))


def test_another_masked_output_is_compiled():
    g, model = masked("other")
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]


@pytest.mark.parametrize("join", ["Concat", "Add"])
def test_opposite_loops_become_one_op(join):
    g = Graph()
    x = g.input("x", g.random(7, 3, 4), [None, 3, 4])
    results = [
        g.scan(
            lambda b, h, x: [gru_step(b, x, h, 4, 5)] * 2,
            [g.random(3, 5)],
            [x],
            scan_input_directions=[d],
            scan_output_directions=[d],
        )
        for d in (0, 1)
    ]
    y = getattr(g, join)(results[0][1], results[1][1], **({"axis": -1} if join == "Concat" else {}))
    assert check_rewrite(g.model(y, results[1][0]), g.feeds).count("GRUSequence") == 1


def test_a_loop_that_starts_from_the_others_result_is_not_merged():
    g = Graph()
    x, h = g.input("x", g.random(7, 3, 4), [None, 3, 4]), g.random(3, 5)
    for d in (0, 1):
        (h,) = g.scan(
            lambda b, h, x: [gru_step(b, x, h, 4, 5)],
            [h],
            [x],
            stacked=0,
            scan_input_directions=[d],
        )
    assert check_rewrite(g.model(h), g.feeds) == ["GRUSequence"] * 2


def unrolled(order, step, spoiled_step=None, wanted=()):
    g = Graph()
    x, h, ys = g.input("x", g.random(8, 3, 4), [8, None, 4]), g.input("h", g.random(3, 5)), {}
    for t in order:
        g.rng = np.random.default_rng(1 if t == spoiled_step else 0)  # equal weights, but copies
        h = step(g, h, g.Gather(x, t))[0]
        ys[t] = g.Unsqueeze(h, [1])
    joined = [] if wanted is None else [g.Concat(*(ys[t] for t in sorted(ys)), axis=1)]
    return check_rewrite(g.model(h, *joined, *(ys[t] for t in wanted or ())), g.feeds)


@pytest.mark.parametrize("order", [range(8), range(7, -1, -1)])
@pytest.mark.parametrize("wanted", [(), None])
@pytest.mark.parametrize(
    ("cell", "op"),
    [(gru(), "GRUSequence"), (gru(resets_x=1), "TensorIterator"), ((1, scaled_rnn), "RNNSequence")],
)
def test_an_unrolled_chain(order, wanted, cell, op):
    assert unrolled(order, cell[1], wanted=wanted) == [op]


@pytest.mark.parametrize(
    "options",
    [
        {"order": range(1, 6)},
        {"spoiled_step": 2},
        {"spoiled_step": 7},
        {"wanted": (0, 4, 7)},
        {"order": [0, 1, 3, 4, 5, 6]},
    ],
)
def test_a_chain_that_is_not_whole(options):
    assert "Sigmoid" not in unrolled(**{"order": range(8), "step": gru()[1], **options})


@pytest.mark.parametrize(
    ("first", "prepare"),
    [
        ((4,), lambda g, h: h),
        ((1, 4), lambda g, h: g.Reshape(g.Reshape(h, [-1, 2, 2]), [-1, 4])),
        ((1, 4), lambda g, h: g.ReduceSum(g.Expand(h, [3, 4]), [0])),
        ((5, 4), lambda g, h: g.ReduceSum(g.Slice(h, [0], [3], [0]), [0])),
    ],
)
def test_a_chain_whose_first_state_has_another_shape(first, prepare):
    g = Graph()
    x, h = g.input("x", g.random(6, 3, 4), [6, 3, 4]), g.input("h", g.random(*first), list(first))
    w, r = g.weights(4, 4), g.weights(4, 4)
    for t in range(6):
        h = g.Tanh(g.Add(g.MatMul(g.Gather(x, t), w), g.MatMul(prepare(g, h), r)))
    check_rewrite(g.model(h), g.feeds)
    (first_step,) = compile_model(g.model(h)).compiled
    assert first_step.ops["Tanh"] == 1


@pytest.mark.parametrize("state_first", [False, True])
def test_the_state_is_told_from_an_input_of_its_width(state_first):
    g = Graph()
    h, c = g.input("h", g.random(2, 8)), g.input("c", g.random(2, 8))
    x = g.Sin(g.input("x", g.random(2, 8)))
    model = g.model(*lstm_step(g, *((h, x) if state_first else (x, h)), c, 8, 8))
    check_rewrite(model, g.feeds)
    metadata = {entry.key: entry.value for entry in rewrite(model).metadata_props}
    assert read_pairs(metadata).keys() == {"h", "c"}


@pytest.mark.parametrize("state_first", [False, True])
@pytest.mark.parametrize("order", ["xhc", "xch", "chx"])
def test_the_state_is_told_from_a_model_input_of_its_width(order, state_first):
    g = Graph()
    for name in order:
        g.input(name, g.random(2, 8))
    model = g.model(*lstm_step(g, *("hx" if state_first else "xh"), "c", 8, 8))
    check_rewrite(model, g.feeds)
    metadata = {entry.key: entry.value for entry in rewrite(model).metadata_props}
    assert read_pairs(metadata).keys() == {"h", "c"}


def test_a_given_pair_displaces_the_recorded_one_of_its_output():
    g = Graph()
    x, h, c = (g.input(name, g.random(2, 8)) for name in "xhc")
    model = g.model(*lstm_step(g, x, h, c, 8, 8))
    for output in model.graph.output:
        output.type.CopyFrom(model.graph.input[0].type)
    repeated = over_frames(model, {model.graph.output[0].name: "x"})
    metadata = {entry.key: entry.value for entry in repeated.metadata_props}
    assert read_pairs(metadata).keys() == {"x", "c"}
