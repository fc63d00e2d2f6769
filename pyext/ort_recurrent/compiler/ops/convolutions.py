"""Records of convolutions and pools."""

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import Padding, Sweep, reduced_shape
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, is_size, new_size
from ort_recurrent.compiler.ops.arithmetic import LARGEST_FLOAT
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Kept, Spread, Window, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import MakeConstant, Op, Trait, describes, unknown_sizes
from ort_recurrent.compiler.program.instructions.convolutions import Divisor, Pool
from ort_recurrent.compiler.program.registers import Register

_PADDINGS = {
    "NOTSET": Padding.EXPLICIT,
    "VALID": Padding.EXPLICIT,
    "SAME_UPPER": Padding.SAME_UPPER,
    "SAME_LOWER": Padding.SAME_LOWER,
}


def _at_least_lowest(b: Emitter, x: Register) -> Register:
    return b.elementwise("Max", x, -LARGEST_FLOAT)


class Sliding(Op):
    """An op that slides a kernel along the spatial axes of an input [N, C, ...]."""

    def kernel(self) -> tuple[int, ...]:
        return tuple(self.attribute("kernel_shape", ()))

    def channels(self) -> Int:
        return self.input_shape()[1]

    def padding(self) -> Padding:
        name = self.attribute("auto_pad", "NOTSET")
        if name not in _PADDINGS or (name != "NOTSET" and any(self.attribute("pads", ()))):
            raise self.declined("has an unknown auto_pad, or pads as well")
        return _PADDINGS[name]

    def sweeps(self) -> list[Sweep]:
        kernel = self.kernel()
        count = len(kernel)
        strides = self.attribute("strides") or [1] * count
        dilations = self.attribute("dilations") or [1] * count
        pads = self.attribute("pads") or [0] * 2 * count
        has_each_axis = len(strides) == len(dilations) == count and len(pads) == 2 * count
        if not count or not has_each_axis or min(*kernel, *strides, *dilations) < 1:
            raise self.declined("is not valid")
        if min(pads) < 0:
            raise self.declined("has negative pads")
        return list(map(Sweep, strides, dilations, pads[:count], pads[count:]))

    def lengths(self) -> Shape:
        """Return the sizes of the axes that the kernel moves along."""
        count, shape = len(self.kernel()), self.fact().shape
        if shape is not None and len(shape) != count + 2:
            raise self.declined("is not valid")
        return unknown_sizes(count) if shape is None else shape[2:]

    def is_pointwise(self, size: int, sweep: Sweep) -> bool:
        return size == sweep.stride == 1 and sweep.before == sweep.after == 0

    def positions(self, length: Int, size: int, sweep: Sweep) -> Int:
        """Return the result's size along one axis."""
        if self.is_pointwise(size, sweep):
            return length
        padding, room = self.padding(), sweep.room(length, size)
        # ORT's sizes for these have changed between releases, and differ from ONNX's.
        if self.attribute("ceil_mode") or (padding != Padding.EXPLICIT and sweep.dilation > 1):
            return new_size()
        if not isinstance(length, int):
            keeps_length = padding != Padding.EXPLICIT or room == length - 1
            if keeps_length and sweep.stride == 1:
                return length
            exact = exact_quotient(room + sweep.stride, sweep.stride)
            return exact if padding == Padding.EXPLICIT and exact and is_size(exact) else new_size()
        fits = padding != Padding.EXPLICIT or is_size(room)
        return sweep.positions(length, size, padding) if fits else new_size()

    def shape(self) -> Shape:
        lengths = self.lengths()
        try:
            sizes = tuple(map(self.positions, lengths, self.kernel(), self.sweeps()))
        except Declined:
            sizes = unknown_sizes(len(lengths))
        rows = new_size() if self.fact().shape is None else self.input_shape()[0]
        return rows, self.channels(), *sizes

    def spatial_axes(self) -> list[AxisUse]:
        uses: list[AxisUse] = []
        axes = zip(self.lengths(), self.kernel(), self.sweeps(), strict=True)
        for axis, (length, size, sweep) in enumerate(axes, 2):
            is_kept = self.is_pointwise(size, sweep)
            uses.append(Kept(axis) if is_kept else self.window(axis, length, size, sweep))
        return uses

    def window(self, axis: int, length: Int, size: int, sweep: Sweep) -> AxisUse:
        """Return the window along an axis, or MIXED if where it lies depends on the length."""
        explicit = sweep.made_explicit(length, size, self.padding())
        if explicit is None or (self.padding() != Padding.EXPLICIT and sweep.dilation > 1):
            return MIXED
        room = explicit.room(length, size)
        if self.attribute("ceil_mode") and room // sweep.stride * sweep.stride != room:
            return MIXED
        return Window(axis, size, *explicit)

    def remove_padding(self, index: int, window: Window, constant: MakeConstant) -> None:
        has_auto_pad = self.attribute("auto_pad", "").startswith("SAME")
        uses = self.spatial_axes()
        uses[window.axis - 2] = window
        befores, afters = [], []
        for use, sweep in zip(uses, self.sweeps(), strict=True):
            if use == MIXED and has_auto_pad:
                raise Declined("its padding along another axis depends on that axis's size")
            padded = use if isinstance(use, Window) else sweep
            befores.append(padded.before)
            afters.append(padded.after)
        for name in ("auto_pad", "output_shape", "output_padding"):
            self.node.attributes.pop(name, None)
        self.set_attributes(pads=befores + [max(after, 0) for after in afters])
        if min(afters) < 0:  # only in a transposed convolution
            self.set_attributes(output_padding=[max(-after, 0) for after in afters])

    def must_fail(self) -> bool:
        return self.input_rank() != len(self.kernel()) + 2

    def check_can_compile(self) -> None:
        if len(self.lengths()) > 2:
            raise self.declined("has more than two dimensions")
        for size, sweep in zip(self.kernel(), self.sweeps(), strict=True):
            if self.padding() != Padding.EXPLICIT and (sweep.dilation > 1 or sweep.stride > size):
                raise self.declined("has auto_pad with gaps in or between its windows")


