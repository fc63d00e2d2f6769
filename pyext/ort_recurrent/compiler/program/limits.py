"""Declining a program that the executor would refuse. The numbers are in csrc/base/limits.h."""

import math

from ort_recurrent._core import (
    MAX_EXTENT,
    MAX_GUARDS,
    MAX_INSTRUCTIONS,
    MAX_PIECES,
    MAX_RANK,
    MAX_TASKS,
    MAX_WINDOW_SETTING,
)
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.program.instructions.control import Choose
from ort_recurrent.compiler.program.instructions.convolutions import (
    Convolution,
    ConvTranspose,
    Pool,
)
from ort_recurrent.compiler.program.instructions.moves import Pad, Window
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction, Register

# No instruction but a ConvTranspose needs more tasks than this, besides copying pieces.
_PLAIN_TASKS = 32


def check_instruction(instruction: Instruction, subject: str) -> None:
    """Raise Declined, with a sentence about ``subject``, if the instruction is past a limit."""
    if any((result.rank or 0) > MAX_RANK for result in instruction.results):
        raise Declined(f"{subject} needs a rank above {MAX_RANK}")
    operation = instruction.operation
    if isinstance(operation, Convolution | Pool):
        settings = [*_kernel(instruction), *(n for sweep in operation.sweeps for n in sweep)]
        if max(map(abs, settings)) > MAX_WINDOW_SETTING:
            raise Declined(f"{subject} has a window, stride or padding above {MAX_WINDOW_SETTING}")
    is_view = isinstance(operation, Pad | Window)
    if is_view and max(map(abs, operation.integers())) > MAX_EXTENT:
        raise Declined(f"{subject} has a window or padding above {MAX_EXTENT}")


def check_program(program: Program) -> None:
    """Raise Declined if a finished program is past a limit."""
    instructions = program.instructions
    if len(instructions) > MAX_INSTRUCTIONS:
        raise Declined(f"it needs more than {MAX_INSTRUCTIONS} instructions")
    for instruction in instructions:
        check_instruction(instruction, "it")
    if any((port.register.rank or 0) >= MAX_RANK for port in program.sliced_inputs):
        raise Declined(f"it steps through a tensor whose rank is above {MAX_RANK}")
    conditions = {each.reads[0] for each in instructions if isinstance(each.operation, Choose)}
    if len(conditions) > MAX_GUARDS:
        raise Declined(f"it branches on more than {MAX_GUARDS} conditions")
    if sum(map(_most_tasks, instructions)) > MAX_TASKS:
        raise Declined(f"it may need more than {MAX_TASKS} tasks")


def _kernel(instruction: Instruction) -> tuple[int, ...]:
    if isinstance(instruction.operation, Pool):
        return instruction.operation.sizes
    weights: Register = instruction.reads[1]
    return (weights.fixed_shape or ())[2:]


def _most_tasks(instruction: Instruction) -> int:
    """Return a bound on the tasks of an instruction, whatever the sizes of its operands."""
    operation = instruction.operation
    computed = [each for each in instruction.reads if each.constant is None]
    tasks = _PLAIN_TASKS + MAX_PIECES * len(computed)
    if isinstance(operation, ConvTranspose):  # a task for each phase of its strides
        tasks += math.prod(sweep.stride for sweep in operation.sweeps)
    return tasks
