"""Put convolutions into their cheapest form."""

from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.program.instructions.convolutions import Conv, ConvTranspose
from ort_recurrent.compiler.program.instructions.moves import Pad, PadMode
from ort_recurrent.compiler.program.passes.patterns import float_product
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register, shape_of


def untranspose(b: Rewriter, instruction: Instruction) -> Register | None:
    """With a stride of 1, a ConvTranspose is a Conv with its kernel reversed.

    The Conv pads by what the other does not cut, so it never computes what is thrown away.
    """
    operation, product = instruction.operation, float_product(instruction)
    if not isinstance(operation, ConvTranspose) or not product:
        return None
    kernel, groups = product.values.shape[2:], operation.groups
    sweeps = []
    for sweep, size in zip(operation.sweeps, kernel, strict=True):
        reach = (size - 1) * sweep.dilation
        if sweep.stride != 1 or max(sweep.before, sweep.after) > reach:
            return None
        sweeps.append(sweep._replace(before=reach - sweep.before, after=reach - sweep.after))
    if not b.has_one_use(product.weights):
        return None
    inputs, outputs = len(product.values) // groups, product.values.shape[1]
    # Reversing the flattened kernel reverses each of its axes.
    grouped = product.values.reshape(groups, inputs, outputs, -1)[..., ::-1]
    weights = grouped.swapaxes(1, 2).reshape(groups * outputs, inputs, *kernel)
    return b.conv(product.x, weights.copy(), product.bias, sweeps, groups)


def absorb_padding(b: Rewriter, instruction: Instruction) -> Register | None:
    """A border of zeros on the swept axes becomes the Conv's own."""
    conv = instruction.operation
    if not isinstance(conv, Conv) or conv.padding != Padding.EXPLICIT:
        return None
    padded, *parameters = instruction.reads
    pad = padded.instruction
    if not pad or not isinstance(pad.operation, Pad) or pad.operation.mode != PadMode.CONSTANT:
        return None
    x, *fill = pad.reads
    if x.rank != 2 + len(conv.sweeps) or any(f.constant is None or f.constant.any() for f in fill):
        return None
    sweeps = list(conv.sweeps)
    for axis, before, after in pad.operation.borders:
        if before == after == 0:
            continue
        if not 2 <= axis < 2 + len(sweeps) or min(before, after) < 0:
            return None
        own = sweeps[axis - 2]
        sweeps[axis - 2] = own._replace(before=own.before + before, after=own.after + after)
    return b.apply(Conv(conv.groups, conv.padding, tuple(sweeps)), x, *parameters)


def scale_channels(b: Rewriter, instruction: Instruction) -> Register | None:
    """A depthwise Conv with one tap only scales and shifts each channel."""
    conv, product = instruction.operation, float_product(instruction)
    if not isinstance(conv, Conv) or not product or set(conv.sweeps) != {Sweep()}:
        return None
    if not conv.groups == product.values.size == shape_of(product.x)[1]:
        return None
    if not b.has_one_use(product.weights):
        return None
    shape = (conv.groups, *[1] * len(conv.sweeps))
    scale = product.values.reshape(shape)
    if product.bias is None or product.bias.constant is None:
        return b.elementwise("Mul", product.x, scale)
    return b.elementwise("MulAdd", product.x, scale, product.bias.constant.reshape(shape))
