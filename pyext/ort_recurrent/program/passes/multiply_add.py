"""Make one instruction of a multiplication and the addition that alone reads it.

That saves a pass over memory. A MulAdd still rounds the product, so no bit changes.
"""

from ort_recurrent.program.instructions import FLOAT, Instruction, Register
from ort_recurrent.program.passes.patterns import either_order, operands_of
from ort_recurrent.program.passes.rewriter import Rewriter


def fuse_multiply_add(b: Rewriter, instruction: Instruction) -> Register | None:
    for product, addend in either_order(instruction.result, "Add"):
        factors = operands_of(product, "Mul")
        is_hoisted = b.stage(product) < b.stage(addend)
        if factors and product.type == FLOAT and b.has_one_reader(product) and not is_hoisted:
            return b.elementwise("MulAdd", *factors, addend)
    return None
