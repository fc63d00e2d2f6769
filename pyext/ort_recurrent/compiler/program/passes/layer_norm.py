"""Recognise a layer norm that is spelled out.

    centred = x - mean(x)
    y = centred / sqrt(mean(centred * centred) + epsilon) * scale + bias

The division becomes a LayerNorm, which then takes in the scale and the bias in turn.
"""

from ort_recurrent.compiler.graph.geometry import broadcasts_into
from ort_recurrent.compiler.program.instructions.elementwise import Elementwise
from ort_recurrent.compiler.program.instructions.layers import LayerNorm, Reduce
from ort_recurrent.compiler.program.passes.exactness import (
    is_rounded,
    meets_a_step,
    tolerates_rounding,
)
from ort_recurrent.compiler.program.passes.patterns import either_order, operands_of, scalar_beside
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import FLOAT, Instruction, Register


def fuse_layer_norm(b: Rewriter, instruction: Instruction) -> Register | None:
    match _quotient(instruction.result):
        case [centred, deviation]:
            difference, radicand = operands_of(centred, "Sub"), operands_of(deviation, "Sqrt")
        case _:
            return None
    if not difference or not radicand or centred.type != FLOAT:
        return None
    x, mean = difference
    variance, epsilon = _plus_number(radicand[0])
    axes = _mean_axes(mean)
    if not axes or _mean_axes(variance) != axes or operands_of(mean, "ReduceMean") != [x]:
        return None
    (square,) = operands_of(variance, "ReduceMean")
    if operands_of(square, "Mul") != [centred, centred] or not b.has_one_reader(deviation):
        return None
    # A LayerNorm multiplies by the reciprocal, with which 49 / 49 is not 1.
    if not is_rounded(x) and not tolerates_rounding(b, instruction.result):
        return None
    return b.layer_norm(x, axes, epsilon)


def _quotient(register: Register) -> list[Register]:
    for dividend, factor in either_order(register, "Mul"):
        if divisor := operands_of(factor, "Reciprocal"):
            return [dividend, *divisor]
    return operands_of(register, "Div")


def _plus_number(register: Register) -> tuple[Register, float]:
    for x, addend in either_order(register, "Add"):
        if (number := scalar_beside(addend, x)) is not None:
            return x, number
    match register.operation:
        case Elementwise("Affine", 1.0, number):
            return operands_of(register, "Affine")[0], number
    return register, 0.0


def _mean_axes(register: Register) -> list[int]:
    match register.operation:
        case Reduce(axes, "ReduceMean", keepdims=True):
            return sorted(axes)
    return []


def absorb_scale_and_bias(b: Rewriter, instruction: Instruction) -> Register | None:
    name = instruction.operation.name
    if name not in ("Mul", "Add"):
        return None
    for normal, other in either_order(instruction.result, name):
        norm = normal.instruction
        if not norm or not isinstance(norm.operation, LayerNorm) or not b.has_one_reader(normal):
            continue
        x, scale, bias = map(norm.optional, range(3))
        if bias or b.changes(other) > b.changes(normal):
            continue
        if broadcasts_into(other.shape, normal.shape):
            if name == "Add":
                return b.apply(norm.operation, x, scale, other)
            # The executor may multiply the scale and the reciprocal first.
            assert x is not None
            if scale is None and (is_rounded(x) or tolerates_rounding(b, instruction.result)):
                return b.apply(norm.operation, x, other)
    return None


def spell_out_exact_norm(b: Rewriter, instruction: Instruction) -> Register | None:
    """Spell out a LayerNorm with a true division, if a Floor or such would show the difference."""
    norm = instruction.operation
    if not isinstance(norm, LayerNorm):
        return None
    x, *parameters = instruction.operands
    assert x is not None
    if is_rounded(x) or not meets_a_step(b, instruction.result):
        return None
    centred = b.elementwise("Sub", x, b.reduce("ReduceMean", x, norm.axes))
    variance = b.reduce("ReduceMean", b.elementwise("Mul", centred, centred), norm.axes)
    deviation = b.elementwise("Sqrt", b.elementwise("Add", variance, norm.epsilon))
    y = b.elementwise("Div", centred, deviation)
    for name, parameter in zip(("Mul", "Add"), parameters, strict=False):
        y = y if parameter is None else b.elementwise(name, y, parameter)
    return y