class Convolution(Sliding):
    keeps_rank = True
    weights_index = 1

    def weights_shape(self) -> Shape:
        shape = self.input_shape(self.weights_index)
        if len(shape) < 3:
            raise self.declined("is not valid")
        return shape

    def kernel(self) -> tuple[int, ...]:
        sizes = self.weights_shape()[2:]
        kernel = super().kernel() or tuple(size for size in sizes if isinstance(size, int))
        if len(kernel) != len(sizes):
            raise self.declined("has a kernel whose size is not known")
        return kernel

    def channels(self) -> Int:
        return self.weights_shape()[0]

    def checked_groups(self, weights: Array) -> int:
        """Return the number of groups, or decline if the weights do not fit them or the kernel."""
        groups: int = self.attribute("group", 1)
        fits = weights.size and weights.shape[2:] == self.kernel()
        if not fits or groups < 1 or len(weights) % groups:
            raise self.declined("is not valid")
        return groups


@describes("Conv", traits=Trait.CONVOLUTION | Trait.BATCH_FIRST)
class Conv(Convolution):
    keeps_type = True
    limits = "one or two dimensions, with constant and finite weights"

    def data_axes(self) -> list[AxisUse]:
        return [Kept(0), MIXED, *self.spatial_axes()]

    def window_axes(self) -> range:
        return range(2, self.input_rank())

    def parameters(self) -> tuple[Array, Array | None, int]:
        """Return the weights, the bias and the number of groups."""
        weights, bias = self.fact(1).constant, self.facts.constant(self.optional(2))
        if weights is None or (bias is None and self.optional(2) is not None):
            raise self.declined("has weights that are not constant")
        # Taps on padding are left out, and would have made a NaN of an infinity.
        if not np.isfinite(weights).all():
            raise self.declined("has weights that are not finite")
        if weights.dtype != np.float32 or (bias is not None and bias.shape != (self.channels(),)):
            raise self.declined("is not valid")
        return weights, bias, self.checked_groups(weights)

    def is_plain_product(self) -> bool:
        """Return whether it is a product over the channels, best compiled as a Linear."""
        is_pointwise = all(map(self.is_pointwise, self.kernel(), self.sweeps()))
        is_large = (
            len(self.lengths()) == 1 and (self.fact(1).size or 0) >= policy.FEWEST_WEIGHTS_TO_FETCH
        )
        suits_linear = set(self.lengths()) == {1} or len(self.lengths()) > 2 or is_large
        return is_pointwise and suits_linear and self.attribute("group", 1) == 1

    def product(self, b: Emitter, matrix: Array, bias: Array | None) -> Register:
        rank = self.input_rank()
        channels_last = b.transpose(self.floats(b), [0, *range(2, rank), 1])
        result = b.linear(channels_last, matrix, bias)
        return b.transpose(result, [0, rank - 1, *range(1, rank - 1)])

    def lower(self, b: Emitter) -> Register:
        weights, bias, groups = self.parameters()
        if self.is_plain_product():
            return self.product(b, weights.reshape(weights.shape[:2]), bias)
        self.check_can_compile()
        return b.conv(self.floats(b), weights, bias, self.sweeps(), groups, self.padding())


