"""Put convolutions into their cheapest form."""

from ort_recurrent.compiler.graph import symbols
from ort_recurrent.compiler.graph.geometry import Padding, Sweep, with_size
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient
from ort_recurrent.compiler.program.instructions.convolutions import Conv, ConvTranspose
from ort_recurrent.compiler.program.instructions.moves import Pad, PadMode, Transpose, Window
from ort_recurrent.compiler.program.passes.needless_moves import LONGEST_CHAIN, only_reshapes
from ort_recurrent.compiler.program.passes.patterns import float_product
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register, shape_of


def untranspose(b: Rewriter, instruction: Instruction) -> Register | None:
    """Turn a ConvTranspose with a stride of 1 into a Conv with its kernel reversed.

    The Conv pads by what the other does not cut, so it never computes what is thrown away.
    """
    operation, product = instruction.operation, float_product(instruction)
    if not isinstance(operation, ConvTranspose) or not product:
        return None
    kernel, groups = product.values.shape[2:], operation.groups
    sweeps = []
    for sweep, size in zip(operation.sweeps, kernel, strict=True):
        reach = sweep.reach(size) - 1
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
    """Fold a Pad of zeros on the spatial axes into the padding of the Conv that reads it."""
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
    """Turn a depthwise Conv with one tap into a scale and a shift of each channel."""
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


def absorb_unfold(b: Rewriter, instruction: Instruction) -> Register | None:
    """Let a Conv read its own windows, where an unfold has copied them into its channels.

        x [N, C, L] -> Window [N, C, P, 3] -> Transpose [N, C, 3, P] -> Reshape [N, 3C, P] -> Conv

    If that Conv has one tap, it equals a Conv of x with three taps, and the same weights regrouped.
    """
    conv, product = instruction.operation, float_product(instruction)
    if not isinstance(conv, Conv) or conv.groups != 1 or conv.padding != Padding.EXPLICIT:
        return None
    if not product or not b.has_one_reader(product.weights):
        return None
    found = _windows_behind(product.x)
    if not found:
        return None
    unfold, order = found
    window, (source,), sizes = unfold.operation, unfold.reads, shape_of(unfold.result)
    assert isinstance(window, Window)
    tap_axis = len(sizes) - 1
    if tap_axis not in order or window.axis not in order:
        return None

    def count_before(axis: int) -> Int:
        return symbols.product([sizes[each] for each in order[: order.index(axis)]])

    # The Conv's channels must be [outer, taps, inner], and one swept axis must count the windows.
    shape, values = shape_of(product.x), product.values
    outer = exact_quotient(count_before(tap_axis), shape[0])
    if not isinstance(outer, int) or shape[1] != values.shape[1]:
        return None
    if outer < 1 or values.shape[1] % (outer * window.size):
        return None
    place = count_before(window.axis), sizes[window.axis]
    swept = [a for a in range(2, len(shape)) if (symbols.product(shape[:a]), shape[a]) == place]
    if not swept:
        return None
    axis = swept[0]
    sweep = conv.sweeps[axis - 2]
    channels = values.shape[1] // window.size
    new_shape = with_size(with_size(shape, 1, channels), axis, shape_of(source)[window.axis])
    new_sizes = [size if isinstance(size, int) else -1 for size in new_shape]
    if values.shape[axis] != 1 or sweep.before or sweep.after or new_sizes.count(-1) > 1:
        return None

    unit_axes = [each for each in range(tap_axis) if each not in order]
    x = b.transpose(source, unit_axes + [each for each in order if each != tap_axis])
    split = values.reshape(len(values), outer, window.size, -1, *values.shape[2:])
    # The taps change places with the kernel's axis of size 1.
    kernel = list(values.shape[2:])
    kernel[axis - 2] = window.size
    weights = split.swapaxes(2, axis + 2).reshape(len(values), channels, *kernel)
    sweeps = list(conv.sweeps)
    sweeps[axis - 2] = Sweep(sweep.stride * window.stride, window.dilation)
    return b.conv(b.reshape(x, new_sizes), weights.copy(), product.bias, sweeps)


def _windows_behind(x: Register) -> tuple[Instruction, list[int]] | None:
    """Return the Window whose elements x holds, and its axes in the order that x has them.

    Axes of size 1 have no place in that order.
    """
    chain: list[Instruction] = []
    while x.instruction and x.shape is not None and not isinstance(x.operation, Window):
        moves_all = isinstance(x.operation, Transpose) or only_reshapes(x.instruction)
        if not moves_all or len(chain) == LONGEST_CHAIN:
            return None
        chain.append(x.instruction)
        x = x.instruction.reads[0]
    if not x.instruction or x.shape is None or x.instruction.reads[0].shape is None:
        return None
    order = [axis for axis, size in enumerate(x.shape) if size != 1]
    for move in reversed(chain):
        if isinstance(move.operation, Transpose) and not only_reshapes(move):
            shape = shape_of(move.reads[0])
            long_axes = [axis for axis, size in enumerate(shape) if size != 1]
            if [shape[axis] for axis in long_axes] != [x.shape[axis] for axis in order]:
                return None  # a Reshape has merged or split axes
            origin = dict(zip(long_axes, order, strict=True))
            order = [origin[axis] for axis in move.operation.axes if axis in origin]
    return x.instruction, order
