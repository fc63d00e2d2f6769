"""Smaller weights in the dense layers and convolutions around the recurrent ones."""

import numpy as np
import pytest
from onnx import numpy_helper

import ort_recurrent
from graphs import Graph, gru_step, ops_in
from helpers import assert_close, assert_identical, enabled, stock
from ort_recurrent.compiler import policy

ERRORS = {"float16": 2e-3, "bfloat16": 2e-2, "int16": 2e-3, "int8": 6e-2}


def types_by_size(model):
    """Return the type of each constant of more than 2,000 values."""
    arrays = (numpy_helper.to_array(tensor) for tensor in model.graph.initializer)
    return {array.size: array.dtype.name for array in arrays if array.size > 2000}


def weights(g, outputs, *rest):
    return g.random(outputs, *rest, scale=np.prod(rest) ** -0.5)


def dense(g, x, inputs, outputs, **attributes):
    return g.Add(g.MatMul(x, weights(g, outputs, inputs).T, **attributes), g.random(outputs))


def gru(g, x, inputs, hidden=4):
    matrices = (weights(g, 3 * hidden, size)[None] for size in (inputs, hidden))
    return g.Squeeze(g.GRU(x, *matrices, hidden_size=hidden), [1])


def checked(g, model, kind, **options):
    small = ort_recurrent.rewrite(model, weights=kind, **options)
    assert_close(enabled(small).run(None, g.feeds), stock(model).run(None, g.feeds), ERRORS[kind])
    return small


@pytest.fixture
def no_budget(monkeypatch):
    """Leave every layer over a whole sequence to ORT, unless it is to be made smaller."""
    monkeypatch.setattr(policy, "WEIGHT_BUDGET", 0)


def tagger():
    g = Graph()
    hidden = gru(g, g.input("x", g.random(5, 2, 3)), 3, 20)
    return g, g.model(dense(g, hidden, 20, 4000, name="words"))


@pytest.mark.parametrize("kind", ERRORS)
def test_an_output_layer_is_taken_from_ort_to_make_it_smaller(kind, no_budget):
    g, model = tagger()
    assert "MatMul" in ops_in(ort_recurrent.rewrite(model))
    small = checked(g, model, kind)
    assert types_by_size(small)[80000] == kind
    assert {"MatMul", "Add"}.isdisjoint(ops_in(small))
    assert ort_recurrent.rewrite(small, weights=kind) == small


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_gemm_keeps_its_attributes(transposed, no_budget):
    g = Graph()
    hidden = g.Reshape(gru(g, g.input("x", g.random(5, 2, 3)), 3, 20), [-1, 20])
    matrix = weights(g, 4000, 20)
    operands = hidden, matrix if transposed else matrix.T, g.random(4000)
    model = g.model(g.Gemm(*operands, transB=transposed, alpha=0.5, beta=2.0))
    assert types_by_size(checked(g, model, "int16"))[80000] == "int16"


def test_a_layer_in_a_loop_that_stays_with_ort():
    g = Graph()
    hidden = gru(g, g.input("x", g.random(5, 2, 3), [5, 2, 3]), 3, 20)

    def step(b, total, row):
        volume = b.Det(b.Slice(row, [0], [2], [1]))  # no program has this op
        return b.Add(total, volume), dense(b, row, 20, 4000)

    small = checked(g, g.model(*g.scan(step, [0.0], [hidden])), "int16")
    assert {"Scan", "TensorIterator"} <= set(ops_in(small))
    assert "MatMul" not in ops_in(small)


def test_an_output_layer_can_be_kept_in_float(no_budget):
    g, model = tagger()
    small = checked(g, model, "int8", keep_float=["words"])
    assert types_by_size(small)[80000] == "float32"
    assert "MatMul" in ops_in(small)


@pytest.mark.parametrize(
    ("name", "kept"), [("first", {8192, 12800}), ("first/TensorIterator/Linear2", {12800})]
)
def test_a_layer_in_a_program_can_be_kept_in_float(name, kept):
    g = Graph()
    hidden = g.Relu(dense(g, g.input("x", g.random(5, 2, 64)), 64, 128, name="first"))
    model = g.model(gru(g, g.Relu(dense(g, hidden, 128, 100)), 100))
    types = types_by_size(checked(g, model, "int8", keep_float=[name]))
    assert {size for size, kind in types.items() if kind == "float32"} == kept


def test_dense_weights_that_do_not_fit_stay_in_float():
    _, model = tagger()
    (tensor,) = (each for each in model.graph.initializer if list(each.dims) == [20, 4000])
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1e6, tensor.name))
    assert types_by_size(ort_recurrent.rewrite(model, weights="float16"))[80000] == "float32"


