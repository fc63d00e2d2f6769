"""Loops that exit or branch on the data, carry integers, nest, or have nothing to bound them."""

import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, branch, check_rewrite, gru_step, ops_in
from helpers import assert_close, enabled
from loop_checks import BOOL, FLOAT, FOREVER, INT, declined, lifted, smooth, start
from ort_recurrent.compiler.graph.model_files import nodes_in

STOPS = (0, 3, 5, 99)  # of six steps: the first, one between, the last and never


def list_parameter(b, dtype=FLOAT):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    name = b.parameter()
    b.inputs[-1] = onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    return name


def list_loop(g, step, count, states, seeds, dtype=FLOAT, types=None):
    """A loop whose last carried value is a list."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if not isinstance(seeds, str):
        seeds = g.SequenceConstruct(*seeds) if seeds else g.SequenceEmpty(dtype=kind)
    b = Graph(3)
    i, _ = b.parameter(INT, []), b.parameter(bool, [])
    carried = [*map(b.parameter, types or [FLOAT] * len(states)), list_parameter(b, dtype)]
    body = b.body(*step(b, i, *carried))
    return g.Loop(count, True, *states, seeds, body=body, outputs=len(carried), name="loop")


def stoppable():
    """The loop may go on while `going(b, i)`, which the data decide."""
    g, x, h = start()
    flags = g.input("flags", np.ones(6, FLOAT), [None])
    feeds = [g.feeds | {"flags": (np.arange(6) != stop).astype(FLOAT)} for stop in STOPS]
    return g, x, h, lambda b, i: b.Greater(b.Gather(flags, i), 0.5), feeds


def in_batches(model, *feed_sets):
    ops = check_rewrite(model, *feed_sets)
    assert ops.count("Loop") == 1
    assert all(each.becomes for each in ort_recurrent.explain(model)), ort_recurrent.explain(model)
    return ops


@pytest.mark.parametrize("count", ["length", "constant", "input", "none"])
def test_an_exit_under_any_trip_count(count):
    g, x, h, going, feeds = stoppable()
    given = {"length": g.length(x), "constant": 6, "input": g.input("n", 6), "none": ""}[count]

    def step(b, i, h, total):
        h = smooth(b, h, b.Gather(x, i))
        return going(b, i), h, b.Add(total, b.Mul(i, i)), h, i

    model = g.model(*g.loop(step, given, [h, 1 << 40], 2, types=[FLOAT, INT]))
    feeds = [each | {"n": np.array(6)} for each in feeds]
    lifted(model, *feeds[: 3 if count == "none" else 4])


def test_steps_after_the_exit_cannot_fail():
    g, x, h, going, feeds = stoppable()

    def step(b, i, h):
        entry = b.Gather(x, b.Add(b.Mul(i, 2), 1))
        return going(b, i), smooth(b, h, entry), b.Div(12, b.Sub(1, i))

    model = g.model(*g.loop(step, 50, [h]))
    lifted(model, feeds[0])
    with pytest.raises(Exception, match="zero"):
        ort_recurrent.InferenceSession(model).run(None, feeds[1])


@pytest.mark.parametrize("enters", [False, True])
def test_an_entry_on_the_data(enters):
    g, x, h, going, feeds = stoppable()
    entry = g.input("enters", np.array(enters))
    results = g.loop(lambda b, i, h: (going(b, i), b.Cos(h)), g.length(x), [h], 0, entry)
    lifted(g.model(*results), *(each | {"enters": np.array(enters)} for each in feeds))


@pytest.mark.parametrize("spelling", ["and", "short circuit", "break", "not or"])
def test_a_counter_in_the_exit_is_a_bound(spelling):
    g, _, h, going, feeds = stoppable()

    def step(b, i, h, t):
        t, data = b.Add(t, 1), going(b, b.Min(i, 5))
        within, past = b.Less(t, 6), b.GreaterOrEqual(t, 6)
        goes_on = {
            "and": b.And(data, within),
            "short circuit": branch(b, within, lambda c: [data], lambda c: [False])[0],
            "break": branch(b, past, lambda c: [False], lambda c: [data])[0],
            "not or": b.Not(b.Or(past, b.Not(data))),
        }[spelling]
        return goes_on, b.Cos(h), t, h

    lifted(g.model(*g.loop(step, FOREVER, [h, 0], types=[FLOAT, INT])), *feeds)


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("front", [False, True])
@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (0, 1), (1, 0), (2, 1)])
def test_a_list_that_an_exit_cuts_short(seeded, front, axis, new_axis):
    g, x, h, going, feeds = stoppable()

    def step(b, i, h, ys):
        h = smooth(b, h, b.Gather(x, i))
        return going(b, i), h, b.SequenceInsert(ys, h, *[0] * front)

    _, ys = list_loop(g, step, g.length(x), [h], [h, g.Neg(h)] * seeded)
    lifted(g.model(g.ConcatFromSequence(ys, axis=axis, new_axis=new_axis)), *feeds)


@pytest.mark.parametrize("index", ["step", "backwards", "ahead"])
def test_a_buffer_keeps_what_an_exit_leaves_unwritten(index):
    g, x, h, going, feeds = stoppable()

    def step(b, i, h, y):
        h = smooth(b, h, b.Gather(x, i))
        place = {"step": i, "backwards": b.Sub(-1, i), "ahead": b.Add(i, 2)}[index]
        return going(b, i), h, b.ScatterND(y, b.Reshape(place, [1, 1]), b.Unsqueeze(h, [0]))

    model = g.model(*g.loop(step, g.length(x), [h, g.Concat(x, x, axis=0)], 0))
    lifted(model, *feeds, feeds[0] | {"x": g.random(0, 2, 3)})


@pytest.mark.parametrize(
    ("shape", "depth", "dtype"), [((6,), 1, INT), ((6, 2, 3), 1, FLOAT), ((6, 6, 2), 2, INT)]
)
def test_a_buffer_that_is_written_where_the_data_say(shape, depth, dtype):
    g = Graph()
    places = g.input("places", g.rng.integers(-6, 6, (20, depth)))
    y = g.input("y", (g.random(*shape) * 99).astype(dtype), list(shape))

    def step(b, i, y):
        total = b.Add(b.ReduceMax(y, axes=list(range(depth)), keepdims=0), dtype(1))
        return True, b.ScatterND(y, b.Gather(places, i), total)

    model = g.model(*g.loop(step, g.length(places), [y], 0, types=[dtype]))
    lifted(model, g.feeds)
    with pytest.raises(Exception, match="out of range"):
        ort_recurrent.InferenceSession(model).run(
            None, g.feeds | {"places": np.full((2, depth), 6)}
        )


def test_a_buffer_that_may_be_large_and_is_read_again_stays():
    g, x, _ = start()

    def step(b, i, y):
        return True, b.ScatterND(y, b.Reshape(i, [1]), b.Cos(b.Gather(y, b.Sub(i, 1))))

    declined(g.model(*g.loop(step, g.length(x), [x], 0)), g.feeds, "may be large")


def test_a_greedy_decoder_with_a_batch_that_finishes():
    g = Graph()
    h, end = g.input("h", g.random(3, 8, scale=2), [3, 8]), g.input("end", np.array([0]))

    def step(b, i, h, word, done):
        h = gru_step(b, b.Gather(b.weights(7, 5), word), h, 5, 8)
        word = b.Where(done, end, b.ArgMax(b.MatMul(h, b.weights(8, 7)), axis=1, keepdims=0))
        done = b.Or(done, b.Equal(word, end))
        return b.Less(b.ReduceSum(b.Cast(done, to=6), keepdims=0), np.int32(3)), h, word, done, word

    states = [h, np.arange(3), np.zeros(3, bool)]
    model = g.model(*g.loop(step, 30, states, types=[FLOAT, INT, BOOL]))
    ops = lifted(model, *(g.feeds | {"end": np.array([k])} for k in range(7)))
    assert set(ops) == {"TypedTensorIterator"}


@pytest.mark.parametrize("cheap", [False, True])
def test_a_branch_on_the_data(cheap):
    g = Graph()
    ids, h = g.input("ids", np.array([1, 9, 0, 3, 7]), [None]), g.input("h", g.random(1, 4), [1, 4])

    def step(b, h, word):
        def known(c):  # the Gather fails for the words that the other side takes
            return [c.Neg(h) if cheap else gru_step(c, c.Gather(c.weights(4, 1, 3), word), h, 3, 4)]

        return branch(b, b.Less(word, 4), known, lambda c: [c.Sin(h)]) * 2

    model = g.model(*g.scan(step, [h], [ids]))
    assert lifted(model, g.feeds) == ["TensorIterator"]
    (node,) = (n for n in ort_recurrent.rewrite(model).graph.node if n.domain)
    (names,) = (a.strings for a in node.attribute if a.name == "instructions")
    assert (b"Choose" in names, b"GRUCell" in names) == (not cheap, not cheap)


def test_a_branch_that_is_never_taken_need_not_fit():
    g, x, _ = start()
    h, other = g.input("s", g.random(3), [3]), g.input("other", g.random(0, 3))

    def step(b, h, x):
        is_huge = b.Greater(b.ReduceSum(x, keepdims=0), 99.0)
        return branch(b, is_huge, lambda c: [c.Gather(other, 0)], lambda c: [c.Cos(h)]) * 2

    lifted(g.model(*g.scan(step, [h], [x])), g.feeds)


def test_branches_that_differ_in_shape_stay():
    g, x, h = start()

    def step(b, i, h):
        is_positive = b.Greater(b.ReduceSum(h, keepdims=0), 0.0)
        return True, *branch(b, is_positive, lambda c: [c.Gather(x, i)], lambda c: [c.Cos(h)])

    declined(g.model(*g.loop(step, g.length(x), [h], 0)), g.feeds, "may differ in shape")


@pytest.mark.parametrize("test", ["t == 0", "t != 0", "t > 0", "t < 1"])
def test_a_first_step_of_its_own(test):
    g, x, h = start()

    def step(b, i, h):
        entry, is_first = b.Gather(x, i), b.Equal(i, 0)
        condition = {"t == 0": is_first, "t != 0": b.Not(is_first), "t > 0": b.Greater(i, 0)}
        sides = lambda c: [c.Cos(entry)], lambda c: [gru_step(c, entry, h, 3, 3)]
        return True, *branch(b, condition.get(test, b.Less(i, 1)), *sides) * 2

    model = g.model(*g.loop(step, g.length(x), [h]))
    feeds = [g.feeds | {"x": g.random(steps, 2, 3)} for steps in (1, 2, 150)]
    assert lifted(model, *feeds) == ["TensorIterator"]
    for each in (model, ort_recurrent.rewrite(model)):
        with pytest.raises(ValueError, match="cannot be streamed"):
            ort_recurrent.make_streamable(each)


def test_a_first_step_instruction_keeps_a_program_from_streaming():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ort_recurrent" : 1]>
        sums (float[T, 2] x) => (float[T, 2] y) <bool starts = {1}, float[2] h = {0, 0}> {
            y = ort_recurrent.TensorIterator <
                instructions = ["FirstStep", "Add", "Choose"], input_types = [1, 1, 9],
                operands = [1, 2, 2, 0, 1, 3, 3, 0, 4], integers = [0, 0, 0],
                floats = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0], sliced_inputs = [0, 0, 0, -1, 1, 1, 0],
                back_edges = [1, 5], concatenated_outputs = [0, 5, 0, 1, 1]
            > (x, h, starts)
        }""")
    with pytest.raises(ValueError, match="its first step differs"):
        ort_recurrent.make_streamable(model)


