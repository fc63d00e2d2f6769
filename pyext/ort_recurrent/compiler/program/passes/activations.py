"""Cheaper instructions for what exporters spell out element by element."""

import numpy as np

from ort_recurrent.compiler.program.passes.patterns import either_order, operands_of, scalar_beside
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import FLOAT, Instruction, Register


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


def fuse_multiply_add(b: Rewriter, instruction: Instruction) -> Register | None:
    """Fuse a Mul into the Add that reads it. MulAdd still rounds the product, so no bit changes."""
    for product, addend in either_order(instruction.result, "Add"):
        factors = operands_of(product, "Mul")
        is_hoisted = b.changes(product) < b.changes(addend)
        if factors and product.type == FLOAT and b.has_one_reader(product) and not is_hoisted:
            return b.elementwise("MulAdd", *factors, addend)
    return None