@describes("ConvTranspose", traits=Trait.BATCH_FIRST)
class ConvTranspose(Conv):
    limits = f"{Conv.limits}; `output_shape` needs fixed sizes"

    def channels(self) -> Int:
        groups: int = self.attribute("group", 1)
        return self.weights_shape()[1] * groups

    def sweeps(self) -> list[Sweep]:
        """Return the sweeps, with every kind of padding turned into what is cut from each end."""
        sweeps = super().sweeps()
        extras = self.attribute("output_padding") or [0] * len(sweeps)
        if len(extras) != len(sweeps):
            raise self.declined("is not valid")
        found = []
        for axis, (sweep, extra) in enumerate(zip(sweeps, extras, strict=True)):
            if not 0 <= extra < sweep.stride:
                raise self.declined("has an output_padding that is not below its stride")
            before, after = sweep.before, sweep.after
            if (excess := self._excess(axis, sweep, extra)) is not None:
                before, after = self.padding().split(excess)
            found.append(sweep._replace(before=before, after=after - extra))
        return found

    def _excess(self, axis: int, sweep: Sweep, extra: int) -> int | None:
        """Return how much the whole result exceeds the size that is asked for, if one is."""
        length, wanted = self.lengths()[axis], self.attribute("output_shape")
        whole = (length - 1) * sweep.stride + sweep.reach(self.kernel()[axis]) + extra
        if wanted and len(wanted) != len(self.kernel()):
            raise self.declined("has an output_shape of another rank than its kernel")
        if not wanted and self.padding() == Padding.EXPLICIT:
            return None
        excess = whole - (wanted[axis] if wanted else length * sweep.stride)
        if not isinstance(excess, int) or excess < 0 or (extra and not wanted):
            raise self.declined("asks for a size that it is not known to reach")
        return excess

    def positions(self, length: Int, size: int, sweep: Sweep) -> Int:
        result = sweep.transposed_length(length, size)
        return result if is_size(result) else new_size()

    def window(self, axis: int, length: Int, size: int, sweep: Sweep) -> AxisUse:
        return Spread(axis, size, *sweep)

    def lower(self, b: Emitter) -> Register:
        weights, bias, groups = self.parameters()
        if self.is_plain_product():
            return self.product(b, weights.reshape(weights.shape[:2]).T, bias)
        if len(self.lengths()) > 2:
            raise self.declined("has more than two dimensions")
        return b.conv_transpose(self.floats(b), weights, bias, self.sweeps(), groups)


