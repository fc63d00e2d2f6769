"""Do not compute what is only sliced away.

A walk backwards finds the box of each register that anything reads. If only y[1:] of
y = Conv(Exp(x)) is read, with a stride of 2, then only Exp(x)[2:] is. A walk forwards then makes
each instruction on those boxes alone. Only axes of a fixed size are narrowed.
"""

from typing import NamedTuple

from ort_recurrent.compiler.graph.geometry import Padding
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.convolutions import Conv
from ort_recurrent.compiler.program.instructions.elementwise import Cast, Elementwise
from ort_recurrent.compiler.program.instructions.layers import Linear, QuantizedLinear
from ort_recurrent.compiler.program.instructions.moves import Slice, Transpose
from ort_recurrent.compiler.program.passes.cleanup import drop_dead_code
from ort_recurrent.compiler.program.passes.patterns import float_product
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction, Operation, Register, shape_of

# The indices that are read, for each axis that is not read whole.
Box = dict[int, range]


class _Narrowed(NamedTuple):
    """How to make just one box of an instruction's result."""

    made: Box
    operation: Operation | None  # None if the operand's box is already the result
    operand_boxes: list[Box]


def skip_unread_parts(program: Program) -> None:
    plans = _plan(program)
    b = Builder(program)
    parts: dict[Register, tuple[Register, Box]] = {}

    def part(register: Register, wanted: Box) -> Register:
        register, held = parts.get(register, (register, {}))
        for axis, indices in wanted.items():
            if indices != held.get(axis):
                offset = held[axis].start if axis in held else 0
                register = b.slice(register, axis, indices.start - offset, indices.stop - offset)
        return register

    instructions, program.instructions = program.instructions, []
    replacements: dict[Register, Register] = {}
    for instruction in instructions:
        plan, result = plans.get(instruction), instruction.result
        if plan is None:
            instruction.replace_operands(replacements)
            program.instructions.append(instruction)
            continue
        first_added = len(program.instructions)
        operands = list(map(part, instruction.reads, plan.operand_boxes))
        new = operands[0] if plan.operation is None else b.apply(plan.operation, *operands)
        if plan.operation is not None:
            assert new.instruction is not None
            new.type, new.instruction.branch = result.type, instruction.branch
            sizes = enumerate(shape_of(result))
            b.is_in_branch = instruction.branch is not None
            b.declare(new, tuple(len(plan.made[a]) if a in plan.made else n for a, n in sizes))
        for added in program.instructions[first_added:]:
            added.origins = instruction.origins
        parts[result] = new, plan.made
        replacements[result] = new  # for those that read it whole, in which case it is whole
    program.replace_results(replacements)
    drop_dead_code(program)


def _plan(program: Program) -> dict[Instruction, _Narrowed]:
    read: dict[Register, Box] = {register: {} for register in program.results()}
    read |= {edge.next: {} for edge in program.back_edges}
    plans = {}
    for instruction in reversed(program.instructions):
        plan = _narrow(instruction, read.get(instruction.result, {}))
        if plan:
            plans[instruction] = plan
        for index, operand in enumerate(instruction.reads):
            box = plan.operand_boxes[index] if plan else {}
            read[operand] = _union(operand, box, read.get(operand, box))
    return plans


def _union(register: Register, a: Box, b: Box) -> Box:
    hull = {
        axis: range(min(a[axis].start, b[axis].start), max(a[axis].stop, b[axis].stop))
        for axis in sorted(a.keys() & b.keys())
    }
    return {axis: r for axis, r in hull.items() if len(r) != shape_of(register)[axis]}


def _narrow(instruction: Instruction, box: Box) -> _Narrowed | None:
    operation, operands, shape = instruction.operation, instruction.reads, instruction.result.shape
    if shape is None or any(operand.shape is None for operand in operands):
        return None
    if isinstance(operation, Slice) and operation.step == 1 and len(operands) == 1:
        return _narrow_slice(operation, operands[0], box)
    if not box or None in instruction.operands:
        return None
    whole: list[Box] = [{} for _ in operands[1:]]
    match operation:
        case Elementwise() | Cast():
            # An operand of a free size may turn out to broadcast, or not.
            box = {
                a: r for a, r in box.items() if all(_is_fixed(x, a - len(shape)) for x in operands)
            }
            return _Narrowed(box, operation, [_unbroadcast(x, box, len(shape)) for x in operands])
        case Transpose(axes) if all(_is_fixed(operands[0], axes[a]) for a in box):
            return _Narrowed(box, operation, [{axes[axis]: r for axis, r in box.items()}])
        case Linear() | QuantizedLinear():
            rows = {
                a: r for a, r in box.items() if a < len(shape) - 1 and _is_fixed(operands[0], a)
            }
            return _Narrowed(rows, operation, [rows, *whole])
        case Conv(padding=Padding.EXPLICIT) if product := float_product(instruction):
            made, conv, needed = _narrow_conv(operation, product.x, product.values.shape, box)
            return _Narrowed(made, conv, [needed, *whole])
    return None


def _is_fixed(register: Register, axis: int) -> bool:
    shape = shape_of(register)
    return axis < -len(shape) or isinstance(shape[axis], int)


def _unbroadcast(operand: Register, box: Box, rank: int) -> Box:
    shape = shape_of(operand)
    shifted = {axis - (rank - len(shape)): indices for axis, indices in box.items()}
    return {axis: indices for axis, indices in shifted.items() if axis >= 0 and shape[axis] != 1}


def _narrow_slice(operation: Slice, x: Register, box: Box) -> _Narrowed | None:
    size = shape_of(x)[operation.axis]
    picked = operation.indices(size) if isinstance(size, int) else None
    if not picked or not all(_is_fixed(x, axis) for axis in box):
        return None
    if (wanted := box.get(operation.axis)) is not None:
        picked = picked[wanted.start : wanted.stop]
    needed = box | {operation.axis: picked}
    return _Narrowed(box, None, [_union(x, needed, needed)])


def _narrow_conv(
    conv: Conv, x: Register, weights_shape: tuple[int, ...], box: Box
) -> tuple[Box, Conv, Box]:
    """Return the box that it will make, the Conv that does so, and the box of x that this reads."""
    made, needed, sweeps = {}, {}, list(conv.sweeps)
    for axis, sweep in enumerate(conv.sweeps, start=2):
        length = shape_of(x)[axis]
        if axis not in box or not isinstance(length, int):
            continue
        start = box[axis][0] * sweep.stride - sweep.before
        last_start = box[axis][-1] * sweep.stride - sweep.before
        end = last_start + sweep.reach(weights_shape[axis])
        if inside := range(max(start, 0), min(end, length)):
            made[axis], needed[axis] = box[axis], inside
            sweeps[axis - 2] = sweep._replace(before=inside.start - start, after=end - inside.stop)
    return made, Conv(conv.groups, conv.padding, tuple(sweeps)), needed
