"""Records of the Fourier transforms, STFT and DFT."""

import numpy as np

from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import Sweep, with_size
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, is_size, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import AxisUse, Window, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.record import Op, Trait, describes
from ort_recurrent.compiler.program.instructions.layers import RepairFourier
from ort_recurrent.compiler.program.instructions.resizing import SizeOf
from ort_recurrent.compiler.program.passes import fourier
from ort_recurrent.compiler.program.registers import Register

# A short transform may be one product with its basis. Any other must factor into two small ones.
_SHORT = 128
_LONGEST = 2048
_FACTOR = 8


class Transform(Op):
    keeps_type = True
    limits = f"a fixed length: up to {_SHORT}, or a multiple of {_FACTOR} up to {_LONGEST}"

    def checked_length(self, length: object) -> int:
        if not isinstance(length, int) or length < 2:
            raise self.declined("does not have a fixed length above 1")
        if length > _LONGEST or (length > _SHORT and length % _FACTOR):
            raise self.declined(f"has the length {length}, which is too long or does not factor")
        return length


def _spectrum(b: Emitter, x: Register, rank: int, window: Array, bins: int) -> Register:
    """Return [..., bins, 2] for real frames [..., n]."""
    n = len(window)
    if fourier.gains(n, bins):
        basis = fourier.Basis(window.astype(np.float64), bins, -1, is_interleaved=True)
        return fourier.as_pairs(b, fourier.padded_spectrum(b, x, rank - 1, basis), rank - 1, basis)
    rows = fourier.roots_of_unity(np.outer(np.arange(bins), np.arange(n)), n) * window
    weights = np.stack([rows.real, rows.imag], axis=1).reshape(2 * bins, n)
    y = b.linear(x, weights.astype(np.float32))
    return b.reshape_last(y, rank - 1, bins, 2)


def _repaired(
    b: Emitter, y: Register, x: Register, window: Array, repair: RepairFourier
) -> Register:
    """Return y [..., bins, parts], with infinities where ORT has them for x [..., size, parts]."""

    def in_rows(each: Register) -> Register:
        *frames, size, parts = shape_in(each)
        assert isinstance(size, int) and isinstance(parts, int)
        return b.reshape_last(each, len(frames), size * parts)

    rows = b.apply(repair, in_rows(y), in_rows(x), window.astype(np.float32))
    return b.reshape(rows, [SizeOf(y, axis) for axis in range(len(shape_in(y)))])


def _parts(b: Emitter, x: Register, axis: int) -> list[Register]:
    return [b.squeeze(b.slice(x, axis, i, i + 1), [axis]) for i in (0, 1)]


@describes("STFT", traits=Trait.FOURIER | Trait.BATCH_FIRST)
class STFT(Transform):
    limits = f"a real signal, a constant step and window, and {Transform.limits}"

    def length(self) -> object:
        return self.fact(3).scalar if self.optional(2) is None else self.fact(2).size

    def shape(self) -> Shape:
        shape, length, step = self.input_shape(), self.length(), self.fact(1).scalar
        if len(shape) not in (2, 3):
            raise self.declined("is not valid")
        frames: Int = new_size()
        bins: Int = new_size()
        if isinstance(length, int) and length > 0:
            bins = length // 2 + 1 if self.attribute("onesided", 1) else length
            if isinstance(shape[1], int) and isinstance(step, int) and step > 0:
                frames = Sweep(step).positions(shape[1], length) if shape[1] >= length else frames
        return shape[0], frames, bins, 2

    def data_axes(self) -> list[AxisUse]:
        length, step = self.length(), self.fact(1).scalar
        self.shape()  # declines unless the rank is valid
        if not isinstance(length, int) or not isinstance(step, int) or min(length, step) < 1:
            raise Declined("its frame length and step are not constant")
        uses = kept_except(self.input_rank(), mixed=[2])
        uses[1] = Window(1, length, step)
        return uses

    def lower(self, b: Emitter) -> Register:
        x, shape, step = self.floats(b), self.input_shape(), self.fact(1).scalar
        length = self.checked_length(self.length())
        if len(shape) < 2 or shape[2:] not in ((), (1,)):
            raise self.declined("has a signal that is not known to be real")
        window = np.ones(length) if self.optional(2) is None else self.fact(2).constant
        if window is None or not isinstance(step, int) or not np.isfinite(window).all():
            raise self.declined("has a step or a window that is not constant and finite")
        lengths_agree = self.optional(3) is None or self.fact(3).scalar == length
        if step < 1 or window.ndim != 1 or not lengths_agree:
            raise self.declined("is not valid")
        frames = b.window(b.squeeze(x, [2]) if shape[2:] else x, 1, length, step)
        bins = length // 2 + 1 if self.attribute("onesided", 1) else length
        y = _spectrum(b, frames, 3, window, bins)
        return _repaired(b, y, b.unsqueeze(frames, [3]), window, RepairFourier(1, 2, False))


