"""The typed form of a program: storing it, reading it back and printing it."""

import doctest

import numpy as np
import onnx_ir as ir
import pytest

import ort_recurrent.compiler.program
from helpers import ROOT, assert_close
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, attributes_of
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.decoding import decode, is_program
from ort_recurrent.compiler.program.encoding import encode
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.printer import program_text
from ort_recurrent.compiler.program.registers import FLOAT, INT64
from programs import execute, floats
from reference_programs import interpret


def node_of(inputs, attributes, outputs=1):
    return ir.node(
        "TensorIterator", inputs, attributes, domain="ort_recurrent", num_outputs=outputs, name="it"
    )


def test_the_example_in_the_docstring():
    failed, attempted = doctest.testmod(ort_recurrent.compiler.program)
    assert attempted and not failed


def test_stored_programs_survive_reading_and_writing():
    models = [ir.load(path) for path in ROOT.glob("tests/stored/v1/**/*.onnx")]
    nodes = [node for model in models for node in all_nodes(model.graph) if is_program(node)]
    assert nodes
    for node in nodes:
        program = decode(node)
        again = node_of(*encode(program), len(node.outputs))
        assert attributes_of(again)["instructions"] == attributes_of(node)["instructions"]
        assert program_text(decode(again)) == program_text(program)


NEGATION = {
    "instructions": ["Neg"],
    "operands": [1, 0],
    "integers": [0],
    "floats": [0.0, 0.0],
    "last_outputs": [0, 1],
}


@pytest.mark.parametrize(
    "fault",
    [
        {"operands": [1, 5]},
        {"operands": [-1, 0]},
        {"operands": [0], "instructions": ["Shape"], "integers": [3]},
        {"instructions": ["Slice"]},
        {"instructions": [3]},
        {"floats": [0.0]},
        {"last_outputs": [1, 1]},
        {"back_edges": [1, 1]},
        {"input_types": [8]},
        {"format_version": 1000},
    ],
)
def test_a_malformed_node_is_declined_by_name(fault):
    with pytest.raises(Declined, match="'it' does not hold a valid program"):
        decode(node_of([ir.Value(name="x")], NEGATION | fault))


def test_text_from_a_model_stays_text():
    node = node_of([ir.Value(name="x\n\x1b[2J")], NEGATION | {"instructions": ["Neg\r\u202e"]})
    lines = program_text(decode(node)).split("\n")
    assert len(lines) == 3
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize(("count", "limit", "steps"), [(5, 99, 5), (5, 0, 1), (2**62, 3, 3)])
def test_a_count_an_exit_and_an_inner_loop(count, limit, steps):
    inner = Builder()
    row, total = inner.input(ir.Value(), FLOAT, (4,)), inner.input(ir.Value(), FLOAT, (4,))
    summed = inner.elementwise("Add", inner.cumsum(row, 0), inner.elementwise("Sin", total))
    inner.program.sliced_inputs.append(SlicedInput(row, axis=0))
    inner.program.back_edges.append(BackEdge(total, summed))
    inner.program.outputs.append(StateOutput(total))

    b = Builder()
    x, h = b.input(ir.Value(name="x"), FLOAT, (3, 4)), b.input(ir.Value(name="h"), FLOAT, (4,))
    t = b.input(np.array(0), INT64, ())
    (new_h,) = b.loop(inner.program, {row: x, total: h})
    best = b.search("ArgMin", b.declare(new_h, (4,)), 0)
    new_t = b.elementwise("Add", t, 1)
    b.program.step_count = b.input(ir.Value(name="count"), INT64, ())
    b.program.continue_while = b.cast(b.elementwise("Less", new_t, limit), ir.DataType.BOOL)
    b.program.back_edges += [BackEdge(h, new_h), BackEdge(t, new_t)]
    b.program.outputs.append(ConcatenatedOutput(b.gather_elements(new_h, best, 0), axis=0))

    feeds = {"x": floats(3, 4), "h": floats(4), "count": np.array(count)}
    (expected,) = interpret(b.program, feeds)
    assert len(expected) == steps
    assert_close(execute(optimize(b.program), feeds), [expected.astype(np.float32)])
    sources, attributes = encode(b.program)
    values = [each if isinstance(each, ir.Value) else ir.Value() for each in sources]
    again = decode(node_of(values, attributes))
    assert encode(again)[1] == attributes
    assert "continue while" in program_text(again) and "    output 0" in program_text(again)


def test_a_declared_size_must_agree_with_the_derived_one_except_in_a_branch():
    b = Builder()
    x = b.elementwise("Neg", np.zeros((2, 3), np.float32))
    with pytest.raises(Declined, match="do not fit"):
        b.declare(x, (2, 4))
    b.is_in_branch = True
    assert b.declare(x, (2, 4)).shape == (2, 3)
