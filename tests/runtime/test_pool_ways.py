"""Pools and streams over steps that are not one program, and what a reset costs."""

import copy
import logging

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import ops_in
from helpers import assert_same, rewritten, stock
from ort_recurrent import Stream, StreamPool
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.repetition.batch_proof import find_batch_axes
from ort_recurrent.compiler.repetition.by_ports import Repetition
from ort_recurrent.compiler.repetition.by_stages import repeated_stages
from ort_recurrent.runtime.streams import direct
from pool_models import around, image_cell, sampling, with_rate
from state_models import draw, parsed

INTEGERS = {"zero": [0], "one": [1], "flat": [-1], "whole": [-1, 8], "bands": [-1, 4], "i0": 0}
ROWS = "s = Shape(u)  n = Gather(s, zero)"
KEEPS_APART = {
    "softmax": "v = Softmax <axis = 1> (u)",
    "merged and split": "m = Reshape(u, bands)  t = Softmax <axis = 1> (m)  v = Reshape(t, whole)",
    "transposed": "m = Transpose(u)  t = CumSum(m, i0)  v = Transpose(t)",
    "filled": "s = Shape(u)  k = ConstantOfShape(s)  v = Add(u, k)",
    "expanded": "s = Shape(u)  k = Expand(row, s)  v = Add(u, k)",
    "sorted": "v, places = TopK <axis = 1> (u, eight)",
}
MIXES = {
    "softmax": "v = Softmax <axis = 0> (u)",
    "mean": "m = ReduceMean <axes = [0]> (u)  v = Sub(u, m)",
    "sums": "v = CumSum(u, i0)",
    "first row": "m = Gather(u, zero)  v = Add(u, m)",
    "reversed": "v = Slice(u, flat, lowest, zero, flat)",
    "reshaped across": "m = Transpose(u)  v = Reshape(m, whole)",
    "attention": "t = Transpose(u)  m = MatMul(u, t)  v = MatMul(m, u)",
    "size as data": f"{ROWS}  k = Cast <to = 1> (n)  v = Mul(u, k)",
    "size as index": f"{ROWS}  k = Mod(n, eight)  m = Gather <axis = 1> (u, k)  v = Add(u, m)",
    "position": "s = Shape(u)  n = Gather(s, i0)  r = Range(i0, n, i1)  k = Cast <to = 1> (r)"
    "  m = Unsqueeze(k, one)  v = Add(u, m)",
    "one scale": "q, k, z = DynamicQuantizeLinear(u)  v = DequantizeLinear(q, k, z)",
    "branch on size": f"""{ROWS}  big = Greater(n, one)
        v = If (big) <then_branch = p () => (float[N, 8] v1) {{ v1 = Neg(u) }},
                      else_branch = q () => (float[N, 8] v2) {{ v2 = Abs(u) }}>""",
    "no record": "m = Reshape(u, squares)  t = Det(m)  w = Reshape(t, pairs)"
    "  k = ReduceSum(w, one)  v = Add(u, k)",
}


def model_with(middle, rows="N"):
    more = {"eight": [8], "lowest": [-(2**62)], "i1": 1, "squares": [-1, 2, 2], "pairs": [-1, 2]}
    constants = INTEGERS | more | {"row": draw(1, 8)}
    return around(middle, rows, **{k: v for k, v in constants.items() if k in middle})


def check_against_stock(model, session, shapes, caplog, shared=None):
    """Step changing sets of callers, and return whether they all shared their runs."""
    reference, rng = stock(model), np.random.default_rng(0)
    names = [port.name for port in reference.get_outputs()]
    zeros = {"h": np.zeros(shapes["h"], np.float32)}
    pool = StreamPool(session, {"h_out": "h"}, initial=zeros)
    states = {pool.open(): zeros for _ in range(6)}
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        for count in (5, 5, 5, 1, 3, 6, 3, 1, 6):
            callers = rng.permutation(list(states))[:count].tolist()
            x = rng.normal(size=(count, *shapes["x"])).astype(np.float32)
            outputs = pool.step(callers, {"x": x} | (shared or {}))
            for row, caller in enumerate(callers):
                feeds = {"x": x[row]} | states[caller] | (shared or {})
                expected = dict(zip(names, reference.run(None, feeds), strict=True))
                states[caller] = {"h": expected.pop("h_out")}
                assert_same({name: rows[row] for name, rows in outputs.items()}, expected, 1e-4)
                assert_same(pool.state(caller), states[caller], 1e-4)
    return "one at a time" not in caplog.text


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("middle", KEEPS_APART.values(), ids=KEEPS_APART)
def test_a_batch_that_is_kept_apart_is_used(middle, rows, caplog):
    model = model_with(middle)
    assert check_against_stock(model, stock(model), dict.fromkeys("xh", (rows, 8)), caplog)


