"""The compiler's thresholds of profit, and the tests that apply them.

None of them decides whether a result is right. They are plain numbers, so that a stored model does
not depend on the machine that wrote it. Whether layers gain by a program is for `costs` to say.
Limits on hostile input are not here, but beside the code that they protect.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Fact, FactSource
from ort_recurrent.compiler.graph.symbols import Int

# Which nodes go into a program

# ORT keeps its own copy of the weights that we pack. Over whole sequences, we pack this many bytes.
WEIGHT_BUDGET = 44 << 20
# Past these, ORT's 8-bit kernels gain more on a product between DequantizeLinears and a
# QuantizeLinear than ORT loses on the nodes around it. A program holds a table of 8 bits as floats.
MOST_QUANTIZED_WEIGHTS = 1 << 18
MOST_QUANTIZED_WORK = 1 << 19  # rows times weights
FREE_ROWS = 8  # what a free number of rows counts as

# Loops

# Up to either of these numbers of elements, a copy of a buffer costs less than a step in ORT.
NARROW_ENTRY = 4
SMALL_BUFFER = 1 << 13
# Both branches of an If are computed up to this many nodes, so that steps can still be batched.
MOST_NODES_IN_VAIN = 4
# A layer before a loop moves into it up to this size. A larger one wants more rows than a chunk.
MOST_SUNK_WEIGHTS = 1 << 15
# An unrolled chain needs this many equal steps to become a loop, and no more weights than this.
FEWEST_UNROLLED_STEPS = 3
MOST_UNROLLED_WEIGHTS = 1 << 22
# An inner loop that appends to a list rewrites all of its entries in each step.
MOST_INNER_APPENDS = 64
# A batch of an unbounded loop should take about a millisecond a row, which hides ORT's Loop.
ELEMENTS_IN_A_BATCH = 1 << 24
MOST_STEPS_IN_A_BATCH = 1024

# Which instructions a program uses

# A convolution on integers gathers and rounds each window, which enough outputs must repay.
FEWEST_OUTPUTS_FOR_BYTES = 32
FEWEST_TERMS_FOR_BYTES = 32
# From this size on, a pointwise Conv in one dimension is a Linear, which fetches its weights ahead.
FEWEST_WEIGHTS_TO_FETCH = 1 << 15
# A stack of up to this many constant matrices takes a product each, whose weights are packed.
MOST_SEPARATE_PRODUCTS = 64
# A constant this small takes about the room of the instruction that it replaces.
FEW_ELEMENTS = 16
# Folding a symmetric filter writes a sum and reads it back, which costs as much as many products.
# Enough filters must share the sum, and a frame must fill several vectors.
FEWEST_SYMMETRIC_FILTERS = 32
FEWEST_SYMMETRIC_TAPS = 64
# The share of taps that must meet the input for a Conv to become a Linear, which cannot skip any.
LEAST_USEFUL_SHARE = 0.75
# The best first factor of a DFT is the floats in the widest vector: rows are then whole vectors.
BEST_FOURIER_FACTOR = 16
# A factored DFT must take this many times fewer multiplications than one product with its basis.
LEAST_FOURIER_GAIN = 2
# Up to these numbers of outputs, in one and in two dimensions, a ConvTranspose becomes Convs.
MOST_OUTPUTS_FOR_PHASES = 128, 16
# A bias is stored once for each phase if each of its entries then has this many weights.
LEAST_WEIGHTS_FOR_A_BIAS = 16

# Which layers get smaller weights

# Integers round each row first, which enough outputs and weights must repay.
FEWEST_INTEGER_OUTPUTS = 32
FEWEST_INTEGERS = 1 << 13
# 16-bit floats save only the time to read them, which takes a far cache. A model's layers share
# the near ones, so the first figure is for shrinking all of them, and the second for one alone.
FEWEST_HALVES = 1 << 15
FEWEST_BEYOND_L2 = 1 << 18
# A state of this size fits a vector, and has kernels for float32 that integers would miss.
SMALL_CELL = 16
# A node that ORT would run must repay a program of its own too.
FEWEST_WEIGHTS_ALONE = 1 << 16


def is_cheap_to_copy(buffer: Fact, entry_size: Int) -> bool:
    """Return whether a loop may copy a buffer in each step, to write one entry of it."""
    is_narrow = isinstance(entry_size, int) and entry_size <= NARROW_ENTRY
    return is_narrow or (buffer.size or math.inf) <= SMALL_BUFFER


def gains_by_joining_phases(outputs: int, strides: Sequence[int]) -> bool:
    """Return whether a ConvTranspose is faster with the phases of its strides as channels."""
    return math.prod(strides) > 1 and outputs <= MOST_OUTPUTS_FOR_PHASES[len(strides) > 1]


def gains_by_bytes(weights_shape: Sequence[int]) -> bool:
    """Return whether a ConvInteger is faster on the kernel for 8 bits than on floats."""
    outputs, terms = weights_shape[0], math.prod(weights_shape[1:])
    return outputs >= FEWEST_OUTPUTS_FOR_BYTES and terms >= FEWEST_TERMS_FOR_BYTES


def is_large_when_quantized(facts: FactSource, node: ir.Node, weights: ir.Value) -> bool:
    """Return whether ORT's 8-bit kernels do a matrix product faster than a program."""
    shape = facts(node.outputs[0]).shape or ()
    fixed = [size for size in shape[:-1] if isinstance(size, int)]
    rows = math.prod(fixed) * (1 if len(fixed) == len(shape[:-1]) else FREE_ROWS)
    count = facts(weights).size or 0
    return count > MOST_QUANTIZED_WEIGHTS or rows * count > MOST_QUANTIZED_WORK
