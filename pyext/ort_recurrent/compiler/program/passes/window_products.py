"""A convolution as a Linear of its windows, since only a Linear's weights can be made smaller.

With the channels last, the taps of a window lie one after another. So along one axis, and without
dilation, the rows of the Linear overlap in memory and nothing is gathered.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.graph.symbols import new_size
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.convolutions import Conv
from ort_recurrent.compiler.program.instructions.resizing import SizesIn
from ort_recurrent.compiler.program.passes.patterns import Product, float_product
from ort_recurrent.compiler.program.registers import Instruction, Register, shape_of


def explicit_sweeps(
    given: Sequence[Sweep], padding: Padding, kernel: Sequence[int]
) -> list[Sweep] | None:
    """Return the sweeps with their padding as numbers, or None if it depends on the length."""
    axes = zip(given, kernel, strict=True)
    sweeps = [sweep.made_explicit(new_size(), taps, padding) for sweep, taps in axes]
    return None if None in sweeps else [sweep for sweep in sweeps if sweep]


def _useful_share(sweep: Sweep, length: int, taps: int) -> float:
    """Return roughly what share of the taps meet the input."""
    positions = sweep.positions(length, taps)
    assert isinstance(positions, int)
    if not 0 < positions <= 64:
        return 1.0
    places = np.add.outer(np.arange(positions) * sweep.stride, np.arange(taps) * sweep.dilation)
    return float(np.mean((places >= sweep.before) & (places < sweep.before + length)))


def _product_of(instruction: Instruction, conv: Conv) -> Product | None:
    """Return a Conv's operands, first filling in the shapes that are lost after a recurrent op."""
    x, weights = instruction.optional(0), instruction.optional(1)
    if x and weights and weights.shape and weights.rank == 2 + len(conv.sweeps) > 2:
        outputs, inputs = weights.shape[:2]
        for register, channels in ((x, inputs), (instruction.result, outputs)):
            if register.shape is None:
                register.shape = (new_size(), channels, *(new_size() for _ in conv.sweeps))
    return float_product(instruction)


def window_matrix(instruction: Instruction) -> Array | None:
    """Return a Conv's weights as [outputs, taps x inputs], if a Linear can do its work as well."""
    conv = instruction.operation
    if not isinstance(conv, Conv) or conv.groups != 1:
        return None
    product = _product_of(instruction, conv)
    if product is None:
        return None
    outputs, inputs, *kernel = product.values.shape
    sweeps = explicit_sweeps(conv.sweeps, conv.padding, kernel)
    # With one input channel it is a filter bank on the signal itself, whatever follows it.
    if sweeps is None or inputs == 1:
        return None
    axes = zip(sweeps, shape_of(product.x)[2:], kernel, strict=True)
    shares = [_useful_share(s, size, taps) for s, size, taps in axes if isinstance(size, int)]
    if math.prod(shares) < policy.LEAST_USEFUL_SHARE:
        return None
    return np.moveaxis(product.values, 1, -1).reshape(outputs, -1)


def multiply_windows(
    b: Builder, instruction: Instruction, matrix: Array, scales: Array | None
) -> Register:
    """Return the result of a Conv, given its `window_matrix` in any type."""
    conv, product = instruction.operation, float_product(instruction)
    assert isinstance(conv, Conv) and product is not None
    shape, bias = product.values.shape, product.bias
    sweeps = explicit_sweeps(conv.sweeps, conv.padding, shape[2:])
    assert sweeps is not None
    return on_windows(b, product.x, shape, sweeps, lambda x: b.linear(x, matrix, bias, scales))


def on_windows(
    b: Builder,
    x: Register,
    weights_shape: tuple[int, ...],
    sweeps: Sequence[Sweep],
    multiply: Callable[[Register], Register],
) -> Register:
    """Return a convolution of x, given what multiplies rows of [taps x inputs] by its weights."""
    _, channels, *kernel = weights_shape
    width_axis = len(kernel)
    x = b.transpose(x, [0, *range(2, width_axis + 2), 1])  # [N, H, W, C], or with no H
    borders = [(axis, s.before, s.after) for axis, s in enumerate(sweeps, 1) if s.before or s.after]
    if borders:
        x = b.pad(x, borders)

    # Merging W and C makes them contiguous, if they were not, before the windows multiply them.
    width = b.slice(b.shape(x), 0, width_axis, width_axis + 1)
    x = b.reshape_last(x, width_axis, SizesIn(b.elementwise("Mul", width, channels)))
    across = sweeps[-1]
    x = b.window(x, width_axis, across.reach(kernel[-1]) * channels, across.stride * channels)
    x = b.window(x, width_axis + 1, channels, across.dilation * channels)  # [N, H, W, taps, C]
    if len(kernel) == 2:
        x = b.window(x, 1, kernel[0], sweeps[0].stride, sweeps[0].dilation)
        x = b.transpose(x, [0, 1, 2, 5, 3, 4])
    result = multiply(b.reshape_last(x, width_axis + 1, math.prod(weights_shape[1:])))
    return b.transpose(result, [0, width_axis + 1, *range(1, width_axis + 1)])