@pytest.mark.parametrize("middle", MIXES.values(), ids=MIXES)
def test_a_batch_that_may_be_mixed_is_not(middle, caplog):
    model, shapes = model_with(middle), dict.fromkeys("xh", (2, 8))
    assert not check_against_stock(model, stock(model), shapes, caplog)
    check_against_stock(model, rewritten(model), shapes, caplog)


def test_a_fixed_batch_and_one_that_broadcasts_are_not(caplog):
    fixed, free = model_with("v = Relu(u)", 1), model_with("v = Relu(u)")
    free.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "M"
    assert not check_against_stock(fixed, stock(fixed), {"x": (1, 8), "h": (1, 8)}, caplog)
    caplog.clear()
    assert not check_against_stock(free, stock(free), {"x": (1, 8), "h": (3, 8)}, caplog)


def test_a_size_that_is_declared_fixed_inside_stops_the_proof():
    model = model_with("v = Relu(u)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("v", 1, [1, 8]))
    with pytest.raises(Declined, match="Relu"):
        find_batch_axes(model, ["x", "h"], [])


def test_a_batch_in_the_middle_with_shared_inputs_and_outputs(caplog):
    model = parsed(
        """g (float[T, B, 4] x, float[1, M, 4] h, float[K, 4] bias, float gain)
             => (float[T, 1, B, 4] y, float[1, B, 4] h_out, float twice) {
            a = Add(x, bias)  b = Mul(a, gain)  twice = Add(gain, gain)
            y, h_out = GRU <hidden_size = 4> (b, W, R, , , h)
        }"""
    )
    for port, axis in zip(model.graph.input, (1, 1, 0), strict=False):
        port.type.tensor_type.shape.dim[axis].dim_param = "B"
    shared = {"bias": draw(2, 4), "gain": np.array(0.5, np.float32)}
    shapes = {"x": (3, 2, 4), "h": (1, 2, 4)}
    assert check_against_stock(model, stock(model), shapes, caplog, shared)


@pytest.mark.parametrize(("side", "shares"), [(4, True), (32, False)])
def test_pictures_share_a_run_unless_copying_them_costs_more(side, shares, caplog):
    model = image_cell(side=side)
    shapes = dict.fromkeys("xh", (1, 32, side, side))
    assert check_against_stock(model, stock(model), shapes, caplog) == shares


@pytest.mark.parametrize("open_session", [ort.InferenceSession, ort_recurrent.InferenceSession])
@pytest.mark.parametrize("name", ["softmax", "mean", "one scale", "size as data"])
def test_a_file_that_was_replaced_proves_nothing(name, open_session, tmp_path, caplog):
    path = tmp_path / "model.onnx"
    onnx.save(mixing := model_with(MIXES[name]), path)
    session = open_session(path)
    onnx.save(model_with("v = Relu(u)"), path)
    check_against_stock(mixing, session, dict.fromkeys("xh", (2, 8)), caplog)


def test_a_replaced_file_is_found_out_though_one_silent_caller_steps_first(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(mixing := model_with(MIXES["mean"]), path)
    pool = StreamPool(ort.InferenceSession(path))
    onnx.save(model_with("v = Relu(u)"), path)
    pool.step([pool.open()], {"x": np.zeros((1, 2, 8), np.float32)})
    x = draw(3, 2, 8)
    expected = np.stack([Stream(stock(mixing)).step({"x": row})["y"] for row in x])
    assert_same(pool.step([pool.open() for _ in x], {"x": x}), {"y": expected})


def test_a_stock_session_from_a_file_uses_its_batch_unless_it_draws(tmp_path, caplog):
    onnx.save(model := model_with("v = Relu(u)"), path := tmp_path / "model.onnx")
    shapes = dict.fromkeys("xh", (2, 8))
    assert check_against_stock(model, ort.InferenceSession(path), shapes, caplog)
    onnx.save(model := model_with("k = RandomUniformLike <seed = 1.0> (u)  v = Add(u, k)"), path)
    assert not check_against_stock(model, ort.InferenceSession(path), shapes, caplog)


def staged_ops(model):
    step = ort_recurrent.rewrite(model)
    staged = repeated_stages(step, Repetition("callers", ["x", "h"], {}), [])
    return [node.op_type for node in staged.graph.node]


@pytest.mark.parametrize("rows", [1, 2, "N"])
@pytest.mark.parametrize(
    ("middle", "loops"), [("v = Tan(u)", False), ("v = Hardmax <axis = 0> (u)", True)]
)
def test_programs_run_for_all_callers_around_a_node_that_stays(middle, loops, rows, caplog):
    model = model_with(middle, rows)
    ops = staged_ops(model)
    assert ops.count("TensorIterator") == 2 and ("Scan" in ops) == loops
    shapes = dict.fromkeys("xh", (1 if rows == 1 else 2, 8))
    assert check_against_stock(model, rewritten(model), shapes, caplog)


def test_a_stage_takes_the_callers_on_an_axis_that_is_not_its_first(caplog):
    model = around(
        "m = Transpose(u)  k = Tan(m)  t = Hardmax <axis = 0> (k)  v = Transpose(t)", rows=1
    )
    assert "Scan" not in staged_ops(model)
    assert check_against_stock(model, rewritten(model), dict.fromkeys("xh", (1, 8)), caplog)


def test_a_loop_over_large_tensors_is_not_worth_the_programs(caplog):
    model = model_with("v = Hardmax <axis = 0> (u)", 200)
    assert not check_against_stock(model, rewritten(model), dict.fromkeys("xh", (200, 8)), caplog)
    assert "would cost more than the programs save" in caplog.text


DRAWS = {
    "like": "k = RandomUniformLike <seed = 1.0> (u)  v = Add(u, k)",
    "of a fixed shape": "k = RandomNormal <shape = [1, 8]> ()  v = Add(u, k)",
    "like a constant": "k = RandomNormalLike(row)  v = Add(u, k)",
}


@pytest.mark.parametrize("rows", [1, "N"])
@pytest.mark.parametrize("middle", [*DRAWS.values(), None], ids=[*DRAWS, "an action"])
def test_callers_that_share_a_run_get_their_own_draws(middle, rows, caplog):
    pool = StreamPool(rewritten(model_with(middle, rows) if middle else sampling(rows)))
    callers, seen = [pool.open() for _ in range(40)], set()
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        for _ in range(4):
            y = pool.step(callers, {"x": np.zeros((40, 1, 8), np.float32)})["y"]
            assert len(np.unique(y, axis=0)) > (39 if middle else 3)
            seen.add(y.tobytes())
            pool.reset(callers)
    assert len(seen) == 4 and "one at a time" not in caplog.text


@pytest.mark.parametrize("shape", [(), (1,), (8,), (2, 1), (3, 1, 1)])
@pytest.mark.parametrize("factor", [0, 2])
def test_arithmetic_on_a_scalar_joins_the_program_and_takes_any_shape(shape, factor):
    model = with_rate(factor=factor)
    assert set(ops_in(ort_recurrent.rewrite(model))) == {"TensorIterator"}
    rates = np.arange(int(np.prod(shape))).reshape(shape) + 5
    feeds = {"x": draw(2, 8), "h": -draw(2, 8), "sr": np.asarray(rates)}
    for ours, stocks in zip(*(s(model).run(None, feeds) for s in (rewritten, stock)), strict=True):
        assert ours.shape == stocks.shape
        np.testing.assert_allclose(ours, stocks, atol=1e-5)


@pytest.mark.parametrize("middle", ["v = Mul(u, gain)", "m = Mul(u, gain)  v = Softmax(m)"])
def test_a_scalar_that_hides_the_ranks_after_it_leaves_the_shared_run(middle, caplog):
    model = around(middle, more_inputs=", float gain")
    shared = {"gain": np.array(0.5, np.float32)}
    assert check_against_stock(model, rewritten(model), dict.fromkeys("xh", (1, 8)), caplog, shared)


@pytest.fixture
def calls(monkeypatch):
    """Lists each binding, and each step that goes through the checks of a plain one."""
    made = []

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(name) or method(*given))

    count(ort.InferenceSession, "io_binding")
    count(Stream, "_plain_step")
    count(StreamPool, "_plain_step")
    return made


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("initial", [None, {"h": draw(1, 8)}])
def test_a_reset_binds_nothing_again(open_session, initial, calls):
    stream, x = Stream(open_session(model_with("v = Relu(u)")), initial=initial), draw(5, 1, 8)
    first = [stream.step({"x": frame})["y"] for frame in x]
    calls.clear()
    for count in (5, 0, 1, 2, 5):
        stream.reset()
        assert_same(stream.state, initial or {"h": np.zeros((1, 8), np.float32)})
        for frame, expected in zip(x[:count], first, strict=False):
            np.testing.assert_array_equal(stream.step({"x": frame})["y"], expected)
    assert not calls


def test_the_batch_may_change_after_a_reset_but_not_after_the_next_step():
    session = rewritten(model_with("v = Relu(u)"))
    stream, one, three = Stream(session), {"x": draw(1, 8)}, {"x": draw(3, 8)}
    for _ in range(4):
        stream.step(one)
    stream.reset()
    twin = copy.copy(stream)
    assert_same(twin.step(three), Stream(session).step(three))
    stream.step(one)
    with pytest.raises(ValueError, match="call reset"):
        stream.step(three)
    for inputs in three, one, one, three:
        stream.reset()
        clip = {"x": np.stack([inputs["x"]] * 3)}
        assert_same(stream.run(clip), Stream(session).run(clip))
        stream.step(inputs)


def chunked():
    return parsed(
        """g (float[T, 1, 4] x, float[1, 1, 4] h) => (float[T, 1, 1, 4] y, float[1, 1, 4] h_out) {
            y, h_out = GRU <hidden_size = 4> (x, W, R, , , h)
        }"""
    )


def test_a_short_last_chunk_does_not_cost_the_binding(calls):
    stream, results = Stream(stock(chunked())), []
    for _ in range(3):
        calls.clear()
        results.append([stream.step({"x": draw(n, 1, 4)})["y"] for n in (4, 4, 4, 4, 2)])
        stream.reset()
    assert "io_binding" not in calls
    np.testing.assert_array_equal(np.concatenate(results[0]), np.concatenate(results[2]))


def test_chunks_of_changing_lengths_skip_the_checks_and_copy_no_state(calls, monkeypatch):
    session, given, run = stock(chunked()), [], direct.DirectStep.run

    def watched(step, feeds):
        given.append((feeds["h"], results := run(step, feeds)))
        return results

    monkeypatch.setattr(direct.DirectStep, "run", watched)
    stream, pool = Stream(session), StreamPool(session)
    caller, chunks = pool.open(), [draw(length, 1, 4) for length in range(1, 10)]
    whole = session.run(None, {"x": np.concatenate(chunks), "h": np.zeros((1, 1, 4), "f")})[0]
    for step in stream.step, lambda inputs: pool.step([caller], {"x": inputs["x"][None]}):
        calls.clear(), given.clear()
        parts = [step({"x": chunk})["y"].reshape(-1, 1, 1, 4) for chunk in chunks]
        np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-5)
        assert calls.count("_plain_step") == 1
        assert given[-1][0] is given[-2][1][0]


