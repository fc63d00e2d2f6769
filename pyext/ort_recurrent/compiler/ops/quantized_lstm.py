"""The record of ORT's DynamicQuantizeLSTM, as a product over all steps and an inner loop.

ORT rounds the whole input by one scale, and in each step the whole batch's state by another. Our
own recurrent ops round each row alone, so they would give other answers.
"""

import numpy as np

from ort_recurrent.base.signatures import QUANTIZED_LSTM
from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.nodes import attributes_of
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.integer_products import LevelMatrix
from ort_recurrent.compiler.ops.quantization import dynamic_scale_and_zero
from ort_recurrent.compiler.ops.record import Op, Trait, Types, describes
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.layers import QuantizedLinear
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import FLOAT, Register

_X, _W, _R, _BIAS, _LENGTHS, _H, _C, _PEEPHOLES, _W_SCALE, _W_ZERO, _R_SCALE, _R_ZERO = range(12)
_GOES_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@describes(QUANTIZED_LSTM, traits=Trait.RECURRENT_LAYER)
class DynamicQuantizeLSTM(Op):
    limits = "constant weights and the default activations; no lengths, peepholes or clip"

    def types(self) -> Types:
        return [FLOAT] * len(self.node.outputs)

    def directions(self) -> list[bool]:
        name = self.attribute("direction", "forward")
        if not isinstance(name, str) or name not in _GOES_BACKWARDS:
            raise self.declined("is not valid")
        return _GOES_BACKWARDS[name]

    def hidden_size(self) -> int:
        size = self.attribute("hidden_size")
        if not isinstance(size, int) or size < 1:
            raise self.declined("is not valid")
        return size

    def shapes(self) -> list[Shape]:
        if self.input_rank() != 3:
            raise self.declined("is not valid")
        steps, batch, _ = self.input_shape()
        state = len(self.directions()), batch, self.hidden_size()
        return [(steps, *state), state, state]

    def lower(self, b: Emitter) -> list[Register]:
        self._check_is_plain()
        by_direction = [self._lower_direction(b, i) for i in range(len(self.directions()))]
        outputs = zip(*by_direction, strict=True)
        return [
            b.concat([b.unsqueeze(each, [axis]) for each in parts], axis)
            for axis, parts in zip((1, 0, 0), outputs, strict=True)
        ]

    def _check_is_plain(self) -> None:
        activations = ["Sigmoid", "Tanh", "Tanh"] * len(self.directions())
        usual = {"input_forget": 0, "activations": activations}
        for name, value in attributes_of(self.node).items():
            if name not in ("direction", "hidden_size") and value != usual.get(name):
                raise self.declined(f"has the attribute {name!r}")
        if self.optional(_LENGTHS) or self.optional(_PEEPHOLES):
            raise self.declined("has lengths or peepholes")
        if len(self.node.inputs) > _R_ZERO + 1 or self.fact().dtype != FLOAT:
            raise self.declined("is not valid")
        self.shapes()

    def _constant(self, index: int, *shapes: tuple[int, ...]) -> Array:
        """Return an input that has one of these shapes for each direction."""
        values = self.fact(index).constant
        if values is None:
            raise self.declined("has weights that are not constant")
        if values.shape not in [(len(self.directions()), *shape) for shape in shapes]:
            raise self.declined("is not valid")
        return values

    def _product(
        self, b: Builder, x: Register, index: int, direction: int, bias: Array | None = None
    ) -> Register:
        """Return x, rounded by its own range, times the matrix W or R."""
        width = 4 * self.hidden_size()
        inputs = (self.fact(index).size or 0) // (width * len(self.directions()))
        scale_index, zero_index = (_R_SCALE, _R_ZERO) if index == _R else (_W_SCALE, _W_ZERO)
        levels = self._constant(index, (inputs, width))
        scales = self._constant(scale_index, (), (width,))
        zeros = self._constant(zero_index, scales.shape[1:])
        # ORT refuses any others.
        usual_zero = 0 if zeros.dtype == np.int8 else zeros.flat[0]
        has_usual_zeros = zeros.ndim == 1 or (zeros == usual_zero).all()
        if scales.dtype != np.float32 or not inputs or not has_usual_zeros:
            raise self.declined("is not valid")
        matrix = LevelMatrix(self, levels[direction].T, np.asarray(zeros[direction]))
        weights = *matrix.operands(), np.resize(scales[direction], width)
        return b.apply(QuantizedLinear(), x, *dynamic_scale_and_zero(b, x), *weights, bias)

    def _first_state(self, b: Emitter, index: int, direction: int) -> Register:
        x, shape = b[self.input()], self.shapes()[1]
        if self.optional(index) is None:
            return b.expand(b.constant(0.0), b.sizes(shape[1:], x))
        if self.fact(index).dtype != FLOAT or self.input_shape(index)[2:] != shape[2:]:
            raise self.declined("is not known to have a state of its hidden size")
        # ORT refuses a state of any other shape, which the gates would broadcast. So does a Concat.
        state, zeros = b[self.input(index)], b.expand(b.constant(0.0), b.sizes(shape, x))
        state = b.slice(b.concat([state, zeros], 2), 2, 0, self.hidden_size())
        return b.squeeze(b.slice(state, 0, direction, direction + 1), [0])

    def _lower_direction(self, b: Emitter, direction: int) -> list[Register]:
        """Return Y and the last states, without their axis of directions."""
        hidden, bias = self.hidden_size(), None
        if self.optional(_BIAS):
            biases = self._constant(_BIAS, (8 * hidden,))
            if biases.dtype != np.float32:
                raise self.declined("is not valid")
            bias = biases[direction].reshape(2, -1).sum(axis=0)
        projected = self._product(b, b[self.input()], _W, direction, bias)
        first = [self._first_state(b, index, direction) for index in (_H, _C)]

        body, batch = Builder(), self.input_shape()[1]
        frame = body.input(self.input(), FLOAT, (batch, 4 * hidden))
        h, c = (body.input(self.input(), FLOAT, (batch, hidden)) for _ in first)
        sums = body.elementwise("Add", frame, self._product(body, h, _R, direction))
        next_h, next_c = _gates(body, sums, c, hidden)
        program = body.program
        if self.directions()[direction]:
            program.sliced_inputs = [SlicedInput(frame, 0, start=-1, end=0, stride=-1)]
        else:
            program.sliced_inputs = [SlicedInput(frame, 0)]
        program.back_edges = [BackEdge(h, next_h), BackEdge(c, next_c)]
        stacked = ConcatenatedOutput(next_h, 0, program.sliced_inputs[0].stride)
        program.outputs = [stacked, StateOutput(h), StateOutput(c)]
        optimize(program)

        operands = {frame: projected, h: first[0], c: first[1]}
        operands |= {r: b.constant(r.constant) for r in program.inputs() if r.constant is not None}
        shapes = [(self.input_shape()[0], batch, hidden), (batch, hidden), (batch, hidden)]
        y, *last = map(b.declare, b.loop(program, operands), shapes)
        # After no steps, ORT gives zeros and not the first state.
        has_steps = b.elementwise("Greater", b.integer(shapes[0][0], projected), 0)
        return [y, *(b.elementwise("Where", has_steps, state, 0.0) for state in last)]


def _gates(b: Builder, sums: Register, c: Register, hidden: int) -> tuple[Register, Register]:
    """Return the next h and c, given the sums in ONNX's order: input, output, forget and cell."""
    sigmoids = b.elementwise("Sigmoid", b.slice(sums, 1, 0, 3 * hidden))
    i, o, f = (b.slice(sigmoids, 1, k * hidden, (k + 1) * hidden) for k in range(3))
    candidate = b.elementwise("Tanh", b.slice(sums, 1, 3 * hidden, 4 * hidden))
    next_c = b.elementwise("MulAdd", c, f, b.elementwise("Mul", i, candidate))
    return b.elementwise("Mul", o, b.elementwise("Tanh", next_c)), next_c