@describes("DFT", traits=Trait.FOURIER)
class DFT(Transform):
    def along(self) -> int:
        axis = self.attribute("axis", 1 if self.facts.opset < 20 else -2)
        if self.optional(2) is not None:
            axis = self.fact(2).scalar
        if not isinstance(axis, int):
            raise self.declined("has an axis that is not constant")
        axis = args.positive_axis(axis, self.input_rank())
        if axis == self.input_rank() - 1:
            raise self.declined("is not valid")
        return axis

    @property
    def gives_real(self) -> bool:
        return bool(self.attribute("inverse") and self.attribute("onesided"))

    def length(self) -> Int:
        size = self.input_shape()[self.along()]
        length = 2 * (size - 1) if self.gives_real else size
        given = length if self.optional(1) is None else self.fact(1).scalar
        return given if is_size(given) else new_size()

    def shape(self) -> Shape:
        size = self.length()
        if self.attribute("onesided") and not self.gives_real:
            size = size // 2 + 1
        return *with_size(self.input_shape(), self.along(), size)[:-1], 1 if self.gives_real else 2

    def lower(self, b: Emitter) -> Register:
        shape, axis, n = self.input_shape(), self.along(), self.checked_length(self.length())
        rank, size, parts = len(shape), shape[axis], shape[-1]
        if not (isinstance(size, int) and size and isinstance(parts, int) and parts in (1, 2)):
            raise self.declined("has an input whose sizes are not fixed")
        order = [*range(axis), *range(axis + 1, rank), axis]
        x = b.transpose(self.floats(b), order)  # [..., parts, size]
        if self.gives_real:
            if parts != 2 or size != n // 2 + 1:
                raise self.declined("does not read half of a spectrum of its length")
            y = _real_signal(b, x, rank, n)
        else:
            if parts == 2 and self.attribute("onesided"):
                raise self.declined("is not valid")
            y = self._complex_result(b, b.pad(x, [(rank - 1, 0, n - size)]), n)
        is_inverse = bool(self.attribute("inverse"))
        if is_inverse:
            y = b.elementwise("Div", y, float(n))
        samples = b.transpose(x, [*range(rank - 2), rank - 1, rank - 2])
        repair = RepairFourier(parts, 1 if self.gives_real else 2, is_inverse)
        y = _repaired(b, y, samples, np.ones(n), repair)
        return b.transpose(y, [*range(axis), rank - 2, *range(axis, rank - 2), rank - 1])

    def _complex_result(self, b: Emitter, x: Register, n: int) -> Register:
        """Return [..., bins, 2]. The transform of p + iq is that of p, plus i times that of q."""
        rank, bins = self.input_rank(), n // 2 + 1 if self.attribute("onesided") else n
        y = _spectrum(b, x, rank, np.ones(n), bins)
        if self.attribute("inverse"):
            y = b.elementwise("Mul", y, np.array([1, -1], np.float32))
        if self.input_shape()[-1] == 1:
            return b.squeeze(y, [rank - 2])
        p, q = _parts(b, y, rank - 2)
        swapped = b.gather(q, np.array([1, 0], np.int64), rank - 1)
        return b.elementwise("Add", p, b.elementwise("Mul", swapped, np.array([-1, 1], np.float32)))


def _real_signal(b: Emitter, x: Register, rank: int, n: int) -> Register:
    """Return n times the signal [..., n, 1], given half of its spectrum as [..., 2, bins].

    The real part of a spectrum minus its imaginary part is the signal's Hartley transform, which
    is its own inverse. So a forward transform of real numbers does the work.
    """
    k = np.arange(n, dtype=np.int64)
    real, imaginary = _parts(b, b.gather(x, np.minimum(k, n - k), rank - 1), rank - 2)
    signs = np.where(k == 0, 0, np.sign(2 * k - n)).astype(np.float32)
    hartley = b.elementwise("Add", real, b.elementwise("Mul", imaginary, signs))
    y = _spectrum(b, hartley, rank - 1, np.ones(n), n)
    return b.unsqueeze(b.elementwise("Sub", *_parts(b, y, rank - 1)), [rank - 1])