def test_only_the_first_batch_of_an_unbounded_loop_has_the_first_step():
    g = Graph()
    count, h = g.input("count", np.array(2500), []), g.input("h", g.random(3), [3])

    def step(b, i, h):
        sides = lambda c: [c.Add(h, 1000.0)], lambda c: [c.Add(h, 1.0)]
        return True, *branch(b, b.Equal(i, 0), *sides)

    model = g.model(*g.loop(step, count, [h], 0))
    assert "TensorIterator" in check_rewrite(model, g.feeds, g.feeds | {"count": np.array(1)})
    programs = [node for node in nodes_in(ort_recurrent.rewrite(model)) if node.domain]
    assert b"FirstStep" in programs[0].SerializeToString()


def test_a_loop_with_an_exit_cannot_be_streamed():
    g, x, h = start()

    def step(b, i, h):
        return b.Less(b.ReduceSum(h, keepdims=0), 0.5), *[smooth(b, h, b.Gather(x, i))] * 2

    with pytest.raises(ValueError, match="its exit depends on the data"):
        ort_recurrent.make_streamable(g.model(*g.loop(step, g.length(x), [h])))


def test_a_scan_with_a_counter():
    g, x, h = start()
    b = Graph()
    s, t, entry = b.parameter(), b.parameter(np.int32), b.parameter()
    y = b.Add(smooth(b, s, entry), b.Cast(t, to=1))
    body = b.body(y, b.Add(t, np.int32(1)), y)
    lifted(g.model(*g.Scan(h, np.int32(0), x, body=body, num_scan_inputs=1, outputs=3)), g.feeds)