@pytest.mark.parametrize(
    ("open_session", "model"),
    [
        (rewritten, model_with("v = Relu(u)")),
        (stock, model_with("v = Relu(u)")),
        (rewritten, model_with("v = Tan(u)", 1)),
        (stock, model_with("v = Relu(u)", 1)),
    ],
    ids=["ports", "batch", "stages", "one at a time"],
)
def test_callers_come_and_go_without_a_new_binding(open_session, model, calls):
    pool, inputs = StreamPool(open_session(model)), {"x": draw(3, 1, 8)}
    callers = [pool.open() for _ in range(3)]
    first, *_ = [pool.step(callers, inputs)["y"] for _ in range(3)]
    calls.clear()
    for _ in range(3):
        pool.close(callers.pop())
        pool.reset(callers)
        callers.append(pool.open())
        np.testing.assert_array_equal(pool.step(callers, inputs)["y"], first)
    assert not calls


@pytest.mark.parametrize("count", [1, 20])
def test_a_pool_stops_binding_while_shapes_change_and_binds_when_they_settle(count, calls):
    model = parsed(
        """g (float[T, B, 4] x, float[1, B, 4] h) => (float[T, 1, B, 4] y, float[1, B, 4] h_out) {
            y, h_out = GRU <hidden_size = 4> (x, W, R, , , h)
        }"""
    )
    pool, stream = StreamPool(stock(model)), Stream(stock(model))
    callers = [pool.open() for _ in range(count)]
    outputs, lengths = [], [*range(1, 30), *[30] * 80]
    for length in lengths:
        if length == 8:
            calls.clear()
        assert length == 30 or length < 8 or "io_binding" not in calls
        outputs.append(pool.step(callers, {"x": np.stack([draw(length, 1, 4)] * count)})["y"][-1])
    assert calls.count("io_binding") == 2  # one for each side of the buffers
    for length, y in zip(lengths, outputs, strict=True):
        np.testing.assert_allclose(y, stream.step({"x": draw(length, 1, 4)})["y"], atol=1e-4)


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_a_state_that_is_not_copied_shares_no_memory_with_the_caller(open_session):
    model = parsed(
        """g (float[T] x, float[T] h, float[T] g) => (float[T] y, float[T] h_out, float[T] g_out) {
            y = Add(h, g)  h_out = Identity(x)  g_out = Identity(y)
        }"""
    )
    stream, x = Stream(open_session(model), {"h_out": "h", "g_out": "g"}), np.ones(3, np.float32)
    y = stream.step({"x": x})["y"]
    x[...] = y[...] = 7
    assert_same(stream.state, {"h": np.ones(3, np.float32), "g": np.zeros(3, np.float32)})
