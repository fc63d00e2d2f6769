"""Recurrences with no loop to show for them: unrolled decoders, and frames without a cell."""

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, lstm_step
from helpers import SHARED, check_case, needs_shared, rewritten


def decisions_of(model, op):
    return [each for each in ort_recurrent.explain(model) if each.op == op]


@needs_shared
def test_an_exported_decoder_with_attention():
    folder = SHARED / "open/loops/attention_ocr_unrolled"
    (decision,) = decisions_of(folder / "model.onnx", "unrolled chain")
    assert decision.becomes == "TensorIterator"
    assert decision.sizes["T"] >= 19
    check_case(folder, rewritten)


def greedy_decoder(g, steps, copies_weights=False, activation=lambda t: "Tanh", width=6):
    table, again, choose = g.random(9, width), g.random(width, width), g.random(width, 9)
    if not copies_weights:
        table, again, choose = map(g.name_of, (table, again, choose))
    h, token = g.input("h", g.random(3, width)), g.input("token", [0, 4, 8], [None])
    tokens = []
    for t in range(steps):
        h = getattr(g, activation(t))(g.Add(g.Gather(table, token), g.MatMul(h, again)))
        token = g.ArgMax(g.MatMul(h, choose), axis=1, keepdims=0)
        tokens.append(g.Unsqueeze(token, [1]))
    return g.model(g.Concat(*tokens, axis=1), h)


@pytest.mark.parametrize("steps", [4, 25])
@pytest.mark.parametrize("copies_weights", [False, True])
def test_steps_that_feed_on_their_own_choice(steps, copies_weights):
    g = Graph()
    model = greedy_decoder(g, steps, copies_weights)
    assert check_rewrite(model, g.feeds) == ["TypedTensorIterator"]
    (decision,) = ort_recurrent.explain(model)
    assert decision.sizes["T"] == steps


@pytest.mark.parametrize("odd_step", range(8))
def test_a_step_that_differs_is_kept_as_it_is(odd_step):
    g = Graph()
    model = greedy_decoder(g, 8, activation=lambda t: "Softsign" if t == odd_step else "Tanh")
    check_rewrite(model, g.feeds)
    assert decisions_of(model, "unrolled chain")


def test_steps_that_each_repeat_the_same_preparation():
    g = Graph()
    h, memory = g.input("h", g.random(1, 5), [1, 5]), g.input("memory", g.random(7, 5))
    query = g.weights(5, 5)
    for _ in range(6):
        h = g.MatMul(g.Softmax(g.MatMul(g.MatMul(h, query), g.Transpose(memory))), memory)
    model = g.model(h)
    assert check_rewrite(model, g.feeds).count("MatMul") == 0
    assert [each.sizes["T"] for each in ort_recurrent.explain(model)] == [6]


def test_a_matrix_that_each_step_uses_twice():
    g = Graph()
    h, matrix = g.input("h", g.random(2, 5)), g.weights(5, 5)
    for _ in range(6):
        h = g.Add(h, g.Sin(g.MatMul(g.Tanh(g.MatMul(h, matrix)), matrix)))
    assert check_rewrite(g.model(h), g.feeds) == ["TensorIterator"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"activation": lambda t: "Tan"}, "Tan node"), ({"width": 2100}, "so many weights")],
)
def test_a_decoder_that_stays_is_explained_once(changes, reason):
    model = greedy_decoder(Graph(), 5, **changes)
    (decision,) = decisions_of(model, "unrolled chain")
    assert reason in decision.reason


def test_weights_that_are_shared_side_by_side_are_no_recurrence():
    g = Graph()
    matrix = g.weights(5, 5)
    towers = [g.Tanh(g.MatMul(g.input(name, g.random(2, 5)), matrix)) for name in "abcd"]
    model = g.model(g.Sum(*towers))
    assert ort_recurrent.explain(model) == []
    assert ort_recurrent.rewrite(model) == model


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("widths", [(3, 4), (6, 6), (2, 6, 1)])
def test_a_cell_that_a_concat_feeds(kind, widths):
    g = Graph()
    x = g.Concat(*(g.input(f"x{i}", g.random(2, w)) for i, w in enumerate(widths)), axis=-1)
    h, c = (g.input(name, g.random(2, 6)) for name in "hc")
    if kind == "LSTM":
        model = g.model(*lstm_step(g, x, h, c, sum(widths), 6))
    else:
        model = g.model(gru_step(g, x, h, sum(widths), 6))
    check_rewrite(model, g.feeds)
    assert [each.becomes for each in ort_recurrent.explain(model)] == [f"{kind}Cell"]


