"""`enable` runs ONNX's LinearAttention and CausalConvWithState on our kernels."""

import copy
import json

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
import stateful_cases
from graphs import ops_in
from helpers import assert_close, assert_identical, enabled, options, run, stock
from node_cases import ORT_ERRORS
from samples import Sample

MAKERS = [stateful_cases.linear_attention, stateful_cases.causal_conv]


def sample(make, seed, **sizes):
    g = Sample(seed)
    return g.model(*make(g, {}, **sizes), opset=27), g.feeds


def in_orts_domain(model):
    twin = copy.deepcopy(model)
    twin.graph.node[0].domain = "com.microsoft"
    twin.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return twin


@pytest.fixture(autouse=True, scope="module")
def _needs_the_opset():
    try:
        stock(sample(MAKERS[0], 0)[0])
    except ORT_ERRORS:
        pytest.skip("this ORT does not load opset 27")


@pytest.mark.parametrize("make", MAKERS)
def test_it_equals_stock(make):
    for seed in range(40):
        model, feeds = sample(make, seed)
        try:
            expected = stock(model).run(None, feeds)
        except ORT_ERRORS:  # ORT spells the node out, and cannot do so for all
            expected = stock(in_orts_domain(model)).run(None, feeds)
        assert_close(enabled(model).run(None, feeds), expected)


@pytest.mark.parametrize("make", MAKERS)
def test_the_node_is_not_spelled_out(make, tmp_path):
    model, feeds = sample(make, 0)
    settings = ort_recurrent.enable(options())
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(model.SerializeToString(), settings)
    session.run(None, feeds)
    with open(session.end_profiling()) as file:
        ran = {event["args"]["op_name"] for event in json.load(file) if event["cat"] == "Node"}
    assert ran - {"Identity"} == set(ops_in(model))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("make", MAKERS)
def test_halves_are_computed_as_floats(make, dtype):
    for seed in range(10):
        model, feeds = sample(make, seed)
        halves = onnx.ModelProto()
        halves.CopyFrom(model)
        for value in halves.graph.input:
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        for wide, narrow in zip(model.graph.initializer, halves.graph.initializer, strict=True):
            values = onnx.numpy_helper.to_array(wide).astype(dtype)
            narrow.CopyFrom(onnx.numpy_helper.from_array(values, wide.name))
            wide.CopyFrom(onnx.numpy_helper.from_array(values.astype("f"), wide.name))
        feeds = {name: value.astype(dtype) for name, value in feeds.items()}
        expected = enabled(model).run(None, {k: v.astype("f") for k, v in feeds.items()})
        assert_identical(run(enabled(halves), feeds), [each.astype(dtype) for each in expected])


@pytest.mark.parametrize("rule", stateful_cases.RULES)
def test_a_prompt_has_the_bits_of_its_tokens_on_any_threads(rule):
    g = Sample()
    widths = {"q": 256, "k": 256, "v": 320, "decay": 4, "beta": 4}
    q, k, v, decay, beta = (g.input(n, g.random(1, 40, w, scale=0.1)) for n, w in widths.items())
    state = g.input("state", g.random(1, 4, 64, 80))
    inputs = q, k, v, state, decay if "gated" in rule else "", beta if "delta" in rule else ""
    heads = {"q_num_heads": 4, "kv_num_heads": 4}
    model = g.model(*g.LinearAttention(*inputs, outputs=2, update_rule=rule, **heads), opset=27)
    session, state, answers = enabled(model), g.feeds["state"], []
    for t in range(40):
        token = {name: g.feeds[name][:, t : t + 1] for name in widths}
        answer, state = session.run(None, token | {"state": state})
        answers.append(answer)
    for threads in (1, 2):
        whole = enabled(model, threads).run(None, g.feeds)
        assert_identical(whole, [np.concatenate(answers, 1), state])


@pytest.mark.parametrize(("make", "none"), list(zip(MAKERS, ["tokens", "length"], strict=True)))
def test_no_tokens_leave_the_state_as_it_was(make, none):
    for seed in range(10):
        model, feeds = sample(make, seed, **{none: 0})
        given = model.graph.node[0].input[3:4]
        output, state = enabled(model).run(None, feeds)
        assert output.size == 0
        np.testing.assert_array_equal(state, feeds[given[0]] if any(given) else 0)


@pytest.mark.parametrize(
    ("shapes", "rule", "message"),
    [
        ({"k": (1, 3, 8)}, "linear", r"its key must have shape \[1, 2, any\]"),
        ({"v": (1, 2, 7)}, "linear", "the 7 columns of its value are no positive multiple of 2"),
        ({"state": (1, 2, 4, 5)}, "linear", r"its state must have shape \[1, 2, 4, 4\]"),
        ({}, "gated", "its inputs decay and beta do not fit the update_rule 'gated'"),
    ],
)
def test_a_wrong_input_is_named(shapes, rule, message):
    g = Sample()
    shapes = {"q": (1, 2, 8), "k": (1, 2, 8), "v": (1, 2, 8), "state": (1, 2, 4, 4)} | shapes
    inputs = [
        g.input(name, g.random(*shape), [None] * len(shape)) for name, shape in shapes.items()
    ]
    heads = {"q_num_heads": 2, "kv_num_heads": 2}
    model = g.model(*g.LinearAttention(*inputs, outputs=2, update_rule=rule, **heads), opset=27)
    with pytest.raises(ORT_ERRORS, match=f"LinearAttention node.*{message}|update_rule"):
        enabled(model).run(None, g.feeds)


def test_an_attribute_that_no_rule_reads_leaves_the_node_to_ort():
    g = Sample()
    x, weights = g.input("x", g.random(1, 4, 3, 5)), g.weights(4, 1, 3, 3)
    node = g.CausalConvWithState(x, weights, outputs=2, ndim=2, **stateful_cases.ORTS)
    (decision,) = ort_recurrent.explain(g.model(*node))
    assert "has the attribute 'ndim'" in decision.reason