def test_a_state_that_is_declared_as_a_scalar():
    g, x, _ = start()
    s = g.input("s", FLOAT(0.5))
    model = g.model(
        *g.scan(lambda b, s, x: [smooth(b, s, b.ReduceSum(x, keepdims=0))] * 2, [s], [x])
    )
    lifted(model, g.feeds)
    g = Graph()
    s = g.input("s", FLOAT(0.5))
    looped = g.loop(lambda b, i, s: (True, *[b.Cos(s)] * 2), 3, [s])
    lifted(g.model(*looped), g.feeds, g.feeds | {"s": g.random(2, 5)})


LOOKUPS = {
    "ArgMax": lambda b, x, k: b.ArgMax(x, axis=0),
    "ArgMin last": lambda b, x, k: b.ArgMin(x, axis=-1, keepdims=0, select_last_index=1),
    "ArgMax of integers": lambda b, x, k: b.ArgMax(b.Cast(k, to=6), axis=1),
    "TopK values": lambda b, x, k: b.TopK(x, [1], outputs=2)[0],
    "TopK least": lambda b, x, k: b.TopK(x, [1], axis=0, largest=0, outputs=2)[1],
    "GatherElements": lambda b, x, k: b.GatherElements(x, b.Mod(k, 3, fmod=1), axis=1),
    "OneHot": lambda b, x, k: b.OneHot(k, 3, [0.5, 2.0]),
    "OneHot first": lambda b, x, k: b.OneHot(k, [4], [7, -1], axis=0),
    "CumSum": lambda b, x, k: b.CumSum(x, 1),
    "CumSum exclusive": lambda b, x, k: b.CumSum(k, -1, exclusive=1),
    "CumSum backwards": lambda b, x, k: b.CumSum(x, 0, exclusive=1, reverse=1),
    "any": lambda b, x, k: b.ReduceMax(b.Greater(k, 3), [1]),
    "all": lambda b, x, k: b.ReduceMin(b.Greater(k, -4), [1]),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_searches_and_lookups(name):
    g = Graph()
    k = g.input("k", g.rng.integers(-5, 6, (9, 2, 3)))
    x = g.input("x", g.rng.integers(0, 2, (9, 2, 3)).astype(FLOAT))  # with many ties
    results = g.scan(lambda b, x, k: [LOOKUPS[name](b, x, k)], [], [x, k])
    lifted(g.model(*results, opset=20), g.feeds)


@pytest.mark.parametrize("inner", ["counted", "exit", "by the outer step", "stacked"])
def test_loops_inside_loops(inner):
    g = Graph()
    x, h = g.input("x", g.random(7, 3)), g.input("h", g.random(3))

    def outer(b, i, h):
        entry = b.Gather(x, i)

        def step(c, j, h, best, seen):
            h = c.Sin(c.Add(c.MatMul(h, c.weights(3, 3)), c.Add(entry, c.Gather(x, j))))
            choice = c.ArgMax(h, keepdims=0)
            goes_on = c.Greater(choice, 0) if inner == "exit" else True
            return goes_on, h, c.Add(best, choice), c.Xor(seen, c.Greater(choice, 1)), h

        count = i if inner == "by the outer step" else 4
        h, best, seen, every = b.loop(step, count, [h, 0, False], types=[FLOAT, INT, BOOL])
        return True, b.ReduceSum(every, [0], keepdims=0) if inner == "stacked" else h, best, seen

    model = g.model(*g.loop(outer, g.length(x), [h], 2))
    assert lifted(model, g.feeds).count("TypedTensorIterator") == 1


def endless(step, stacked=0, width=8):
    g = Graph()
    n, h = g.input("n", 5), g.input("h", g.random(2, width))
    return g, g.model(*g.loop(step, n, [h], stacked))


@pytest.mark.parametrize("exit_at", [None, 0, 1023, 1024, 2500])
def test_batches_join_up(exit_at):
    def step(b, i, h):
        goes_on = True if exit_at is None else b.Not(b.Equal(i, exit_at))
        return goes_on, b.Cos(h), b.Add(h, b.Cast(b.Mod(i, 3), to=1)), i

    g, model = endless(step, 2)
    in_batches(model, *(g.feeds | {"n": np.array(n)} for n in (1, 1024, 1025, 3000)))
    h, ys, numbers = enabled(ort_recurrent.rewrite(model)).run(None, g.feeds | {"n": np.array(-1)})
    assert (h == g.feeds["h"]).all() and ys.shape == (0, 2, 8) and numbers.shape == (0,)


def test_a_loop_that_runs_until_it_converges():
    g, _, h = start()

    def step(b, i, h):
        return b.Greater(b.ReduceMax(b.Abs(b.Sub(b.Cos(h), h)), keepdims=0), 1e-2), b.Cos(h)

    assert in_batches(g.model(*g.loop(step, "", [h], 0)), g.feeds) == [
        "Loop",
        "TypedTensorIterator",
    ]


def test_a_loop_around_an_unbounded_one_stays():
    g, x, h = start()
    n = g.input("n", 3)

    def outer(b, i, h):
        entry = b.Gather(x, i)
        return True, *b.loop(lambda c, j, h: (True, smooth(c, h, entry)), n, [h], 0)

    model = g.model(*g.loop(outer, g.length(x), [h], 0))
    assert "Add" not in check_rewrite(model, g.feeds)
    assert "nothing bounds" in ort_recurrent.explain(model)[-1].reason


def test_a_loop_that_never_ends_can_be_terminated():
    g, model = endless(lambda b, i, h: (True, b.Tanh(b.MatMul(h, b.weights(8, 8)))))
    assert "Tanh" not in ops_in(ort_recurrent.rewrite(model))
    session, options = ort_recurrent.InferenceSession(model), ort.RunOptions()
    threading.Timer(0.05, lambda: setattr(options, "terminate", True)).start()
    with pytest.raises(Exception, match=r"(?i)terminate"):
        session.run(None, g.feeds | {"n": np.array(FOREVER)}, options)


MEASURE = """
import resource, sys, numpy as np, ort_recurrent
session = ort_recurrent.InferenceSession(sys.argv[1])
for steps in (10, 20_000_000):
    session.run(None, {"n": np.array(steps), "h": np.ones((1, 8), np.float32)})
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in kilobytes on Linux")
def test_steps_that_leave_no_output_take_no_memory(tmp_path):
    onnx.save(endless(lambda b, i, h: (True, b.Neg(h)))[1], tmp_path / "model.onnx")
    peaks = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "model.onnx"])
    few, many = map(int, peaks.split())
    assert many - few < 20_000


def test_a_list_that_reads_its_last_entry_and_its_length():
    g, x, h, going, feeds = stoppable()

    def step(b, i, ys):
        ys = b.SequenceInsert(ys, smooth(b, b.SequenceAt(ys, -1), b.Gather(x, i)))
        return b.And(going(b, i), b.Less(b.SequenceLength(ys), 7)), ys

    (ys,) = list_loop(g, step, FOREVER, [], [h])
    lifted(g.model(g.ConcatFromSequence(ys, axis=0, new_axis=1)), *feeds)


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (0, 1), (-1, 0), (1, 1), (-1, 1)])
def test_a_list_that_only_some_steps_append_to(seeded, axis, new_axis):
    g = Graph()
    scores = g.input("scores", g.random(40, 3))

    def step(b, i, previous, words):
        word = b.ArgMax(b.Gather(scores, i))
        is_new = b.And(b.Greater(word, 0), b.Not(b.Equal(word, previous)))
        entry = b.Add(word, np.arange(6).reshape(2, 3))
        appended = branch(b, is_new, lambda c: [c.SequenceInsert(words, entry)], lambda c: [words])
        return True, word, *appended

    seeds = [np.full((2, 3), 9)] * seeded
    _, words = list_loop(g, step, g.length(scores), [[0]], seeds, INT, [INT])
    model = g.model(g.ConcatFromSequence(words, axis=axis, new_axis=new_axis))
    lifted(model, g.feeds, {"scores": g.random(300, 3)})


@pytest.mark.parametrize("counts", ["every step", "only words"])
def test_a_transducer_with_several_words_a_frame(counts):
    g = Graph()
    x, h = g.input("x", g.random(30, 4, scale=1)), g.input("h", g.random(1, 4), [1, 4])

    def frame(b, t, h, words):
        heard = b.Gather(x, t)

        def symbol(c, _, h, n, words):
            word = c.ArgMax(c.MatMul(c.Add(heard, h), c.weights(4, 3)), axis=1, keepdims=0)

            def emit(d):
                state = gru_step(d, d.Gather(d.weights(3, 5), word), h, 5, 4)
                return [True, state, d.Add(n, 1), d.SequenceInsert(words, word)]

            is_blank = c.Equal(c.Gather(word, 0), 0)
            goes_on, new_h, new_n, longer = branch(
                c, is_blank, lambda d: [False, h, n, words], emit
            )
            new_n = c.Add(n, 1) if counts == "every step" else new_n
            return c.And(goes_on, c.Less(new_n, 3)), new_h, new_n, longer

        h, _, words = list_loop(b, symbol, FOREVER, [h, 0], words, INT, [FLOAT, INT])
        return True, h, words

    h, words = list_loop(g, frame, g.length(x), [h], [], INT)
    model = g.model(h, g.ConcatFromSequence(words, axis=0))
    lifted(model, g.feeds, g.feeds | {"x": g.random(100, 4, scale=1)})


def test_an_unknown_rank_is_blamed_on_its_cause():
    g, x, h = start()
    gain = g.input("gain", FLOAT(2))

    def step(b, i, h):
        return True, b.MatMul(b.Mul(b.Add(h, b.Gather(x, i)), gain), b.weights(3, 3))

    declined(g.model(*g.loop(step, g.length(x), [h], 0)), g.feeds, "the input 'gain' have any")


def test_an_op_without_a_rule_is_blamed_and_not_the_state():
    g, x, h = start()

    def step(b, i, h):
        return True, b.Add(h, b.Det(b.MatMul(h, b.Transpose(b.Gather(x, i))), name="odd"))

    declined(g.model(*g.loop(step, g.length(x), [h], 0)), g.feeds, "Det node 'odd'")


def test_a_list_that_cannot_be_masked_is_blamed():
    g, x, _ = start()

    def step(b, i, ys):
        entry, is_odd = b.Gather(x, i), b.Equal(b.Mod(i, 2), 1)
        return True, *branch(b, is_odd, lambda c: [c.SequenceInsert(ys, entry)], lambda c: [ys])

    (ys,) = list_loop(g, step, g.length(x), [], [])
    declined(g.model(g.ConcatFromSequence(ys, axis=0)), g.feeds, "tensors may differ in shape")


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin last", "TopK values", "TopK least"])
def test_searches_rank_nan_as_stock_does(name):
    g = Graph()
    x = g.input("x", g.rng.choice(FLOAT([0, 1, np.nan, np.inf, -np.inf]), (200, 3, 3)))
    lifted(g.model(*g.scan(lambda b, x: [LOOKUPS[name](b, x, None)], [], [x])), g.feeds)


@pytest.mark.parametrize(("opset", "compiles"), [(11, False), (13, True)])
def test_batches_stack_results_from_opset_13(opset, compiles):
    g = Graph()
    n, h = g.input("n", 1500), g.input("h", g.random(2, 3))
    model = g.model(*g.loop(lambda b, i, h: (True, b.Cos(h), h), n, [h]), opset=opset)
    assert ("Cos" not in check_rewrite(model, g.feeds)) == compiles


def test_the_layers_after_batches_are_compiled():
    g = Graph()
    n, h = g.input("n", 5), g.input("h", g.random(2, 3), [2, 3])
    _, ys = g.loop(lambda b, i, h: (True, b.Cos(h), h), n, [h])
    assert "Tanh" not in in_batches(
        g.model(g.Tanh(g.Softmax(g.Sin(g.Exp(g.Neg(g.Abs(ys))))))), g.feeds
    )


@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_an_inner_loop_has_smaller_weights_too(weights):
    g = Graph()
    x, h = g.input("x", g.random(3, 16)), g.input("h", g.random(16))

    def outer(b, h, x):
        def step(c, j, h):
            return True, c.Sin(c.MatMul(h, c.random(16, 16, scale=0.1)))

        return b.loop(step, 3, [b.Add(h, x)], 0)

    model = g.model(*g.scan(outer, [h], [x], 0))
    small, full = (ort_recurrent.rewrite(model, weights=each) for each in (weights, None))
    matrices = [onnx.numpy_helper.to_array(t) for t in small.graph.initializer if len(t.dims) == 2]
    assert [each.dtype.name for each in matrices] == [weights]
    assert_close(enabled(small).run(None, g.feeds), enabled(full).run(None, g.feeds), 0.02)


@pytest.mark.parametrize("seeded", [False, True])
def test_a_walk_back_over_the_list_of_an_earlier_loop(seeded):
    g = Graph()
    scores = g.input("scores", g.random(9, 5))

    def forwards(b, i, best, pointers):
        moves = b.Add(b.Unsqueeze(best, [1]), b.weights(5, 5))
        best = b.Add(b.ReduceMax(moves, axes=[0], keepdims=0), b.Gather(scores, b.Add(i, 1)))
        return True, best, b.SequenceInsert(pointers, b.ArgMax(moves, keepdims=0))

    count, seeds = g.Sub(g.length(scores), 1), [np.arange(5)] * seeded
    best, pointers = list_loop(g, forwards, count, [g.Gather(scores, 0)], seeds, INT)
    g.nodes[-1].name = "forwards"
    last = g.ArgMax(best, keepdims=0)

    def backwards(b, i, tag, path):
        tag = b.Gather(b.SequenceAt(pointers, b.Sub(-1, i)), tag)
        return True, tag, b.SequenceInsert(path, tag, 0)

    _, path = list_loop(g, backwards, g.SequenceLength(pointers), [last], [last], INT, [INT])
    model = g.model(g.ConcatFromSequence(path, axis=0, new_axis=1))
    lifted(model, *({"scores": g.random(steps, 5)} for steps in (1, 2, 50)))


def test_an_inner_loop_whose_state_broadcasts():
    g = Graph()
    x, h = g.input("x", g.random(4, 3, 2, 5)), g.input("h", g.random(2, 5))

    def outer(b, i, total):
        row = b.Gather(x, i)
        (last,) = b.loop(
            lambda c, j, h: (True, smooth(c, h, c.Gather(row, j))), b.length(row), [h], 0
        )
        return True, b.Add(total, last), last

    model = g.model(*g.loop(outer, g.length(x), [h]))
    sizes = [(inner, rows) for inner in (0, 1, 3) for rows in (1, 2)]
    lifted(model, *({"x": g.random(4, n, 2, 5), "h": g.random(rows, 5)} for n, rows in sizes))


def test_an_inner_loop_that_takes_no_steps_cannot_fail():
    g = Graph()
    counts, h = g.input("counts", np.zeros(3, INT), [None]), g.input("h", g.random(3), [3])
    table = g.input("table", g.random(0, 3))

    def outer(b, i, h):
        count = b.Gather(counts, i)

        def step(c, j, h):
            return c.Less(j, 9), c.Add(h, c.Gather(table, 0))

        return True, b.Cos(b.loop(step, count, [h], 0)[0])

    model = g.model(*g.loop(outer, g.length(counts), [h], 0))
    lifted(model, g.feeds, g.feeds | {"table": g.random(2, 3), "counts": np.array([0, 2, 50])})
