"""Have a product on integers round its own input, and apply the scales and the bias after it.

Dynamic quantisation writes a layer as (Quantize(x, s, z) @ weights) * (s * scales) + bias. The
instruction rounds at the same places, so no bit changes.
"""

import numpy as np

from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.instructions.elementwise import Elementwise
from ort_recurrent.compiler.program.instructions.layers import QuantizedLinear
from ort_recurrent.compiler.program.passes.patterns import either_order, for_each_channel
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register

_TO_BYTES = Elementwise("Quantize", 0, 255)


def absorb_quantization(b: Rewriter, instruction: Instruction) -> Register | None:
    for sums, factor in either_order(instruction.result, "Mul"):
        product = _product_in(b, sums)
        if product is None or len(product.operands) > QuantizedLinear.SCALES:
            continue
        steps, unit, zero = product.reads[:3]
        if steps.operation != _TO_BYTES or unit.constant != 1 or not steps.instruction:
            continue
        x, scale, its_zero = steps.instruction.reads
        if its_zero is not zero or scale.rank != 0:
            continue
        for own, constant in either_order(factor, "Mul"):
            if own is scale and (scales := _for_each_output(constant, sums)) is not None:
                weights = map(product.optional, range(3, QuantizedLinear.SCALES))
                return b.apply(product.operation, x, scale, zero, *weights, scales)
    return None


def absorb_quantized_bias(b: Rewriter, instruction: Instruction) -> Register | None:
    for sums, addend in either_order(instruction.result, "Add"):
        product = _product_in(b, sums)
        if product is None or product.optional(QuantizedLinear.BIAS):
            continue
        if (bias := _for_each_output(addend, sums)) is not None:
            others = map(product.optional, range(QuantizedLinear.BIAS))
            return b.apply(product.operation, *others, bias)
    return None


def _product_in(b: Rewriter, sums: Register) -> Instruction | None:
    is_product = isinstance(sums.operation, QuantizedLinear) and b.has_one_reader(sums)
    return sums.instruction if is_product else None


def _for_each_output(constant: Register, sums: Register) -> Array | None:
    if constant.float_constant is None or sums.shape is None:
        return None
    values = for_each_channel(constant.float_constant, sums.shape, -1)
    return None if values is None else np.ascontiguousarray(values)
