"""Turn a strided ConvTranspose into Convs whose channels are the phases of its stride.

    y[q * stride + phase] = sum over j of x[q - j] * w[phase + j * stride]

So each phase is a Conv of x, and phases with equally many taps can be one Conv. With few outputs,
that fills vectors which a product for each phase would leave empty.
"""

from typing import NamedTuple

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.geometry import END, Padding, Sweep
from ort_recurrent.compiler.program.instructions.convolutions import ConvTranspose
from ort_recurrent.compiler.program.instructions.resizing import Size, SizeOf, SizesIn
from ort_recurrent.compiler.program.passes.patterns import float_product
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register, shape_of


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that have equally many taps."""

    taps: Array  # [phases, taps]: the places in the kernel, in the order that a Conv meets them
    sweep: Sweep


class _Axis(NamedTuple):
    """The one or two ranges of an axis's phases, and what to cut from their interleaved results."""

    ranges: list[_Phases]
    cut_before: int
    cut_after: int


def phases_as_channels(b: Rewriter, instruction: Instruction) -> Register | None:
    operation, product = instruction.operation, float_product(instruction)
    if not isinstance(operation, ConvTranspose) or not product:
        return None
    x, values, sweeps = product.x, product.values, operation.sweeps
    inputs, outputs, *kernel = values.shape
    strides = [sweep.stride for sweep in sweeps]
    if operation.groups != 1 or operation.padding != Padding.EXPLICIT or shape_of(x)[1] != inputs:
        return None
    if any(sweep.dilation != 1 or sweep.before < 0 for sweep in sweeps):
        return None
    if any(size < stride for size, stride in zip(kernel, strides, strict=True)):
        return None  # some phases have no taps
    if not policy.gains_by_joining_phases(outputs, strides) or not b.has_one_use(product.weights):
        return None
    if not np.isfinite(values).all():
        return None  # the Convs' padding would make a NaN of them
    axes = [_split(sweep, size) for sweep, size in zip(sweeps, kernel, strict=True)]
    bias = product.bias.constant if product.bias else None
    # Each phase needs a copy of the bias, which must be small beside the weights.
    copies_bias = values[:, 0].size >= policy.LEAST_WEIGHTS_FOR_A_BIAS * np.prod(strides)

    def joined(chosen: list[_Phases]) -> Register:
        if len(chosen) == len(axes):
            return _convolve(b, x, values, bias if copies_bias else None, chosen)
        pieces = [joined([*chosen, each]) for each in axes[len(chosen)].ranges]
        return b.concat(pieces, 1 + len(chosen)) if len(pieces) > 1 else pieces[0]

    y = _interleave(b, joined([]), strides)
    for index, axis in enumerate(axes):
        if axis.cut_before or axis.cut_after:
            y = b.slice(y, 2 + index, axis.cut_before, -axis.cut_after or END)
    if bias is None or copies_bias:
        return y
    return b.elementwise("Add", y, bias.reshape(-1, *[1] * len(axes)))


def _split(sweep: Sweep, size: int) -> _Axis:
    stride = sweep.stride
    fewest_taps, longer = divmod(size, stride)
    # Whole strides that would be cut are not computed, as far as less padding can see to that.
    skipped = min(sweep.before // stride, fewest_taps - 1)
    after = max((size - sweep.after - 1) // stride, 0)
    ranges = [
        _Phases(
            np.add.outer(phases, stride * np.arange(count)[::-1]),
            Sweep(before=count - 1 - skipped, after=after),
        )
        for phases, count in (
            (np.arange(longer), fewest_taps + 1),
            (np.arange(longer, stride), fewest_taps),
        )
        if phases.size
    ]
    return _Axis(ranges, sweep.before - skipped * stride, (after + 1) * stride - size + sweep.after)


def _convolve(
    b: Rewriter, x: Register, values: Array, bias: Array | None, chosen: list[_Phases]
) -> Register:
    """Return a range of phases for each axis, as [N, phases..., outputs, positions...]."""
    rank, (inputs, outputs) = len(chosen), values.shape[:2]
    for index, each in enumerate(chosen):
        values = values.take(each.taps, 2 + 2 * index)  # the axis becomes [phases, taps]
    phase_axes, tap_axes = range(2, values.ndim, 2), range(3, values.ndim, 2)
    values = values.transpose(*phase_axes, 1, 0, *tap_axes)
    weights = np.ascontiguousarray(values.reshape(-1, inputs, *values.shape[-rank:]))
    biases = None if bias is None else np.tile(bias, len(weights) // outputs)
    y = b.conv(x, weights, biases, [each.sweep for each in chosen])
    positions = [SizeOf(y, 2 + index) for index in range(rank)]
    return b.reshape(y, [SizeOf(y, 0), *values.shape[: rank + 1], *positions])


def _interleave(b: Rewriter, y: Register, strides: list[int]) -> Register:
    """Turn [N, phases..., outputs, positions...] into [N, outputs, positions * phases...]."""
    rank = len(strides)
    pairs = [axis for index in range(rank) for axis in (rank + 2 + index, 1 + index)]
    sizes: list[Size] = []
    for axis, stride in enumerate(strides, rank + 2):
        if isinstance(positions := shape_of(y)[axis], int):
            sizes.append(positions * stride)
        else:  # -1 could stand for one size only, and for none in an empty batch
            length = b.elementwise("Mul", b.slice(b.shape(y), 0, axis, axis + 1), stride)
            sizes.append(SizesIn(length))
    moved = b.transpose(y, [0, rank + 1, *pairs])
    return b.reshape(moved, [SizeOf(moved, 0), SizeOf(moved, 1), *sizes])
