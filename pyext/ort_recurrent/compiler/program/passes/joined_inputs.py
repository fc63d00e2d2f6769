"""Split a Linear of a Concat, such as [x, h], so that the part that needs no state is hoisted."""

import numpy as np

from ort_recurrent.compiler.program.instructions.layers import Linear
from ort_recurrent.compiler.program.instructions.moves import Concat
from ort_recurrent.compiler.program.passes.exactness import is_large_bias
from ort_recurrent.compiler.program.passes.patterns import float_product, operands_of
from ort_recurrent.compiler.program.passes.rewriter import Changes, Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register


def split_joined_input(b: Rewriter, instruction: Instruction) -> Register | None:
    product = float_product(instruction) if isinstance(instruction.operation, Linear) else None
    if not product or not b.has_one_use(product.weights):
        return None
    concat, pieces = product.x.operation, operands_of(product.x, "Concat")
    if not isinstance(concat, Concat) or concat.axis + 1 != product.x.rank:
        return None
    widths = [p.shape[-1] for p in pieces if p.shape and isinstance(p.shape[-1], int)]
    if len(widths) < len(pieces) or 0 in widths or sum(widths) != product.values.shape[1]:
        return None
    if len({max(b.changes(piece), Changes.CALL) for piece in pieces}) == 1:
        return None
    bias = product.bias.constant if product.bias else None
    if bias is not None and is_large_bias(bias, product.values):
        return None  # it would round each part
    blocks = np.split(product.values, np.cumsum(widths)[:-1], axis=1)
    parts = sorted(zip(pieces, blocks, strict=True), key=lambda part: b.changes(part[0]))
    (first, first_block), *others = parts
    total = b.linear(first, first_block.copy(), product.bias)
    for piece, block in others:
        total = b.elementwise("Add", total, b.linear(piece, block.copy()))
    return total
