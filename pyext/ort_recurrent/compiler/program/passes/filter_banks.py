"""Treat a product as a bank of filters over the frames of one signal, and fold symmetric ones."""

from dataclasses import dataclass

import numpy as np

from ort_recurrent._core import MAX_RANK
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.program.instructions.convolutions import Conv
from ort_recurrent.compiler.program.instructions.layers import Linear
from ort_recurrent.compiler.program.passes.patterns import Product, float_product
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register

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
        """The weights, as [filters, taps]."""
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


def fold_symmetric_filters(b: Rewriter, instruction: Instruction) -> Register | None:
    """Halve the products of long filters that mirror themselves exactly.

    The filter [a, b, b, a] on x gives a * (x0 + x3) + b * (x1 + x2), and [a, b, -b, -a] gives the
    same with differences. All the filters of a kind share those sums. A middle tap is paired with
    itself, at half its weight, so a NaN there is passed on even if that weight is 0.
    """
    bank = as_filter_bank(b, instruction)
    if bank is None or bank.filters.shape[1] < policy.FEWEST_SYMMETRIC_TAPS:
        return None
    filters, taps = bank.filters, bank.filters.shape[1]
    is_even = (filters == filters[:, ::-1]).all(axis=1)
    is_odd = (filters == -filters[:, ::-1]).all(axis=1) & ~is_even
    if not (is_even | is_odd).all() or not np.isfinite(filters).all():
        return None
    kinds = [("Add", np.flatnonzero(is_even)), ("Sub", np.flatnonzero(is_odd))]
    kinds = sorted(((name, rows) for name, rows in kinds if len(rows)), key=lambda kind: kind[1][0])
    if any(len(rows) < policy.FEWEST_SYMMETRIC_FILTERS for _, rows in kinds):
        return None

    half = (taps + 1) // 2
    weights = filters[:, :half].copy()
    if taps % 2:
        weights[:, -1] /= 2
    frames = bank.frames()
    front, back = b.slice(frames, -1, 0, half), b.slice(frames, -1, -1, -1 - half, -1)
    responses = [b.linear(b.elementwise(name, front, back), weights[rows]) for name, rows in kinds]
    places = np.argsort(np.concatenate([rows for _, rows in kinds]))
    if (places != np.arange(len(filters))).any():  # the two kinds are mixed
        responses = [b.gather(b.concat(responses, -1), places.astype(np.int64), -1)]
    return bank.result(responses)
