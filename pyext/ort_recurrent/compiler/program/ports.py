"""A whole program: its instructions, and the ports that tie registers to a node."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_recurrent.compiler.program.registers import Instruction, Register


@dataclass(eq=False)
class SlicedInput:
    """An input that each step reads a part of. Start -1, end 0 and stride -1 go backwards."""

    register: Register
    axis: int
    start: int = 0
    end: int = -1  # inclusive
    stride: int = 1
    part_size: int = 1
    keeps_axis: bool = False


@dataclass(eq=False)
class BackEdge:
    """A state: the input ``state`` is its first value, which ``next`` replaces after each step."""

    state: Register
    next: Register


@dataclass(eq=False)
class Output:
    register: Register
    # The tensor's type, if it is not the register's.
    type: ir.DataType | None = field(default=None, kw_only=True)

    @property
    def tensor_type(self) -> ir.DataType:
        return self.register.type if self.type is None else self.type


@dataclass(eq=False)
class ConcatenatedOutput(Output):
    """The value of every step, joined; backwards if ``stride`` is -1."""

    axis: int
    stride: int = 1
    adds_axis: bool = True
    # Its shape if there are no steps, and the body's shapes do not fit.
    empty_shape: tuple[int, ...] | None = None


@dataclass(eq=False)
class StateOutput(Output):
    """The final value of a state. ``register`` is the ``state`` of a back edge."""


@dataclass(eq=False)
class LastOutput(Output):
    """The value of the last step, which is the only one if the program is no loop."""


@dataclass(eq=False)
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    sliced_inputs: list[SlicedInput] = field(default_factory=list)
    back_edges: list[BackEdge] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)  # in the node's order
    # Small integer inputs whose values the planner may know.
    keyed_inputs: list[Register] = field(default_factory=list)
    max_steps: int | None = None
    # An input of one int64 that gives the number of steps, if no input is sliced.
    step_count: Register | None = None
    # One bool. The step in which it is false is the last.
    continue_while: Register | None = None

    @property
    def is_loop(self) -> bool:
        """Whether it takes steps, rather than running once."""
        return bool(self.sliced_inputs) or self.step_count is not None

    def results(self) -> list[Register]:
        """Return what is read from outside the body: the outputs, the count and the exit."""
        controls = [each for each in (self.step_count, self.continue_while) if each is not None]
        return [output.register for output in self.outputs] + controls

    def reads(self) -> Iterator[Register]:
        """Yield a register each time that a back edge, an instruction or a port reads it."""
        for edge in self.back_edges:
            yield from (edge.state, edge.next)
        for instruction in self.instructions:
            yield from instruction.reads
        yield from self.results()

    def inputs(self) -> list[Register]:
        """Return the registers that the node's inputs feed, in the node's order."""
        used = dict.fromkeys([*(port.register for port in self.sliced_inputs), *self.reads()])
        return [register for register in used if register.instruction is None]

    def numbers(self) -> dict[Register, int]:
        """Return each register's number in the stored form."""
        results = [result for instruction in self.instructions for result in instruction.results]
        return {register: number for number, register in enumerate(self.inputs() + results)}

    def replace_results(self, replacements: dict[Register, Register]) -> None:
        """Make the outputs, the back edges and the exit read other registers."""
        if self.continue_while is not None:
            self.continue_while = replacements.get(self.continue_while, self.continue_while)
        for edge in self.back_edges:
            edge.next = replacements.get(edge.next, edge.next)
        for output in self.outputs:
            output.type = output.tensor_type
            output.register = replacements.get(output.register, output.register)