@pytest.mark.parametrize("place", range(3))
def test_a_cell_whose_state_is_in_the_concat_too(place):
    g = Graph()
    pieces = [g.input("a", g.random(2, 3)), g.input("b", g.random(2, 4))]
    pieces.insert(place, g.input("h", g.random(2, 6)))
    gates = g.Gemm(g.Concat(*pieces, axis=1), g.weights(13, 24), g.weights(24))
    i, f, n, o = g.Split(gates, axis=1, outputs=4)
    c = g.Add(g.Mul(g.Sigmoid(f), g.input("c", g.random(2, 6))), g.Mul(g.Sigmoid(i), g.Tanh(n)))
    model = g.model(g.Mul(g.Sigmoid(o), g.Tanh(c)), c)
    check_rewrite(model, g.feeds)
    assert [each.becomes for each in ort_recurrent.explain(model)] == ["LSTMCell"]


def leaky_frame(g, width=6):
    x, s = g.input("x", g.random(2, 4)), g.input("s", g.random(2, width))
    return g.Add(g.Mul(s, 0.9), g.Sin(g.MatMul(x, g.weights(4, width))))


def test_a_frame_with_no_cell_is_one_node():
    g = Graph()
    s = leaky_frame(g)
    model = g.model(g.Softmax(g.MatMul(s, g.weights(6, 3))), s)
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]
    assert [str(each) for each in ort_recurrent.explain(model)] == [
        "carried state 's' becomes TensorIterator"
    ]


def test_a_state_that_only_its_name_gives_away():
    g = Graph()
    model = g.model(leaky_frame(g))
    assert ort_recurrent.explain(model) == []
    assert ort_recurrent.rewrite(model) == model
    model.graph.output[0].name = model.graph.node[-1].output[0] = "next_s"
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]


def attending_frame(g, declared, keeps_size):
    x, past = g.input("x", g.random(1, 4), [1, 4]), g.input("past", g.random(5, 4), declared)
    keys = g.Concat(past, g.MatMul(x, g.weights(4, 4)), axis=0)
    y = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(keys))), keys)
    return g.model(y, g.Slice(keys, [1], [np.iinfo(np.int64).max]) if keeps_size else keys)


@pytest.mark.parametrize("keeps_size", [False, True])
@pytest.mark.parametrize("declared", [[None, 4], [5, 4]])
def test_a_cache_that_grows_or_slides_is_compiled(declared, keeps_size):
    g = Graph()
    assert check_rewrite(attending_frame(g, declared, keeps_size), g.feeds) == ["TensorIterator"]


def test_a_large_frame_is_compiled():
    g = Graph()
    s = leaky_frame(g, 2100)
    model = g.model(g.MatMul(s, g.weights(2100, 2100)), s)
    assert check_rewrite(model, g.feeds, tolerance=1e-3) == ["TensorIterator"]


def test_steps_that_measure_their_own_values():
    g = Graph()
    h, matrix = g.input("h", g.random(2, 4), [2, 4]), g.weights(4, 8)
    for _ in range(6):
        both = g.MatMul(h, matrix)
        half = g.Div(g.Gather(g.Shape(both), [1]), 2)
        h = g.Mul(g.Tanh(g.Slice(both, [0], half, [1])), g.Cos(g.Slice(both, half, [8], [1])))
    assert check_rewrite(g.model(h), g.feeds) == ["TensorIterator"]
    assert [each.becomes for each in ort_recurrent.explain(g.model(h))] == ["TensorIterator"]


@pytest.mark.parametrize("index", [0, 4, -2, -5, -1, 5, -6])
def test_an_entry_that_is_sliced_out_by_the_data(index):
    def step(b, i):
        starts = b.Concat([0], b.Unsqueeze(i, [0]), axis=0)
        entry = b.Slice(table, starts, b.Add(starts, [2, 1]), [0, 1])
        return [b.Squeeze(entry, [1])]

    g = Graph()
    table = g.weights(3, 5)
    model = g.model(*g.scan(step, [], [g.input("indices", [1, index, 3], [None])]))
    if index in (0, 4, -2, -5):
        assert check_rewrite(model, g.feeds) == ["TensorIterator"]
    else:
        with pytest.raises(Exception, match="out of range"):
            rewritten(model).run(None, g.feeds)


@pytest.mark.parametrize("grows", [False, True])
def test_a_cell_and_a_cache_are_one_program(grows):
    g = Graph()
    x, h = (g.input(name, g.random(1, 8), [1, 8]) for name in "xh")
    past = g.input("past", g.random(3, 8), [None if grows else 3, 8])
    keys = g.Concat(past, g.MatMul(x, g.weights(8, 8)), axis=0)
    attended = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(keys))), keys)
    state = gru_step(g, attended, h, 8, 8)
    model = g.model(g.Tanh(state), state, keys if grows else g.Slice(keys, [1], [4], [0]))
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]
