"""ONNX's own node tests, in a form that the installed ORT loads."""

import contextlib
import functools
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case import node
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from helpers import declare, make_model, stock

ORT_ERRORS = (
    ort_state.Fail,
    ort_state.InvalidArgument,
    ort_state.InvalidGraph,
    ort_state.NotImplemented,
    ort_state.RuntimeException,
)
# The types that ORT takes from NumPy and gives back.
PLAIN_TYPES = {np.dtype(code) for code in "?bBhHiIqQefd"}


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list

    @property
    def ops(self):
        return {each.op_type for each in self.model.graph.node}

    def with_constants(self, names):
        """Return the case with these inputs as initializers."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.input[:]
        model.graph.input.extend(v for v in self.model.graph.input if v.name not in names)
        model.graph.initializer.extend(numpy_helper.from_array(self.feeds[n], n) for n in names)
        feeds = {name: value for name, value in self.feeds.items() if name not in names}
        return Case(self.name, model, feeds, self.expected)

    def with_parameters_constant(self):
        """All but the first input are most often weights, axes or bounds."""
        return self.with_constants(list(self.feeds)[1:])


@contextlib.contextmanager
def naming(case):
    """Say which case failed, in a test that runs many."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {case.name}, with {list(case.feeds)} given at run time")
        raise


@functools.cache
def newest_opset():
    """Return the last opset that both ONNX and ORT know."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        nodes = [helper.make_node("Neg", ["x"], ["y"])]
        try:
            stock(make_model(nodes, [declare("x")], [declare("y")], opset=opset))
        except ORT_ERRORS:
            continue
        return opset
    raise AssertionError("ORT loads no opset")


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_plain(value):
    return isinstance(value, np.ndarray) and value.dtype in PLAIN_TYPES


@functools.cache
def node_cases():
    """Return the cases whose inputs and outputs are plain tensors.

    ONNX writes each for the op's newest opset. Most hold in earlier ones too, so one that is too
    new gets the newest that ORT knows, and ORT refuses it if it is not valid there.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some overflow on purpose
        np.random.seed(0)
        collected = node.collect_testcases(None)
    cases = []
    for case in collected:
        inputs, outputs = ([_as_array(v) for v in values] for values in case.data_sets[0])
        if not all(map(_is_plain, inputs + outputs)):
            continue
        case.model.ir_version = 10
        for opset in case.model.opset_import:
            if not opset.domain:
                opset.version = min(opset.version, newest_opset())
        names = [value.name for value in case.model.graph.input]
        cases.append(Case(case.name, case.model, dict(zip(names, inputs, strict=True)), outputs))
    return cases
