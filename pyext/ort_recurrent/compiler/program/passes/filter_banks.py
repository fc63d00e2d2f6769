"""A product seen as a bank of filters over the frames of one signal."""

from dataclasses import dataclass

from ort_recurrent._core import MAX_RANK
from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.program.instructions.convolutions import Conv
from ort_recurrent.compiler.program.instructions.layers import Linear
from ort_recurrent.compiler.program.passes.patterns import Product, float_product
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Array, Instruction, Register

# Leaves room for the axes that these passes add.
_MAX_RANK = MAX_RANK - 3


@dataclass
class FilterBank:
    """A Linear, or a Conv along one axis with one input channel."""

    b: Rewriter
    product: Product
    sweep: Sweep | None  # None for a Linear

    @property
    def filters(self) -> Array:
        """[filters, taps]"""
        return self.product.values.reshape(len(self.product.values), -1)

    def frames(self) -> Register:
        """Return [..., taps]: what the filters meet at each position."""
        b, x, sweep = self.b, self.product.x, self.sweep
        if sweep is None:
            return x
        x = b.squeeze(x, [1])
        if sweep.before or sweep.after:
            x = b.pad(x, [(1, sweep.before, sweep.after)])
        return b.window(x, 1, self.filters.shape[1], sweep.stride, sweep.dilation)

    def result(self, responses: list[Register]) -> Register:
        """Return the product's result, given each run of filters' responses as [..., filters]."""
        b, bias = self.b, self.product.bias
        if self.sweep is None:
            joined = b.concat(responses, -1)
        else:
            # The Concat comes last, so that Slices of the result go straight to its pieces.
            joined = b.concat([b.transpose(each, [0, 2, 1]) for each in responses], 1)
            bias = bias and b.unsqueeze(bias, [1])
        return b.elementwise("Add", joined, bias) if bias else joined


def as_filter_bank(b: Rewriter, instruction: Instruction) -> FilterBank | None:
    product = float_product(instruction)
    if not product or not product.x.shape or not b.has_one_use(product.weights):
        return None
    shape, inputs = product.x.shape, product.values.shape[1]
    match instruction.operation:
        case Linear() if len(shape) <= _MAX_RANK and shape[-1] == inputs:
            return FilterBank(b, product, None)
        case Conv(1, Padding.EXPLICIT, (sweep,)) if inputs == 1:
            return FilterBank(b, product, sweep)
    return None
