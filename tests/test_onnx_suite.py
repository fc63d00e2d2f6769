"""The LSTM, GRU and RNN cases of ONNX's own backend suite."""

import importlib

import numpy as np
import pytest
from onnx.backend.test.case import node

from helpers import assert_close, enabled

for name in ("lstm", "gru", "rnn"):
    # Importing a module builds its cases; `collect_testcases` would build every op's.
    importlib.import_module(f"{node.__name__}.{name}")
CASES = {case.name: case for case in node._NodeTestCases}


def test_the_suite_has_each_op():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} >= {"LSTM", "GRU", "RNN"}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]
    for inputs, expected in case.data_sets:
        feeds = {v.name: np.asarray(x) for v, x in zip(case.model.graph.input, inputs, strict=True)}
        assert_close(enabled(case.model).run(None, feeds), expected)
