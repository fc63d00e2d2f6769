"""Seeded random programs over every instruction, port and type of the format.

A `Maker` works out the first step's values as it goes, so it knows what fits. It keeps results well
conditioned: only exact values meet a step function, and large ones are squashed.
"""

import math

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.geometry import END, Padding, Sweep
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.convolutions import Divisor, Pool
from ort_recurrent.compiler.program.instructions.layers import LogSoftmax, Softmax
from ort_recurrent.compiler.program.instructions.moves import PadMode
from ort_recurrent.compiler.program.instructions.resizing import SizeOf, SizesIn
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    LastOutput,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import BOOL, FLOAT, INT64
from reference_programs import REDUCTIONS, WITH_PARAMETERS, evaluate, widened

INT32 = ir.DataType.INT32
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33]
SMOOTH = ["Erf", "Sin", "Cos", "Atan", "Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "IsNaN"]
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
# Each gives an exact result of exact operands, as moves do.
EXACT = {
    *("Floor", "Ceil", "Round", "Neg", "Abs", "Sign", "Min", "Max", "Clip", "Where", "Relu"),
    *("Slice", "Transpose", "Squeeze", "Unsqueeze", "Reshape", "Expand", "Concat", "Pad"),
    *("Window", "Gather", "Choose", "MaxPool", "ReduceMax", "ReduceMin", "Cast"),
}


def assert_close(actual, expected, note):
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        tolerance = 1e-4 * max(np.abs(want).max(initial=0), 1) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            got, want, rtol=0, atol=tolerance, strict=True, err_msg=f"output {index} of {note}"
        )


