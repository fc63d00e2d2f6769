"""Models in float16, quantised ones, and those with the fused ops that ORT saves."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType, quantize_dynamic

import ort_recurrent
from graphs import Graph, check_rewrite, gru_step, lstm_step, ops_in
from helpers import (
    SHARED,
    assert_close,
    assert_identical,
    check_case,
    enabled,
    needs_shared,
    options,
    rewritten,
    stock,
)

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
ORT = {"domain": "com.microsoft"}


@needs_shared
@pytest.mark.parametrize(
    "name", ["keras_gru_loop_float16", "scripted_loop_dynamic_int8", "qdq_lstm_scan"]
)
def test_exported_loop(name):
    folder = SHARED / "open/loops" / name
    assert not {"Loop", "Scan"} & set(ops_in(ort_recurrent.rewrite(folder / "model.onnx")))
    check_case(folder, rewritten, tolerance=2e-3 if "float16" in name else None)


def compiled(model):
    result = ort_recurrent.rewrite(model)
    assert not {"Loop", "Scan"} & set(ops_in(result)), ort_recurrent.explain(model)
    return enabled(result)


def each_step(g, step, *sequences, stacked=1):
    """Return a model that applies ``step`` to each entry of the arrays."""
    names = [g.input(f"x{i}", x, [None, *x.shape[1:]]) for i, x in enumerate(sequences)]
    model = g.model(*g.scan(step, [], names, stacked))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


# float16


def in_float16(model):
    """Change every float32 in the model."""

    def convert(graph):
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == FLOAT:
                value.type.tensor_type.elem_type = HALF
        for tensor in graph.initializer:
            if tensor.data_type == FLOAT:
                array = onnx.numpy_helper.to_array(tensor).astype(np.float16)
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        for node in graph.node:
            for attribute in node.attribute:
                convert(attribute.g)

    convert(model.graph)
    return model


def halves(feeds):
    return {name: value.astype(np.float16) for name, value in feeds.items()}


def test_a_float16_state_is_rounded_in_each_step_and_nowhere_else():
    def step(b, total, x):
        return [b.Add(total, b.Div(b.Mul(x, x), 60000.0))] * 2  # the square is past float16

    g = Graph()
    total = g.input("total", np.array([1, 2040, 0], np.float32))
    model = g.model(*g.scan(step, [total], [g.input("x", np.full((20, 3), 300, np.float32))]))
    model, feeds = in_float16(model), halves(g.feeds)
    actual = compiled(model).run(None, feeds)
    assert_identical(actual, stock(model).run(None, feeds))
    assert list(actual[0]) == [31, 2080, 30]  # from 2048 on, each 1.5 adds 2


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_float16_cells_in_a_loop(kind):
    def step(b, h, c, x):
        if kind == "LSTM":
            return [*lstm_step(b, x, h, c, 5, 6), h]
        return [gru_step(b, x, h, 5, 6), c, h]

    g = Graph()
    states = [g.input(name, g.random(2, 6)) for name in "hc"]
    model = in_float16(g.model(*g.scan(step, states, [g.input("x", g.random(30, 2, 5))])))
    assert "Scan" not in check_rewrite(model, halves(g.feeds))


def read_twice(b, x):
    """By a node that has a float16 kernel, and by one that has none."""
    return b.Concat(x, b.Sqrt(x), axis=0)


@pytest.mark.parametrize(
    "step",
    [
        lambda b, x: b.Neg(b.Transpose(b.Mul(x, x))),
        lambda b, x: b.Neg(b.Transpose(b.Concat(b.Mul(x, x), x, axis=0))),
        lambda b, x: b.Sqrt(b.Max(b.Mul(x, x), 1.0)),
        lambda b, x: b.Sqrt(b.Max(b.Mul(x, x), x)),
        lambda b, x: b.Cast(b.Mul(x, x), to=FLOAT),
        lambda b, x: read_twice(b, b.Cast(b.Mul(*[b.Cast(x, to=FLOAT)] * 2), to=HALF)),
        lambda b, x: read_twice(b, b.Cast(b.Mul(*[b.Cast(x, to=7)] * 2), to=HALF)),
        lambda b, x: b.Sqrt(b.Cast(b.Mul(*[b.Cast(x, to=FLOAT)] * 2), to=HALF)),
        lambda b, x: b.Cast(b.Cast(b.Mul(*[b.Cast(x, to=FLOAT)] * 2), to=HALF), to=FLOAT),
    ],
)
def test_float16_is_rounded_where_stock_rounds(step):
    g = Graph()
    model = in_float16(each_step(g, lambda b, x: [step(b, x)], g.random(4, 3, 9, scale=300)))
    feeds = halves(g.feeds)
    assert_identical(compiled(model).run(None, feeds), stock(model).run(None, feeds))


@pytest.mark.parametrize("steps", [1, 2049, 2051])
def test_a_step_count_that_is_compared_in_float16(steps):
    def step(b, i, total):
        goes_on = b.Less(b.Cast(b.Add(i, 1), to=HALF), b.Cast(count, to=HALF))
        total = b.Add(total, b.Gather(x, i))
        return [goes_on, total, total]

    g = Graph()
    x = g.input("x", g.random(steps, 2))
    count = g.length(x)
    model = g.model(*g.loop(step, count, [np.zeros(2, np.float32)]))
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_a_float16_frame_is_one_node():
    g = Graph()
    x, h = g.input("x", g.random(1, 5)), g.input("h", g.random(1, 6))
    h_next = gru_step(g, g.Relu(g.MatMul(x, g.weights(5, 5))), h, 5, 6)
    model = in_float16(g.model(g.Softmax(g.MatMul(h_next, g.weights(6, 3))), h_next))
    assert check_rewrite(model, halves(g.feeds)) == ["TypedTensorIterator"]


# Quantised


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(131), np.int8(-7), None])
def test_every_level_and_tie(zero):
    def step(b, x):
        parameters = [0.1] if zero is None else [0.1, zero]
        levels = b.QuantizeLinear(x, *parameters)
        return [levels, b.Reciprocal(b.DequantizeLinear(levels, *parameters))]

    x = np.append(np.arange(-600, 600) * 0.05, [np.inf, -np.inf, -0.0, 1e30]).astype(np.float32)
    g = Graph()
    model = each_step(g, step, x.reshape(4, -1), stacked=2)
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_a_scale_for_each_entry_and_another_on_the_way_back():
    def step(b, x):
        levels = b.QuantizeLinear(x, np.float32([0.01, 0.02, 0.03]), np.int8([1, -9, 0]), axis=0)
        return [b.DequantizeLinear(b.Transpose(levels), 0.5, np.int8(3))]

    g = Graph()
    model = each_step(g, step, g.random(5, 3, 3, scale=2))
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_each_step_finds_its_own_range():
    g = Graph()
    x = g.random(7, 2, 19)
    x[0], x[1], x[2] = 0, abs(x[1]), -abs(x[2])
    model = each_step(g, lambda b, e: b.DynamicQuantizeLinear(e, outputs=3), x, stacked=3)
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


@pytest.mark.parametrize("depth", [1, 258, 259, 3000])
def test_sums_of_extreme_levels_are_exact(depth):
    g = Graph()
    x = g.rng.choice(np.uint8([254, 255]), (3, 2, depth))
    weights, zeros = g.rng.choice(np.int8([126, 127]), (depth, 5)), np.int8([-128, 0, 5, 9, -128])
    model = each_step(g, lambda b, e: [b.MatMulInteger(e, weights, np.uint8(0), zeros)], x)
    expected = x.astype(np.int32) @ (weights.astype(np.int32) - zeros)
    assert_identical(compiled(model).run(None, g.feeds), [expected])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (13, 255), (2, 1500)])
def test_sums_with_a_larger_matrix_are_exact(dtype, rows, depth):
    g, limits = Graph(), np.iinfo(dtype)
    x = g.rng.integers(limits.min, limits.max + 1, (5, rows, depth), dtype)
    x[0], x[1], x[2] = limits.max, limits.min, x[2] // 16
    weights, zero = g.rng.integers(-127, 128, (depth, 130), np.int8), dtype(limits.min + 3)
    weights[:, 0], weights[:, 1] = 127, -127
    model = each_step(g, lambda b, e: [b.MatMulInteger(e, weights, zero)], x)
    expected = (x.astype(np.int32) - zero) @ weights.astype(np.int32)
    assert_identical(compiled(model).run(None, g.feeds), [expected])


@pytest.mark.parametrize("attributes", [{"pads": [1, 2, 0, 1]}, {"strides": [2, 1], "group": 2}])
def test_a_convolution_on_levels(attributes):
    def step(b, x):
        weights = b.rng.integers(0, 256, (6, 4 // attributes.get("group", 1), 3, 3), np.uint8)
        levels, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = b.ConvInteger(levels, weights, zero, np.uint8(117), **attributes)
        return [sums, b.Mul(b.Cast(sums, to=FLOAT), scale)]

    g = Graph()
    model = each_step(g, step, g.random(3, 2, 4, 7, 6), stacked=2)
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_a_state_of_levels():
    def step(b, h, x):
        weights, level = b.rng.integers(-60, 60, (9, 9), np.int8), np.uint8(128)
        h = b.QLinearMatMul(h, 0.02, level, weights, 0.011, np.int8(0), 0.03, level)
        total = b.Add(b.DequantizeLinear(h, 0.03, level), x)
        return [b.QuantizeLinear(total, 0.02, level), h]

    g, body = Graph(), Graph()
    results = step(body, body.parameter(np.uint8), body.parameter())
    h, x = g.input("h", np.full((2, 9), 100, np.uint8)), g.input("x", g.random(40, 2, 9))
    model = g.model(*g.Scan(h, x, body=body.body(*results), num_scan_inputs=1, outputs=2))
    assert_identical(compiled(model).run(None, g.feeds), stock(model).run(None, g.feeds))


def test_arithmetic_on_bytes_stays():
    model = each_step(Graph(), lambda b, x: [b.Add(x, x)], np.full((3, 1, 4), 200, np.uint8))
    (decision,) = ort_recurrent.explain(model)
    assert "integers of 8 bits" in decision.reason


def saved_by_ort(model, folder):
    settings = options()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(folder / "saved.onnx")
    ort.InferenceSession(model.SerializeToString(), settings)
    return onnx.load(folder / "saved.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_orts_dynamic_quantiser(tmp_path, per_channel, weight_type, in_a_loop):
    g = Graph()
    h, c = (g.input(name, g.random(2, 6)) for name in "hc")
    if in_a_loop:
        x = g.input("x", g.random(9, 2, 5))
        results = g.scan(lambda b, h, c, x: [*lstm_step(b, x, h, c, 5, 6), h], [h, c], [x])
    else:
        x = g.Relu(g.MatMul(g.input("x", g.random(2, 7)), g.weights(7, 5)))
        h_next = gru_step(g, x, h, 5, 6)
        results = [g.Softmax(h_next), h_next]
    quantize_dynamic(
        onnx.shape_inference.infer_shapes(g.model(*results)),
        tmp_path / "small.onnx",
        op_types_to_quantize=["MatMul"],
        per_channel=per_channel,
        weight_type=weight_type,
        extra_options={"EnableSubgraph": True},
    )
    model = onnx.load(tmp_path / "small.onnx")
    assert "MatMulInteger" in ops_in(model)
    # ORT's own sums of 8-bit products saturate on some CPUs.
    expected = ReferenceEvaluator(model).run(None, g.feeds)
    assert_close(compiled(model).run(None, g.feeds), expected)
    if in_a_loop:
        assert_close(compiled(saved_by_ort(model, tmp_path)).run(None, g.feeds), expected)


# Fused


def levels(b, x):
    return b.QuantizeLinear(x, 0.013, np.uint8(120)), 0.013, np.uint8(120)


def small_matrix(b):
    return b.rng.integers(-60, 60, (4, 4), np.int8)


def from_levels(b, op, *inputs, **attributes):
    result = getattr(b, op)(*inputs, 0.0171, np.uint8(99), **attributes, **ORT)
    return b.DequantizeLinear(result, 0.0171, np.uint8(99))


def convolved(b, h, x, **attributes):
    rows, addend = b.Unsqueeze(h, [0]), b.Unsqueeze(x, [0])
    inputs = rows, b.weights(4, 4, 3), b.weights(4), addend
    return b.Squeeze(b.FusedConv(*inputs, pads=[1, 1], **attributes, **ORT), [0])


def batched(b, h, x):
    first, second = (b.Reshape(value, [2, 2, 4]) for value in (h, x))
    product = b.FusedMatMul(first, second, transBatchA=1, transA=1, transBatchB=1, **ORT)
    return b.ReduceSum(product, [0], keepdims=0)


def integer_product(b, h, x):
    q, scale, zero = levels(b, h)
    inputs = q, small_matrix(b), scale, 0.01, zero, np.int8(0), b.weights(4)
    return b.MatMulIntegerToFloat(*inputs, **ORT)


def quantized_gemm(b, h):
    return *levels(b, h), small_matrix(b), 0.01, np.int8(0), np.int32([5, -900, 0, 77])


def normalised(b, op, h, x, parameters):
    outputs = getattr(b, op)(h, x, *(b.weights(4) for _ in range(parameters)), outputs=4, **ORT)
    b.nodes[-1].output[1:3] = ["", ""]
    return b.Add(outputs[0], outputs[3])


FUSED = {
    "gemm": lambda b, h, x: b.FusedGemm(
        h, b.weights(4, 4), x, transB=1, activation="LeakyRelu", activation_alpha=0.3, **ORT
    ),
    "matmul": lambda b, h, x: b.FusedMatMul(h, x, transA=1, alpha=0.5, **ORT),
    "matmul of batches": batched,
    "conv": lambda b, h, x: convolved(b, h, x, activation="Tanh"),
    "clipped conv": lambda b, h, x: convolved(
        b, h, x, activation="Clip", activation_params=[-0.2, 0.4]
    ),
    "quick gelu": lambda b, h, x: b.QuickGelu(h, alpha=1.702, **ORT),
    "gelu": lambda b, h, x: b.Gelu(h, **ORT),
    "bias gelu": lambda b, h, x: b.BiasGelu(h, b.weights(4), **ORT),
    "fast gelu": lambda b, h, x: b.FastGelu(h, b.weights(4), **ORT),
    "skip norm": lambda b, h, x: normalised(b, "SkipLayerNormalization", h, x, 3),
    "skip rms norm": lambda b, h, x: normalised(b, "SkipSimplifiedLayerNormalization", h, x, 2),
    "integer product": integer_product,
    "qgemm to float": lambda b, h, x: b.QGemm(*quantized_gemm(b, h), transB=1, alpha=0.7, **ORT),
    "qgemm": lambda b, h, x: from_levels(b, "QGemm", *quantized_gemm(b, h)),
    "qadd": lambda b, h, x: from_levels(b, "QLinearAdd", *levels(b, h), *levels(b, x)),
    "qmul": lambda b, h, x: from_levels(b, "QLinearMul", *levels(b, h), *levels(b, x)),
    "qsigmoid": lambda b, h, x: from_levels(b, "QLinearSigmoid", *levels(b, h)),
    "qleaky": lambda b, h, x: from_levels(b, "QLinearLeakyRelu", *levels(b, h), alpha=0.3),
}


def fused_scan(g, fused):
    def step(b, h, x):
        return [b.Tanh(b.Add(fused(b, h, x), x))] * 2

    h, x = g.input("h", g.random(4, 4), [4, 4]), g.input("x", g.random(6, 4, 4), [None, 4, 4])
    model = g.model(*g.scan(step, [h], [x]))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("name", FUSED)
def test_fused_op_in_a_loop(name):
    g = Graph()
    assert "Scan" not in check_rewrite(fused_scan(g, FUSED[name]), g.feeds)


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_op_that_no_program_takes_is_put_back(name):
    g = Graph()
    model = fused_scan(g, lambda b, h, x: b.Tan(FUSED[name](b, h, x)))
    weights = g.weights(1, 6, 4), g.weights(1, 6, 2)
    whole = g.model(g.nodes[0].output[1], g.GRU("x", *weights, hidden_size=2))
    whole.opset_import.add(domain="com.microsoft", version=1)
    (scan,) = (n for n in ort_recurrent.rewrite(whole).graph.node if n.op_type == "Scan")
    bodies = [node.attribute[0].g for node in (scan, model.graph.node[0])]
    assert len({tuple(sorted(node.op_type for node in body.node)) for body in bodies}) == 1
    check_rewrite(whole, g.feeds)


@pytest.mark.parametrize("attributes", [{"alpha": 1}, {"gain": 2.0}])
def test_a_fused_op_that_is_not_understood_stays(attributes):
    model = fused_scan(Graph(), lambda b, h, x: b.QuickGelu(h, **attributes, **ORT))
    assert ort_recurrent.rewrite(model) == model


def test_a_frame_that_ort_saved_is_one_node(tmp_path):
    g = Graph()
    x, h = g.input("x", g.random(1, 5), [1, 5]), g.input("h", g.random(1, 6), [1, 6])
    x = g.Relu(g.Gemm(x, g.weights(5, 5), g.weights(5)))
    h_next = gru_step(g, g.Mul(x, g.Sigmoid(x)), h, 5, 6)
    model = saved_by_ort(g.model(h_next), tmp_path)
    assert {"FusedGemm", "QuickGelu"} <= set(ops_in(model))
    assert check_rewrite(model, g.feeds) == ["TensorIterator"]
