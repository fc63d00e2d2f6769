"""Reading a program, of any format version so far, from a TensorIterator node."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ort_recurrent._core import MAX_NESTING
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.signatures import DOMAIN, FORMAT_VERSION, PROGRAM_OPS
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import Declined, attributes_of, describe
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions import (
    control,
    convolutions,
    layers,
    moves,
    resampling,
    resizing,
    searches,
)
from ort_recurrent.compiler.program.instructions.elementwise import Cast, Elementwise
from ort_recurrent.compiler.program.instructions.moves import groups_of
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    LastOutput,
    Output,
    Program,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import (
    FLOAT,
    TENSOR_TYPES,
    Operation,
    Register,
    Source,
)

Sizes = Sequence[Int | None] | None

_CLASSES: dict[str, type[Operation]] = {
    each.__name__: each
    for each in (
        *(Cast, moves.Range, moves.Slice, moves.Transpose, moves.Squeeze, moves.Unsqueeze),
        *(moves.Concat, moves.Pad, moves.Window, moves.Gather),
        *(control.Choose, control.FirstStep, control.Fail),
        *(layers.IntegerLinear, layers.QuantizedLinear, layers.LinearAttention, layers.CausalConv),
        *(
            resizing.Reshape,
            resizing.Expand,
            layers.LayerNorm,
            layers.Softmax,
            layers.LogSoftmax,
            layers.MatMul,
            layers.Linear,
        ),
        *(layers.RepairProduct, layers.RepairFourier),
        *(convolutions.Conv, convolutions.ConvTranspose),
        *(searches.CumSum, searches.Put, searches.Scatter, searches.GatherElements),
        *(resampling.GridSample, resampling.Resize),
    )
}
_CLASSES |= {"Shape": moves.ShapeOf, "MaxPool": convolutions.Pool, "AveragePool": convolutions.Pool}
_CLASSES |= {"ArgMax": searches.Search, "ArgMin": searches.Search}


def is_program(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in PROGRAM_OPS


def _declared_shape(value: ir.Value) -> Sizes:
    if value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def _initializer(value: ir.Value) -> Array | None:
    if value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def decode(
    node: ir.Node,
    shape_of: Callable[[ir.Value], Sizes] = _declared_shape,
    constant_of: Callable[[ir.Value], Array | None] = _initializer,
) -> Program:
    """Return the program that a node holds, or raise Declined if it is malformed.

    The two functions say what is known of the node's inputs; by default, what the model declares.
    """
    try:
        tensors = []
        for value in node.inputs:
            if value is None:
                raise ValueError("an input is left out")
            tensors.append(_Tensor(value, shape_of(value), constant_of(value)))
        return _Reader(attributes_of(node), tensors, len(node.outputs)).read()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        reraise_interrupt(error)
        raise Declined(f"{describe(node)} does not hold a valid program: {error}") from error


class _Tensor(NamedTuple):
    source: Source
    shape: Sizes
    constant: Array | None


class _Reader:
    def __init__(
        self, given: dict[str, Any], tensors: list[_Tensor], output_count: int, depth: int = 0
    ) -> None:
        self.given, self.tensors = given, tensors
        self.output_count, self.depth = output_count, depth
        self.registers: list[Register] = []
        if self.given.get("format_version", 1) > FORMAT_VERSION:
            raise ValueError("its format is newer than this release; upgrade ort-recurrent")

    def read(self) -> Program:
        program = self._read(states_keep_shapes=True)
        if any(edge.state.shape != edge.next.shape for edge in program.back_edges):
            program = self._read(states_keep_shapes=False)
        return program

    def _read(self, states_keep_shapes: bool) -> Program:
        builder = Builder(Program(max_steps=self.given.get("max_steps")))
        program = builder.program
        self._read_inputs(builder, states_keep_shapes)
        self._read_instructions(builder)
        for state, following in self._records("back_edges", 2):
            program.back_edges.append(BackEdge(self._input(state), self._register(following)))
        program.keyed_inputs = [self._input(number) for number in self._list("keyed_inputs")]
        if "step_count" in self.given:
            program.step_count = self._input(self.given["step_count"])
            program.step_count.constant = None  # it must stay a register of its own
        if "continue_while" in self.given:
            program.continue_while = self._register(self.given["continue_while"])
        program.outputs = self._outputs(program)
        return program

    def _list(self, name: str) -> list[Any]:
        return list(self.given.get(name, ()))

    def _records(self, name: str, width: int) -> list[tuple[Any, ...]]:
        return groups_of(self._list(name), width)

    def _counted(self, name: str) -> list[list[int]]:
        numbers, records, start = self._list(name), [], 0
        while start < len(numbers):
            end = start + 1 + numbers[start]
            if not start < end <= len(numbers):
                raise ValueError(f"a count in {name} is wrong")
            records.append(numbers[start + 1 : end])
            start = end
        return records

    def _types(self, name: str, count: int) -> list[ir.DataType]:
        types = [ir.DataType(number) for number in self._list(name)] or [FLOAT] * count
        if len(types) != count or not set(types).issubset(TENSOR_TYPES):
            raise ValueError(f"{name} is wrong")
        return types

    def _register(self, number: int) -> Register:
        if not 0 <= number < len(self.registers):
            raise ValueError(f"there is no register {number}")
        return self.registers[number]

    def _input(self, number: int) -> Register:
        if number >= len(self.tensors):
            raise ValueError(f"there is no input {number}")
        return self._register(number)

    def _read_inputs(self, builder: Builder, states_keep_shapes: bool) -> None:
        self.registers = []
        types = self._types("input_types", len(self.tensors))
        for (source, declared, constant), kind in zip(self.tensors, types, strict=True):
            shape = declared if constant is None else constant.shape
            self.registers.append(builder.input(source, kind, shape))
            self.registers[-1].constant = constant
        for number, axis, start, end, stride, size, keeps in self._records("sliced_inputs", 7):
            register = self._input(number)
            port = SlicedInput(register, axis, start, end, stride, size, bool(keeps))
            builder.program.sliced_inputs.append(port)
            register.constant = None
            if register.shape is not None:
                part = list(register.shape)
                part[axis] = size
                if not keeps:
                    del part[axis]
                register.shape = tuple(part)
        for number, _ in self._records("back_edges", 2):
            state = self._input(number)
            state.constant = None
            state.shape = state.shape if states_keep_shapes else None

    def _read_instructions(self, builder: Builder) -> None:
        prefixed: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in self.given.items():
            prefix, _, name = key.partition("_")
            prefixed[prefix][name] = value
        columns = zip(
            self._list("instructions"),
            self._counted("operands"),
            self._counted("integers"),
            self._records("floats", 2),
            strict=True,
        )
        for index, (name, numbers, integers, floats) in enumerate(columns):
            if name == "Loop":
                self.registers += self._loop(builder, prefixed[f"i{index}"], numbers, integers[0])
                continue
            operation: Operation
            if name.endswith(("Sequence", "Cell")):
                operation = layers.Recurrent.of(name, prefixed[f"i{index}"])
            else:
                family = layers.Reduce if name.startswith("Reduce") else Elementwise
                operation = _CLASSES.get(name, family).decode(name, integers, *floats)
            operands = [None if number == -1 else self._register(number) for number in numbers]
            self.registers += builder.add_instruction(operation, *operands).results

    def _loop(
        self, builder: Builder, given: dict[str, Any], numbers: list[int], result_count: int
    ) -> list[Register]:
        if self.depth == MAX_NESTING:
            raise ValueError(f"loops may nest {MAX_NESTING} deep at most")
        operands = [self._register(number) for number in numbers]
        tensors = [_Tensor(ir.Value(), each.shape, each.constant) for each in operands]
        inner = _Reader(given, tensors, result_count, self.depth + 1)
        body = inner.read()
        return builder.loop(body, dict(zip(inner.registers, operands, strict=False)))

    def _outputs(self, program: Program) -> list[Output]:
        ports: dict[int, Output] = {}
        empty_shapes = self._counted("empty_shapes")
        for index, number, axis, stride, adds_axis in self._records("concatenated_outputs", 5):
            empty = tuple(empty_shapes[index]) if empty_shapes else None
            register = self._register(number)
            ports[index] = ConcatenatedOutput(register, axis, stride, bool(adds_axis), empty)
        for index, edge in self._records("state_outputs", 2):
            ports[index] = StateOutput(program.back_edges[edge].state)
        for index, number in self._records("last_outputs", 2):
            ports[index] = LastOutput(self._register(number))
        if len(ports) != self.output_count or sorted(ports) != list(range(len(ports))):
            raise ValueError("its ports do not match its outputs")
        for index, kind in enumerate(self._types("output_types", len(ports))):
            ports[index].type = kind
        return [ports[index] for index in sorted(ports)]
