"""Random typed programs: their shapes, their stored form and their passes."""

import numpy as np
import onnx_ir as ir
import pytest

from ort_recurrent.compiler.program.decoding import decode
from ort_recurrent.compiler.program.encoding import encode
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.printer import program_text
from random_programs import Maker, assert_close
from reference_programs import interpret

BATCHES = [range(first, first + 100) for first in range(0, 600, 100)]


def node_of(program):
    sources, attributes = encode(program)
    inputs = [
        ir.Value(name=f"c{i}", const_value=ir.tensor(each))
        if isinstance(each, np.ndarray)
        else each
        for i, each in enumerate(sources)
    ]
    outputs = [ir.Value(name=f"y{i}") for i in range(len(program.outputs))]
    return ir.node("TensorIterator", inputs, attributes, domain="ort_recurrent", outputs=outputs)


@pytest.mark.parametrize("seeds", BATCHES)
def test_derived_types_and_shapes_hold(seeds):
    for seed in seeds:
        for register, value in Maker(seed).values.items():
            assert (register.type == ir.DataType.INT64) == (value.dtype == np.int64), seed
            if register.shape is not None:
                sizes = zip(register.shape, value.shape, strict=True)
                assert all(own == real for own, real in sizes if isinstance(own, int)), seed


@pytest.mark.parametrize("seeds", BATCHES)
def test_a_program_survives_being_stored(seeds):
    for seed in seeds:
        program = Maker(seed).program
        again = decode(node_of(program))
        assert encode(again)[1] == encode(program)[1], seed
        assert len(program_text(again).split("\n")) == len(program_text(program).split("\n"))


@pytest.mark.parametrize("seeds", BATCHES)
def test_passes_keep_the_outputs(seeds):
    for seed in seeds:
        made = Maker(seed, length=15)
        expected = interpret(made.program, made.feeds)
        assert_close(interpret(optimize(made.program), made.feeds), expected, f"seed {seed}")
