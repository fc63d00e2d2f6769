"""Cheaper instructions for what exporters spell out element by element."""

import math
from collections.abc import Iterator

import numpy as np

from ort_recurrent.compiler.program.passes.exactness import is_rounded, meets_a_step
from ort_recurrent.compiler.program.passes.patterns import either_order, operands_of, scalar_beside
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import FLOAT, Instruction, Register

# A larger number may be there to round x, or to overflow.
_LARGEST_SHIFT = 64


def square_by_multiplying(b: Rewriter, instruction: Instruction) -> Register | None:
    match operands_of(instruction.result, "Pow"):
        case [x, exponent] if x.type == FLOAT and scalar_beside(exponent, x) == 2:
            return b.elementwise("Mul", x, x)
    return None


def fuse_prelu(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make a PRelu of Where(x > 0, x, slope * x), or of the same with >=, < or <=."""
    if instruction.operation.name != "Where" or instruction.result.type != FLOAT:
        return None
    condition, if_true, if_false = instruction.reads
    comparison = condition.operation.name if condition.operation else None
    if comparison in ("Greater", "GreaterOrEqual"):
        x, scaled = if_true, if_false
    elif comparison in ("Less", "LessOrEqual"):
        x, scaled = if_false, if_true
    else:
        return None
    compared, limit = operands_of(condition, comparison)
    if compared is not x or scalar_beside(limit, x) != 0:
        return None
    for factor, slope in either_order(scaled, "Mul"):
        # The forms differ in the side that 0 takes, which matters only if slope * 0 is NaN.
        if factor is x and slope.constant is not None and np.isfinite(slope.constant).all():
            return b.elementwise("PRelu", x, slope)
    return None


def fuse_hard_sigmoid(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make a HardSigmoid of Clip(x + 3, 0, 6) / 6, also if x multiplies it before the division."""
    for scaled, divisor in _divisions_in(instruction.result):
        if not b.has_one_reader(scaled):
            continue
        for factor, clipped in [(None, scaled), *either_order(scaled, "Mul")]:
            for x, shift in _shifts_clipped_in(b, clipped, divisor):
                if is_rounded(x) and not meets_a_step(b, instruction.result):
                    gate = b.elementwise("HardSigmoid", x, alpha=1 / divisor, beta=shift / divisor)
                    return gate if factor is None else b.elementwise("Mul", factor, gate)
    return None


def _divisions_in(register: Register) -> Iterator[tuple[Register, float]]:
    """Yield (x, d) if the register is x / d, or x * (1 / d), for a modest constant d above 0."""
    found = []
    if register.type == FLOAT:
        if operands := operands_of(register, "Div"):
            found.append((operands[0], scalar_beside(operands[1], operands[0]) or 0.0))
        for x, factor in either_order(register, "Mul"):
            found.append((x, 1 / (scalar_beside(factor, x) or math.inf)))
    return ((x, divisor) for x, divisor in found if 1 <= divisor <= _LARGEST_SHIFT)


def _shifts_clipped_in(
    b: Rewriter, register: Register, high: float
) -> Iterator[tuple[Register, float]]:
    """Yield (x, s) if the register is Clip(x + s, 0, high), and has one reader."""
    match operands_of(register, "Clip"):
        case [total, lowest, highest] if b.has_one_reader(register):
            top = scalar_beside(highest, total) or 0.0
            if scalar_beside(lowest, total) == 0 and math.isclose(top, high, rel_tol=1e-7):
                for x, addend in either_order(total, "Add"):
                    shift = scalar_beside(addend, x)
                    if shift is not None and abs(shift) <= _LARGEST_SHIFT:
                        yield x, shift


def fuse_silu(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make a Silu of x * Sigmoid(x), which rounds alike."""
    for x, gate in either_order(instruction.result, "Mul"):
        if operands_of(gate, "Sigmoid") == [x] and b.has_one_reader(gate):
            return b.elementwise("Silu", x)
    return None


def fuse_log_add_exp(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make a LogAddExp of Max(a, b) + Log(1 + Exp(-|a - b|)), which is how it is exported."""
    for larger, logarithm in either_order(instruction.result, "Add"):
        pair = operands_of(larger, "Max")
        for total in operands_of(logarithm, "Log") if pair else ():
            for one, power in either_order(total, "Add"):
                difference = _operands_through(power, "Exp", "Neg", "Abs", "Sub")
                if scalar_beside(one, power) == 1 and set(difference) == set(pair):
                    return b.elementwise("LogAddExp", *pair)
    return None


def _operands_through(register: Register, *names: str) -> list[Register]:
    """Return the operands of the last of these functions, if each is applied to the next."""
    operands = [register]
    for name in names:
        operands = operands_of(operands[0], name) if operands else []
    return operands


def subtract_by_adding(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make y + x * -c of y - x * c, which has the same bits and can be one MulAdd."""
    match operands_of(instruction.result, "Sub"):
        case [y, product] if product.type == FLOAT and b.has_one_reader(product):
            for x, factor in either_order(product, "Mul"):
                if scalar_beside(factor, x) is not None and factor.constant is not None:
                    return b.elementwise("Add", y, b.elementwise("Mul", x, -factor.constant))
    return None


def fuse_multiply_add(b: Rewriter, instruction: Instruction) -> Register | None:
    """Fuse a Mul into the Add that reads it. MulAdd still rounds the product, so no bit changes."""
    for product, addend in either_order(instruction.result, "Add"):
        factors = operands_of(product, "Mul")
        is_hoisted = b.changes(product) < b.changes(addend)
        if factors and product.type == FLOAT and b.has_one_reader(product) and not is_hoisted:
            return b.elementwise("MulAdd", *factors, addend)
    return None
