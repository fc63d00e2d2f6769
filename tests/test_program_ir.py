"""The typed form of a program: storing it, reading it back and printing it."""

import doctest
from pathlib import Path

import onnx_ir as ir
import pytest

import ort_recurrent.program
from ort_recurrent.graph.nodes import Declined, all_nodes, attributes_of
from ort_recurrent.program.decoding import decode, is_program
from ort_recurrent.program.encoding import encode
from ort_recurrent.program.printer import program_text


def node_of(inputs, attributes, outputs=1):
    return ir.node(
        "TensorIterator", inputs, attributes, domain="ort_recurrent", num_outputs=outputs, name="it"
    )


def test_the_example_in_the_docstring():
    failed, attempted = doctest.testmod(ort_recurrent.program)
    assert attempted and not failed


def test_stored_programs_survive_reading_and_writing():
    models = [ir.load(path) for path in Path(__file__).parent.glob("stored/v1/**/*.onnx")]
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
