"""ONNX's own node tests: of the ops that we replace, and of each op that we compile."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ort_recurrent
from graphs import ops_in
from helpers import GATES, assert_close, declare, enabled, stock
from internals import LOWERED_OPS
from node_cases import ORT_ERRORS, Case, naming, node_cases

# The others are ORT's or ours, and have no node tests.
COMPILED_OPS = sorted(op for op in LOWERED_OPS if onnx.defs.has(op))
# ONNX's cases for these are of kinds that we decline: casts to or from other floating types, a
# shape or a condition that is scanned, training, other factors, scattered indices, or a k of 3.
MOSTLY_DECLINED = {
    "Cast",
    "CastLike",
    "ConstantOfShape",
    "Dropout",
    "If",
    "Range",
    "Resize",
    "ScatterElements",
    "ScatterND",
    "TopK",
}
# ORT's transforms of these cases' values, which reach the hundreds, are off by about 1e-4.
TOLERANCES = {"DFT": 1e-3, "STFT": 1e-3}
NEED_CONSTANTS = {"BatchNormalization", "Conv", "ConvTranspose", "Upsample"}


def cases_of(op):
    return [case for case in node_cases() if case.ops == {op}]


@pytest.mark.parametrize("op", GATES)
def test_replaced_op(op):
    assert cases_of(op)
    for case in cases_of(op):
        assert_close(enabled(case.model).run(None, case.feeds), case.expected)


def in_one_step_scan(case):
    """Return the case as the body of a Scan over its inputs, each with a time axis of one."""
    body = onnx.GraphProto()
    body.CopyFrom(case.model.graph)
    feeds = {f"all_{name}": value[None] for name, value in case.feeds.items()}
    inputs = [declare(name, value.dtype, value.shape) for name, value in feeds.items()]
    # A Scan needs something to scan, even if the node reads constants alone.
    feeds["clock"] = np.zeros((1, 1), np.float32)
    inputs.append(declare("clock", shape=[1, 1]))
    body.input.append(declare("tick", shape=[1]))
    outputs = [
        declare(f"all_{value.name}", array.dtype)
        for value, array in zip(body.output, case.expected, strict=True)
    ]
    scan = helper.make_node(
        "Scan",
        list(feeds),
        [value.name for value in outputs],
        body=body,
        num_scan_inputs=len(feeds),
    )
    opset = max(9, case.model.opset_import[0].version)  # before that, Scan has a batch axis
    model = helper.make_model(
        helper.make_graph([scan], "scan", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=case.model.ir_version,
    )
    return Case(case.name, model, feeds, [array[None] for array in case.expected])


def compiles_and_agrees(case):
    """Return whether the Scan was compiled. It must give stock ORT's answers, or say why not."""
    scanned = in_one_step_scan(case)
    rewritten = ort_recurrent.rewrite(scanned.model)
    if "Scan" in ops_in(rewritten):
        (decision,) = ort_recurrent.explain(scanned.model)
        assert decision.reason, f"{case.name} is left as it is, without a reason"
        return False
    try:
        expected = stock(scanned.model).run(None, scanned.feeds)
    except ORT_ERRORS:
        expected = scanned.expected
    actual = enabled(rewritten).run(None, scanned.feeds)
    assert [array.dtype for array in actual] == [array.dtype for array in expected]
    with naming(case):
        assert_close(actual, expected, TOLERANCES.get(min(case.ops)))
    return True


def is_valid(case):
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False  # it needs an opset that ORT does not have yet
    return True


def in_float32(case):
    """Some ops have their cases in double, which is not compiled."""
    if case.ops & {"Cast", "CastLike"}:
        return case
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT

    def narrowed(array):
        return array.astype(np.float32) if array.dtype == np.float64 else array

    feeds = {name: narrowed(array) for name, array in case.feeds.items()}
    return Case(case.name, model, feeds, [narrowed(array) for array in case.expected])


@pytest.mark.parametrize("op", COMPILED_OPS)
def test_compiled_op(op):
    cases = [in_float32(case) for case in cases_of(op) if is_valid(case)]
    if not cases:
        pytest.skip("ONNX has no case for an opset that this ORT loads")
    at_run_time = sum(map(compiles_and_agrees, cases))
    as_constants = sum(compiles_and_agrees(case.with_parameters_constant()) for case in cases)
    if op in MOSTLY_DECLINED:
        return
    in_float = [case for case in cases if has_register_types(case)]
    assert as_constants >= max(1, len(in_float) / 2)
    if all(array.dtype == np.float32 for case in cases for array in case.feeds.values()):
        assert at_run_time > 0 or op in NEED_CONSTANTS


def has_register_types(case):
    first = next(iter(case.feeds.values()))
    return {first.dtype.name, case.expected[0].dtype.name} <= {"float32", "bool"}