@describes("LpPool", traits=Trait.BATCH_FIRST)
class Pooling(Sliding):
    def shapes(self) -> list[Shape]:
        if self.input_rank() < 3:
            raise self.declined("is not valid")
        return [self.shape()] * 2  # MaxPool may give the indices too

    def data_axes(self) -> list[AxisUse]:
        if len(self.node.outputs) > 1:
            return [MIXED] * self.input_rank()  # the indices count through the whole input
        return [Kept(0), Kept(1), *self.spatial_axes()]

    def window_axes(self) -> range:
        return range(2, self.input_rank())


@describes("AveragePool", "MaxPool", traits=Trait.BATCH_FIRST)
class CompiledPooling(Pooling):
    limits = "one or two dimensions, and no indices"

    def padding_value(self, index: int) -> float:
        if self.name != "MaxPool":
            return 0.0
        dtype = self.fact().dtype
        if dtype is None or not dtype.is_floating_point():
            raise Declined("it pools values that are not floats")
        return float(np.finfo(dtype.numpy()).min)

    def lower(self, b: Emitter) -> Register:
        self.check_can_compile()
        kernel, sweeps = self.kernel(), tuple(self.sweeps())
        if any(max(s.before, s.after) >= size for size, s in zip(kernel, sweeps, strict=True)):
            raise self.declined("is not valid: its pads are as large as its kernel")
        for length, sweep in zip(self.lengths(), sweeps, strict=True):
            has_gaps = sweep.before and sweep.dilation > 1 and not is_size(length - sweep.dilation)
            if has_gaps and self.name == "MaxPool":
                raise self.declined("may have a window that meets only padding")
        ceil_mode = bool(self.attribute("ceil_mode"))
        if ceil_mode and self.attribute("auto_pad", "NOTSET") != "NOTSET":
            raise self.declined("has both auto_pad and ceil_mode")
        pool = Pool(self.name, kernel, sweeps, self.padding(), ceil_mode, self.divisor())
        result = b.apply(pool, self.floats(b))
        return _at_least_lowest(b, result) if self.starts_from_lowest() else result

    def starts_from_lowest(self) -> bool:
        """Return whether ORT's maximum over -inf alone is the lowest float, as it mostly is."""
        sweeps = self.sweeps()
        has_own_kernel = len(sweeps) == 2 and sweeps[1].stride <= 2
        is_dilated = any(sweep.dilation > 1 for sweep in sweeps)
        return self.name == "MaxPool" and not has_own_kernel and not is_dilated

    def divisor(self) -> Divisor:
        if not self.attribute("count_include_pad"):
            return Divisor.INPUT
        # ORT's kernel for older opsets differs on an input that is shorter than the window.
        is_older_kernel = self.facts.opset < 19 and not self.attribute("ceil_mode")
        return Divisor.WHOLE_WINDOW if is_older_kernel else Divisor.INPUT_AND_PADDING


@describes("GlobalLpPool")
class GlobalPooling(Op):
    keeps_type = True

    def pooled(self) -> range:
        if self.input_rank() < 3:
            raise self.declined("is not valid")
        return range(2, self.input_rank())

    def shape(self) -> Shape:
        return reduced_shape(self.input_shape(), self.pooled(), keepdims=True)

    def data_axes(self) -> list[AxisUse]:
        return kept_except(self.input_rank(), self.pooled())


@describes("GlobalAveragePool", "GlobalMaxPool")
class CompiledGlobalPooling(GlobalPooling):
    def lower(self, b: Emitter) -> Register:
        name = "ReduceMax" if self.name == "GlobalMaxPool" else "ReduceMean"
        x, rank = self.floats(b), self.input_rank()
        for axis, size in enumerate(self.input_shape()[1:], 1):
            if not is_size(size - 1):  # a window of one is a view, which fails as ORT does if empty
                x = b.squeeze(b.window(x, axis, 1), [rank])
        result = b.reduce(name, x, self.pooled())
        return _at_least_lowest(b, result) if self.name == "GlobalMaxPool" else result