class Maker(Builder):
    def __init__(self, seed, is_large=False, length=None):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.most_elements = 600_000 if is_large else 3000
        self.sizes = SIZES + [64, 129, 300] * 2 * is_large
        self.feeds, self.values, self.inexact, self.pool = {}, {}, set(), []
        self.steps = self.pick([None, None, 1, 2, 5] + [70] * (not is_large))
        self._start()
        for _ in range(length or self.number(1, 10)):
            self._grow()
        self._finish()

    # Chance

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, choices):
        return choices[self.number(0, len(choices) - 1)]

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def some_shape(self):
        while True:
            shape = [self.pick(self.sizes) for _ in range(self.number(1, 4))]
            if self.most_elements // 3000 <= math.prod(shape) <= self.most_elements:
                return shape

    def some_axis(self, x):
        rank = self.values[x].ndim
        return self.number(-rank, rank - 1)

    def some_axes(self, x):
        rank = self.values[x].ndim
        return sorted(self.rng.permutation(rank)[: self.number(1, rank)].tolist())

    def array(self, shape, kind=FLOAT):
        whole = self.rng.integers(-8, 9, shape)
        return np.asarray({FLOAT: whole / 4, BOOL: whole > 0}.get(kind, whole), kind.numpy())

    def weights(self, *shape, depth=1):
        return np.asarray(self.rng.normal(size=shape) / math.sqrt(depth), np.float32)

    # Registers

    def add_instruction(self, operation, *operands):
        instruction = super().add_instruction(operation, *operands)
        for each in instruction.reads:
            if each not in self.values:
                self.values[each] = widened(each.constant, each.type)
        with np.errstate(all="ignore"):
            arrays = evaluate(
                operation, [each and self.values[each] for each in instruction.operands]
            )
        self.values.update(zip(instruction.results, arrays, strict=True))
        keeps_exact = operation.name in EXACT and self.inexact.isdisjoint(instruction.reads)
        if instruction.result.type == FLOAT and not keeps_exact:
            self.inexact.update(instruction.results)
        return instruction

    def feed(self, tensor, seen=None):
        name, seen = f"x{len(self.feeds)}", tensor if seen is None else seen
        self.feeds[name] = tensor
        shape = [None if self.maybe(0.1) else size for size in seen.shape]
        register = self.input(ir.Value(name=name), ir.DataType.from_numpy(tensor.dtype), shape)
        self.values[register] = widened(seen, register.type)
        return register

    def sliced(self, shape, kind):
        axis, stride = self.number(0, len(shape)), self.pick([1, 1, -1])
        port = {"stride": stride, "keeps_axis": any(shape[axis : axis + 1]) and self.maybe(0.3)}
        parts = [self.array(shape, kind) for _ in range(self.steps)]
        if port["keeps_axis"]:
            port |= {"part_size": shape[axis], "stride": stride * shape[axis]}
        tensor = (np.concatenate if port["keeps_axis"] else np.stack)(parts[::stride], axis)
        margin = self.pick([0, 0, 1])
        tensor = np.pad(
            tensor, [(margin, margin) if a == axis else (0, 0) for a in range(tensor.ndim)]
        )
        start, end = (margin, -1 - margin)[::stride]
        register = self.feed(tensor, parts[0])
        self.program.sliced_inputs.append(SlicedInput(register, axis, start, end, **port))
        return register

    def fresh(self, shape, kind=FLOAT):
        """Return a new constant or input, which may be a transposed or strided view."""
        shape = list(shape)
        if len(shape) > 1 and self.maybe(0.2):
            order = self.rng.permutation(len(shape))
            stored = self.fresh([shape[axis] for axis in order], kind)
            return self.transpose(stored, np.argsort(order).tolist())
        if shape and math.prod(shape) < 3000 and self.maybe(0.1):
            return self.slice(self.fresh([*shape[:-1], 2 * shape[-1]], kind), -1, 1, END, 2)
        if self.maybe(0.3):
            register = self.constant(self.array(shape, kind))
            self.values[register] = widened(register.constant, kind)
            return register
        kind = INT32 if kind == INT64 and self.maybe(0.3) else kind
        is_sliced = self.steps and self.maybe()
        return self.sliced(shape, kind) if is_sliced else self.feed(self.array(shape, kind))

    def known(self, integers):
        """Return int64 values that the planner knows: a constant, or a keyed input."""
        array = np.array(integers, np.int64)
        if self.maybe():
            return self.constant(array)
        self.program.keyed_inputs.append(self.feed(array))
        return self.program.keyed_inputs[-1]

    def take(self, *kinds, ranks=range(1, 6), exact=False):
        """Return a register that fits, most likely a recent one."""
        fitting = [
            each
            for each in self.pool
            if each.type in (kinds or (FLOAT, INT64, BOOL))
            and self.values[each].ndim in ranks
            and not (exact and each in self.inexact)
        ]
        if fitting:
            return fitting[-1] if self.maybe(0.6) else self.pick(fitting)
        shape = [self.pick(SIZES[:8]) for _ in range(self.pick(ranks))]
        return self.fresh(shape, kinds[0] if kinds else FLOAT)

    def beside(self, x, kind=None):
        """Return a register that broadcasts to x, and is exact if x is."""
        kind, shape = kind or x.type, self.values[x].shape
        alike = [
            each
            for each in self.pool
            if (each.type, self.values[each].shape) == (kind, shape)
            and (x in self.inexact or each not in self.inexact)
        ]
        if alike and self.maybe():
            return self.pick(alike)
        tail = shape[self.number(0, len(shape)) if self.maybe() else 0 :]
        return self.fresh([1 if self.maybe(0.3) else size for size in tail], kind)

    def positive(self, x):
        return self.elementwise("Add", self.elementwise("Abs", x), 1 if x.type == INT64 else 0.5)

    def shaped(self, rank):
        """Return a float register of that rank, by adding or merging axes."""
        x = self.take(FLOAT)
        shape = self.values[x].shape
        if len(shape) < rank:
            return self.unsqueeze(x, range(rank - len(shape)))
        return self.reshape(x, [-1, *shape[len(shape) - rank + 1 :]]) if len(shape) > rank else x

    # The whole program

    def _start(self):
        shape = self.some_shape()
        first = self.sliced(shape, FLOAT) if self.steps else self.feed(self.array(shape))
        self.pool.append(first)
        self.states = []
        for _ in range(self.number(0, 2) if self.steps else 0):
            kind = self.pick([FLOAT, FLOAT, FLOAT, INT64, BOOL])
            self.states.append(self.feed(self.array(shape, kind)))
            self.inexact.update(self.states[-1:] if kind == FLOAT else [])
        self.pool += self.states

    def _grow(self):
        rules = [name for name in vars(Maker) if name.startswith("_some_")]
        result = getattr(self, self.pick(rules + ["_some_arithmetic"] * 3))()
        value = self.values[result]
        if not 0 < value.size <= self.most_elements or value.ndim > 5:
            return
        if result.type == FLOAT and abs(value).max() > 8:
            result = self.elementwise("Softsign", result)
        elif result.type == INT64:
            result = self.elementwise("FMod", result, 11) if abs(value).max() > 50 else result
        self.pool.append(result)

    def _next_value(self, state):
        shape = self.values[state].shape
        if self.maybe(0.2):
            return self.pick([each for each in self.states if each.type == state.type])
        if state.type != FLOAT:
            name = "Xor" if state.type == BOOL else "Sub"
            return self.elementwise(name, state, self.beside(state))
        if self.maybe(0.2):  # a delay line
            axis = self.some_axis(state)
            return self.concat(
                [self.slice(state, axis, 1), self.slice(self.pool[0], axis, 0, 1)], axis
            )
        update = self.take(FLOAT)
        if self.values[update].shape != shape:
            update = self.reduce("ReduceMean", update, range(self.values[update].ndim), False)
        # Small gains keep rounding errors from growing with the steps.
        gentle = self.elementwise("Tanh", self.elementwise("Affine", update, alpha=0.1))
        return self.elementwise("MulAdd", state, 0.5, gentle)

    def _finish(self):
        program = self.program
        for state in self.states:
            program.back_edges.append(BackEdge(state, self._next_value(state)))
            if self.maybe(0.7):
                program.outputs.append(StateOutput(state))
        for x in [self.pool[-1], *(each for each in self.pool if self.maybe(0.25))]:
            rank = self.values[x].ndim
            if self.steps and self.maybe(0.8):
                adds_axis = not rank or self.maybe(0.7)
                axis = self.number(0, rank if adds_axis else rank - 1)
                program.outputs.append(
                    ConcatenatedOutput(x, axis, self.pick([1, 1, -1]), adds_axis)
                )
            else:
                program.outputs.append(LastOutput(x))
            if x not in self.inexact and self.maybe(0.2):
                program.outputs[-1].type = self.pick([FLOAT, INT32, INT64, BOOL])

    # One rule for each family of instructions

    def _some_function(self):
        x, name = self.take(FLOAT), self.pick([*SMOOTH, *WITH_PARAMETERS])
        if name in WITH_PARAMETERS:
            return self.elementwise(name, x, alpha=self.pick([0.25, -1.5]), beta=0.5)
        return self.elementwise(name, x)

    def _some_partial_function(self):
        x, name = self.take(FLOAT), self.pick(["Reciprocal", "Sqrt", "Log", "Exp", "Pow"])
        if name == "Pow":
            exponent = self.pick([2.0, 2, 3, -1.5, self.elementwise("Tanh", self.beside(x))])
            return self.elementwise(name, self.positive(x), exponent)
        return self.elementwise(
            name, self.elementwise("Sin", x) if name == "Exp" else self.positive(x)
        )

    def _some_arithmetic(self):
        x = self.take(FLOAT, INT64)
        names = ["Add", "Add", "Sub", "Mul", "Mul", "Div", "Min", "Max", "Neg", "Abs", "Clip"]
        name = self.pick(names + ["PRelu", "MulAdd"] * (x.type == FLOAT))
        count = {"Neg": 0, "Abs": 0, "Clip": 2, "MulAdd": 2}.get(name, 1)
        others = [self.beside(x) for _ in range(count)]
        if name == "Div":
            return self.elementwise(name, x, self.positive(*others))
        return self.elementwise(name, *[x, *others][:: self.pick([1, -1])])

    def _some_step_function(self):
        x = self.take(self.pick([FLOAT, INT64]), exact=True)
        own = ["Floor", "Ceil", "Round", "IsNonzero"] if x.type == FLOAT else ["FloorDiv", "Mod"]
        name = self.pick([*own, *COMPARISONS, "Sign", "FMod"])
        if name in ("FloorDiv", "Mod", "FMod"):
            divisor = self.positive(self.beside(x))
            return self.elementwise(name, x, self.elementwise(self.pick(["Neg", "Abs"]), divisor))
        return self.elementwise(name, x, *[self.beside(x)] * (name in COMPARISONS))

    def _some_logic(self):
        name = self.pick(["Not", "And", "Or", "Xor", "Where", "Where"])
        if name == "Where":
            x = self.take()
            return self.elementwise(name, self.beside(x, BOOL), x, self.beside(x))
        x = self.take(BOOL)
        return self.elementwise(name, x, *[self.beside(x)] * (name != "Not"))

    def _some_cast(self):
        return self.cast(self.take(exact=True), self.pick([FLOAT, INT32, INT64, BOOL]))

    def _some_shape_arithmetic(self):
        x = self.take()
        size = self.gather(self.shape(x), self.some_axis(x), 0)
        if self.maybe():
            return self.range(self.known(self.number(-3, 0)), size, self.number(1, 3))
        return self.reshape(x, [SizesIn(self.unsqueeze(size, [0])), -1])

    def _some_slice(self):
        x = self.take()
        axis, step = self.some_axis(x), self.pick([1, 1, 1, 2, 3, -1, -2])
        size = self.values[x].shape[axis]
        start, end = sorted(self.rng.integers(0, size, 2).tolist())[:: 1 if step > 0 else -1]
        start -= self.pick([0, size])
        end = self.pick([end + 1, END]) if step > 0 else self.pick([end, -END])
        return self.slice(x, axis, self.known(start) if self.maybe(0.15) else start, end, step)

    def _some_transpose(self):
        x = self.take()
        return self.transpose(x, self.rng.permutation(self.values[x].ndim).tolist())

    def _some_reshape(self):
        x = self.take()
        shape = self.values[x].shape
        if 1 in shape and self.maybe():
            return self.squeeze(x, [shape.index(1)])
        if self.maybe(0.3):
            return self.unsqueeze(x, [self.some_axis(x)])
        first = self.pick([SizeOf(x, 0), SizesIn(self.known([0]), zero_copies=True)])
        choices = [first, -1], [-1, shape[-1]], [SizeOf(x, len(shape) - 1), -1], shape[::-1]
        return self.reshape(x, self.pick(choices))

    def _some_expand(self):
        x = self.take()
        sizes = [SizeOf(x, axis) for axis in range(self.values[x].ndim)]
        return self.expand(self.beside(x), [2] * self.maybe(0.3) + sizes)

    def _some_concat(self):
        x = self.take()
        axis, pieces = self.some_axis(x), [x]
        for _ in range(self.number(0, 2)):
            shape = list(self.values[x].shape)
            shape[axis] = self.number(0, 3)
            pieces.append(self.pick([x, self.slice(x, axis, 1), self.fresh(shape, x.type)]))
        return self.concat(pieces[:: self.pick([1, -1])], axis)

    def _some_pad(self):
        x, mode, borders = self.take(), self.pick([PadMode.CONSTANT, *PadMode]), []
        for axis in self.some_axes(x):
            size = self.values[x].shape[axis]
            least = -1 if size > 5 else 0
            most = min(3, size - 1) if mode in (PadMode.REFLECT, PadMode.WRAP) else 3
            borders.append((axis, self.number(least, most), self.number(least, most)))
        has_fill = mode == PadMode.CONSTANT and self.maybe()
        return self.pad(x, borders, mode, self.fresh([], x.type) if has_fill else None)

    def _some_window(self):
        x, dilation = self.take(), self.number(1, 2)
        axis = self.some_axis(x)
        size = self.number(1, min(5, (self.values[x].shape[axis] - 1) // dilation + 1))
        return self.window(x, axis, size, self.number(1, 3), dilation)

    def _some_gather(self):
        x = self.take()
        axis = self.some_axis(x)
        size = self.values[x].shape[axis]
        if self.maybe(0.3):
            indices = np.arange(self.number(1, 3))[:, None] + np.arange(0, size, 2)[:4]
            return self.gather(x, self.pick([indices, indices.T, indices[0]]) % size, axis)
        shape = [self.number(1, 3) for _ in range(self.number(0, 2))]
        indices = self.elementwise("FMod", self.fresh(shape, INT64), size)
        return self.gather(x, self.cast(indices, FLOAT) if self.maybe(0.3) else indices, axis)

    def _some_choice(self):
        x = self.take()
        condition = self.elementwise("Equal", self.known(self.number(0, 1)), 1)
        return self.choose(condition, x, self.take(x.type))

    def _some_reduction(self):
        name = self.pick(list(REDUCTIONS))
        x = self.take(FLOAT, *[INT64] * (name not in ("ReduceMean", "ReduceSumSquare")))
        axes = self.some_axes(x)
        count = math.prod(self.values[x].shape[axis] for axis in axes)
        if name == "ReduceProd" and (x.type == INT64 or count > 1000):
            # Each factor adds a rounding error, unless it is a whole number.
            x = self.elementwise("Sign", self.positive(x) if x.type == FLOAT else x)
        elif name == "ReduceProd":
            x = self.elementwise("Affine", x, alpha=0.2 / count, beta=1)
        elif name == "ReduceSum" and x.type == FLOAT:
            x = self.elementwise("Affine", x, alpha=1 / math.sqrt(count))
        return self.reduce(name, x, axes, self.maybe())

    def _some_layer_norm(self):
        x = self.take(FLOAT)
        scale, bias = (self.beside(x) if self.maybe() else None for _ in range(2))
        return self.layer_norm(x, self.some_axes(x), 0.125, scale, bias)

    def _some_softmax(self):
        x = self.take(FLOAT)
        return self.apply(self.pick([Softmax, LogSoftmax])(tuple(self.some_axes(x))), x)

    def _some_matmul(self):
        x, other = self.take(FLOAT), [self.pick(SIZES)]
        *batch, depth = self.values[x].shape
        stack = self.pick([[], [1 if self.maybe(0.3) else size for size in batch[:-1]]])
        x = self.elementwise("Affine", x, alpha=depth**-0.5) if depth > 8 else x
        if batch and self.maybe(0.3):
            return self.matmul(self.fresh(self.pick([stack + other, []]) + batch[-1:]), x)
        return self.matmul(x, self.fresh([*stack, depth, *other] if self.maybe(0.8) else [depth]))

    def _outputs_for(self, x, axis):
        """Return a number of output channels that keeps the result from being huge."""
        shape = self.values[x].shape
        room = self.most_elements // max(math.prod(shape) // shape[axis], shape[axis])
        return min(self.pick(self.sizes), max(room, 1))

    def _some_linear(self):
        x = self.take(FLOAT)
        outputs, depth = self._outputs_for(x, -1), self.values[x].shape[-1]
        bias = self.weights(outputs) if self.maybe() else None
        return self.linear(x, self.weights(outputs, depth, depth=depth), bias)

    def _sweeps(self, x, most_padding):
        """Return a kernel's sizes and its sweeps, such that it fits x."""
        kernel, sweeps = [], []
        for length in self.values[x].shape[2:]:
            size, dilation = self.pick([1, 1, 2, 3, 3, 5]), self.pick([1, 1, 2])
            before, after = (self.number(0, most_padding(size)) * self.maybe() for _ in range(2))
            if (size - 1) * dilation >= length + before + after:
                size, before, after = 1, 0, 0
            kernel.append(size)
            sweeps.append(Sweep(self.pick([1, 1, 2, 3]), dilation, before, after))
        return kernel, sweeps

    def _some_convolution(self):
        x = self.shaped(self.number(3, 4))
        channels = self.values[x].shape[1]
        groups = self.pick([1, channels, math.gcd(channels, 4)])
        inputs, outputs = channels // groups, max(self._outputs_for(x, 1) // groups, 1)
        kernel, sweeps = self._sweeps(x, lambda size: size)
        depth = inputs * math.prod(kernel)
        bias = self.weights(groups * outputs) if self.maybe() else None
        if self.maybe(0.65):
            weights = self.weights(groups * outputs, inputs, *kernel, depth=depth)
            padding = self.pick([Padding.EXPLICIT] * 4 + list(Padding))
            return self.conv(x, weights, bias, sweeps, groups, padding)
        cuts = [(self.number(-1, size // 2), self.number(-1, (size - 1) // 2)) for size in kernel]
        sweeps = [Sweep(*sweep[:2], *cut) for sweep, cut in zip(sweeps, cuts, strict=True)]
        weights = self.weights(channels, outputs, *kernel, depth=depth)
        return self.conv_transpose(x, weights, bias, sweeps, groups)

    def _some_pool(self):
        x = self.shaped(self.number(3, 4))
        kernel, sweeps = self._sweeps(x, lambda size: size // 2)
        # Every window must meet the input.
        sweeps = [
            s._replace(dilation=1) if min(self.values[x].shape[2:]) < 3 else s for s in sweeps
        ]
        padding = self.pick([Padding.EXPLICIT] * 4 + list(Padding))
        ceil_mode = padding == Padding.EXPLICIT and self.maybe(0.3)
        name = self.pick(["MaxPool", "AveragePool"])
        divisor = self.pick(list(Divisor)) if name == "AveragePool" else Divisor.INPUT
        return self.apply(Pool(name, tuple(kernel), tuple(sweeps), padding, ceil_mode, divisor), x)

    def _some_recurrence(self):
        kind, gates = self.pick([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
        is_cell = self.maybe()
        x = self.shaped(2 if is_cell else 3)
        rows, *_, depth = self.values[x].shape
        hidden, directions = min(self._outputs_for(x, -1), 33), [] if is_cell else [1]
        states = [self.fresh([rows, *directions, hidden]) for _ in range(1 + (kind == "LSTM"))]
        w = self.weights(*directions, gates * hidden, depth, depth=depth)
        r = self.weights(*directions, gates * hidden, hidden, depth=9 * hidden)
        operands = [x, *states, *[None] * len(directions), w, r, self.weights(*r.shape[:-1])]
        op = kind + ("Cell" if is_cell else "Sequence")
        return self.pick(self.recurrent(op, operands, {"hidden_size": hidden}))
