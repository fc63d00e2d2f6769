"""int8 and 16-bit weights."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

import oracle
import ort_recurrent
from graphs import Graph, lstm_step, ops_in
from helpers import (
    CELLS,
    assert_close,
    assert_identical,
    enabled,
    random_tensors,
    standard_model,
    stock,
)
from ort_recurrent import kernels

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "int16": np.int16, "int8": np.int8}
ERRORS = {"float16": 2e-3, "bfloat16": 2e-2, "int16": 2e-3, "int8": 5e-2}
INTEGERS = ["int16", "int8"]


def matrix_types(model):
    return {
        numpy_helper.to_array(t).dtype.type
        for t in model.graph.initializer
        if min(t.dims[-2:], default=0) > 2 and len(t.dims) > 1
    }


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("weights", ["float16", "bfloat16"])
@pytest.mark.parametrize("sizes", [(3, 1, 5, 7), (30, 1, 300, 170), (2, 25, 270, 260)])
def test_16_bit_weights_are_only_rounded(op, attributes, weights, sizes):
    tensors = random_tensors(np.random.default_rng(0), op, *sizes)
    model, feeds = standard_model(op, tensors, **attributes)
    rewritten = ort_recurrent.rewrite(model, weights=weights)
    assert matrix_types(rewritten) == {TYPES[weights]}
    rounded = tensors | {
        name: tensors[name].astype(TYPES[weights]).astype(np.float32) for name in "WR"
    }
    actual = enabled(rewritten).run(None, feeds)
    assert_close(actual, oracle.run(op, rounded, attributes))
    same_in_float32 = ort_recurrent.rewrite(standard_model(op, rounded, **attributes)[0])
    assert_identical(enabled(same_in_float32).run(None, feeds), actual)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_large_weights_that_happen_to_be_16_bit_lose_nothing(dtype):
    tensors = random_tensors(np.random.default_rng(1), "LSTM", 3, 2, 8, 700)
    tensors["R"] = tensors["R"].astype(dtype).astype(np.float32)
    constant, varying = (standard_model("LSTM", tensors, fed) for fed in (["X"], ["X", "R"]))
    tensors["X"] = constant[1]["X"] = varying[1]["X"] = np.tile(tensors["X"], (10, 1, 1))
    assert_identical(
        enabled(constant[0]).run(None, constant[1]), enabled(varying[0]).run(None, varying[1])
    )


@pytest.mark.parametrize(
    ("rows", "inputs", "hidden"),
    [(1, 1, 1), (2, 37, 130), (3, 300, 17), (5, 64, 64), (29, 1030, 50)],
)
def test_the_int8_product_is_the_documented_one(rows, inputs, hidden):
    rng = np.random.default_rng(2)
    # Extreme levels on both sides would saturate a careless sum of pairs.
    w = rng.choice([-127, -126, -1, 0, 60, 127], (1, hidden, inputs)).astype(np.float32)
    w[..., 0] = 127
    x = rng.choice([-100, -99, 0, 17, 155], (rows, 1, inputs)).astype(np.float32)
    x[..., :2] = [155, -100][:inputs] if inputs > 1 else 255
    layer = kernels.RNN(
        w, np.zeros((1, hidden, hidden), np.float32), activations=["Affine"], weights="int8"
    )
    np.testing.assert_allclose(layer(x)[1], x.astype(np.float64) @ w[0].T, rtol=3e-7)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("weights", INTEGERS)
def test_rows_are_independent_and_chunks_equal_the_whole(op, attributes, weights):
    tensors = random_tensors(np.random.default_rng(3), op, 20, 9, 33, 70)
    tensors["X"][:, 0] *= 100
    model, feeds = standard_model(op, tensors, **attributes)
    session = ort_recurrent.InferenceSession(model, weights=weights)
    y = session.run(None, feeds)[0]
    assert_close([y[:, :, 1:]], [oracle.run(op, tensors, attributes)[0][:, :, 1:]], ERRORS[weights])
    assert_identical(session.run(["Y"], {"X": feeds["X"][:, 4:5]}), [y[:, :, 4:5]])
    layer = getattr(kernels, op)(tensors["W"], tensors["R"], weights=weights, **attributes)
    x = feeds["X"].swapaxes(0, 1)
    first, *state = layer(x[:, :7])
    assert_identical([np.concatenate([first, layer(x[:, 7:], *state)[0]], 2)], layer(x)[:1])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 17, 32])
@pytest.mark.parametrize("weights", INTEGERS)
def test_integers_do_not_hide_nan_or_infinity(bad, column, weights):
    tensors = random_tensors(np.random.default_rng(4), "GRU", 3, 2, 33, 8)
    x = tensors["X"].swapaxes(0, 1).copy()
    x[0, 1, column] = bad
    y = kernels.GRU(tensors["W"], tensors["R"], weights=weights)(x)[0]
    assert np.isnan(y[0, 0, 1:]).all()
    assert np.isfinite(y[1]).all()


def int16_product(x, w):
    nothing = np.zeros((1, len(w), len(w)), np.float32)
    layer = kernels.RNN(w[None], nothing, activations=["Affine"], weights="int16")
    return layer(x[:, None])[1][:, 0]


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 29])
@pytest.mark.parametrize("inputs", [1, 2, 15, 33, 512, 513, 1100])
def test_int16_sums_do_not_overflow_when_rows_and_columns_are_parallel(rows, inputs):
    rng = np.random.default_rng(8)
    shapes = [np.ones(inputs), rng.normal(size=inputs), np.arange(inputs) >= inputs - 4]
    w = np.resize([sign * each for each in shapes for sign in (1, -1)], (70, inputs))
    x, w = w[:rows].astype(np.float32), w.astype(np.float32)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (np.abs(int16_product(x, w) - x @ w.T) < 6e-4 * lengths).all()


@pytest.mark.parametrize("inputs", [16, 256, 512, 4096, 70000])
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e15, 1e33])
def test_int16_errs_about_as_float16_weights_do_at_any_depth_and_scale(inputs, size):
    rng = np.random.default_rng(9)
    x, w = rng.normal(size=(7, inputs)), rng.normal(size=(20, inputs)).astype(np.float32)
    error = int16_product((x * size).astype(np.float32), w).astype(np.float64) / size - x @ w.T
    assert np.linalg.norm(error) < 1.5 * np.linalg.norm(x @ (w.astype(np.float16) - w).T)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 600, 1099])
def test_int16_sees_nan_in_every_block(bad, column):
    x = np.ones((3, 1100), np.float32)
    x[0, column], x[2] = bad, 0
    y = int16_product(x, np.ones((3, 1100), np.float32))
    np.testing.assert_allclose(y[:, 0], [np.nan, 1100, 0], rtol=1e-3)


@pytest.mark.parametrize("first", [0, 512])
def test_stored_int16_weights_that_could_overflow_are_refused(first):
    tensors = random_tensors(np.random.default_rng(10), "RNN", 2, 1, 520, 3)
    model, feeds = standard_model("RNN", tensors)
    model = ort_recurrent.rewrite(model, weights="int16")
    (w,) = (tensor for tensor in model.graph.initializer if tensor.dims[-1] == 520)
    levels = np.zeros(w.dims, np.int16)
    levels[0, 2, first : first + 4] = -32768
    w.CopyFrom(numpy_helper.from_array(levels, w.name))
    with pytest.raises(Exception, match="length of 65535 at most, but one has 65536"):
        enabled(model).run(None, feeds)


def stacked_scan():
    g = Graph()

    def step(b, h, c, x):
        h, c = lstm_step(b, x, h, c, 4, 6)
        return h, c, b.MatMul(h, b.weights(6, 5))

    return g, g.model(*g.scan(step, [g.random(3, 6)] * 2, [g.input("x", g.random(9, 3, 4))]))


@pytest.mark.parametrize("weights", TYPES)
@pytest.mark.parametrize("rewritten_before", [False, True])
def test_the_products_of_a_program(weights, rewritten_before):
    g, model = stacked_scan()
    small = ort_recurrent.rewrite(
        ort_recurrent.rewrite(model) if rewritten_before else model, weights=weights
    )
    assert ops_in(small) == ["TensorIterator"]
    assert (
        sum(
            t.data_type == onnx.helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[weights]))
            for t in small.graph.initializer
        )
        == 3
    )
    assert_close(
        enabled(small).run(None, g.feeds), stock(model).run(None, g.feeds), ERRORS[weights]
    )
    assert ort_recurrent.rewrite(small, weights=weights) == small


def test_a_weight_that_does_not_fit_is_refused_by_name():
    tensors = random_tensors(np.random.default_rng(5), "GRU", 1, 1, 3, 3)
    tensors["R"][0, 1, 2] = 70000
    model, _ = standard_model("GRU", tensors)
    with pytest.raises(ValueError, match="R of GRUSequence node 'cell' holds 70000"):
        ort_recurrent.InferenceSession(model, weights="float16")
    with pytest.raises(ValueError, match="weights must be one of"):
        ort_recurrent.rewrite(model, weights="int4")


def test_chosen_nodes_stay_in_float():
    model, _ = standard_model("GRU", random_tensors(np.random.default_rng(6), "GRU", 1, 1, 3, 3))
    assert matrix_types(ort_recurrent.rewrite(model, weights="int8", keep_float=["cell"])) == {
        np.float32
    }
    with pytest.raises(ValueError, match="keep_float names 'other'"):
        ort_recurrent.rewrite(model, weights="int8", keep_float=["other"])


@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"weight_type": QuantType.QUInt8}])
def test_orts_quantised_lstm_is_taken_over_on_request(tmp_path, options):
    tensors = random_tensors(np.random.default_rng(7), "LSTM", 5, 2, 16, 12, 2)
    attributes = {"hidden_size": 12, "direction": "bidirectional"}
    model, feeds = standard_model("LSTM", tensors, **attributes)
    quantize_dynamic(model, path := tmp_path / "quantised.onnx", **options)
    assert ops_in(ort_recurrent.rewrite(path)) == ["DynamicQuantizeLSTM"]
    ours = ort_recurrent.rewrite(path, weights="int8")
    assert (ops_in(ours), matrix_types(ours)) == (["LSTMSequence"], {np.int8})
    assert_close(
        enabled(ours).run(None, feeds), oracle.run("LSTM", tensors, attributes), ERRORS["int8"]
    )