def test_a_model_with_no_recurrence_is_left_alone():
    g = Graph()
    model = g.model(dense(g, g.input("x", g.random(5, 20)), 20, 4000))
    assert ort_recurrent.rewrite(model, weights="int8") == model


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([5], {}),
        ([3], {"pads": [2, 0]}),
        ([3], {"pads": [1, 2], "strides": [2]}),
        ([3], {"pads": [3, 3], "dilations": [3], "strides": [2]}),
        ([4], {"auto_pad": "SAME_UPPER"}),
        ([4], {"auto_pad": "SAME_LOWER"}),
        ([2, 3], {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ([3, 1], {"dilations": [2, 1], "strides": [1, 3]}),
    ],
)
@pytest.mark.parametrize("kind", ["int16", "int8"])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_convolutions(kernel, attributes, kind, is_fixed):
    g = Graph()
    shape = [2, 25, *[17, 14][: len(kernel)]]
    declared = shape if is_fixed else [None, 25, *[None] * len(kernel)]
    filters = weights(g, 130, 25, *kernel)
    x = g.input("x", g.random(*shape), declared)
    features = g.Tanh(g.Conv(x, filters, g.random(130), **attributes))
    steps = g.ReduceMax(features, axes=[3], keepdims=0) if len(kernel) == 2 else features
    model = g.model(features, gru(g, g.Transpose(steps, perm=[2, 0, 1]), 130))
    small = checked(g, model, kind)
    assert types_by_size(small) == {filters.size: kind}
    if not is_fixed:
        session = enabled(small)
        both, second, none = (session.run(None, {"x": g.feeds["x"][n:]})[0] for n in range(3))
        assert_identical([second, none], [both[1:], both[2:]])


def test_a_smaller_convolution_streams_as_it_runs_whole():
    g = Graph()
    hidden = g.Transpose(
        gru(g, g.input("x", g.random(9, 1, 3), [None, 1, 3]), 3, 64), perm=[1, 2, 0]
    )
    model = g.model(g.Relu(g.Conv(hidden, weights(g, 200, 64, 1))))
    streamable = ort_recurrent.make_streamable(model, weights="int8")
    assert types_by_size(streamable)[12800] == "int8"
    stream = ort_recurrent.Stream(enabled(streamable))
    chunks = [
        next(iter(stream.step({"x": x}).values())).copy() for x in np.split(g.feeds["x"], [2, 3])
    ]
    whole = ort_recurrent.InferenceSession(model, weights="int8").run(None, g.feeds)
    assert_identical([np.concatenate(chunks, 2)], whole)


@pytest.mark.parametrize(
    ("between", "kind"), [("Relu", "float32"), ("Tanh", "int16"), ("LayerNormalization", "int16")]
)
def test_the_front_end_goes_on_while_values_grow_with_the_signal(between, kind):
    g = Graph()
    magnitudes = g.Abs(g.MatMul(g.input("x", g.random(6, 2, 256)), weights(g, 300, 256).T))
    scale = [g.random(64)] if between == "LayerNormalization" else []
    hidden = getattr(g, between)(dense(g, magnitudes, 300, 64), *scale)
    model = g.model(gru(g, g.Relu(dense(g, hidden, 64, 140)), 140))
    types = types_by_size(checked(g, model, "int16"))
    assert (types[300 * 64], types[64 * 140]) == ("float32", kind)


@pytest.mark.parametrize(("hidden", "kind"), [(16, "float32"), (17, "int8")])
def test_small_cells_in_a_step_keep_their_float_kernels(hidden, kind):
    g = Graph()
    x, h = g.input("x", g.random(1, 50), [1, 50]), g.input("h", g.random(1, hidden), [1, hidden])
    state = gru_step(g, g.Relu(x), h, 50, hidden)
    small = checked(g, g.model(g.Sigmoid(state), state), "int8")
    assert types_by_size(small) == {3 * hidden * 50: kind}


@pytest.mark.parametrize("measure", ["Abs", "Mul", "Pow"])
@pytest.mark.parametrize("basis_op", ["Conv", "MatMul"])
def test_the_front_end_stays_in_float(measure, basis_op):
    g = Graph()
    basis, bands = weights(g, 300, 256), abs(weights(g, 64, 300))
    if basis_op == "Conv":
        audio = g.input("x", g.random(2, 1, 900), [None, 1, None])
        spectrum = g.Transpose(g.Conv(audio, basis[:, None], strides=[128]), perm=[2, 0, 1])
    else:
        spectrum = g.MatMul(g.input("x", g.random(6, 2, 256)), basis.T)
    second = {"Abs": [], "Mul": [spectrum], "Pow": [2.0]}[measure]
    power = getattr(g, measure)(spectrum, *second)
    features = g.Log(g.Add(g.MatMul(power, bands.T), 1e-3))
    hidden = g.Relu(dense(g, features, 64, 140))
    # A magnitude among the learned layers makes no front end.
    model = g.model(gru(g, g.Abs(dense(g, hidden, 140, 100)), 100))
    assert types_by_size(checked(g, model, "int16")) == {
        basis.size: "float32",
        bands.size: "float32",
        64 * 140: "int16",
        140 * 100: "int16",
    }


@pytest.mark.parametrize("kind", ERRORS)
def test_the_phases_of_a_transposed_convolution_are_made_smaller(kind):
    g = Graph()
    hidden = gru(g, g.input("x", g.random(9, 2, 3), [None, None, 3]), 3, 20)
    frames = g.Tanh(g.Conv(g.Transpose(hidden, perm=[1, 2, 0]), weights(g, 96, 20, 1)))
    y = g.ConvTranspose(frames, weights(g, 96, 4, 128), g.random(4), strides=[64], pads=[32, 32])
    assert types_by_size(checked(g, g.model(y), kind))[96 * 4 * 128] == kind
