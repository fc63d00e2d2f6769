"""Compute a windowed DFT, whose basis is stored as weights, in two small products.

With w = exp(-2 pi i / n), bin k of a frame x is the sum over j of window[j] * x[j] * w**(j * k).
Split n = n1 * n2, j = j1 * n2 + j2 and k = k1 + n1 * k2, as Cooley and Tukey do. Then

    y[j2, k1] = sum over j1 of x[j] * window[j] * w**(j * k1)
    bin[k]    = sum over j2 of y[j2, k1] * w**(n1 * j2 * k2)

For n = 256 that is 17,408 real products, where the basis takes 66,048.

The two products have other zeros than the basis. So a bin that is exactly 0 may come out as 1e-8,
and the basis stays if anything could tell. An infinity may come out as NaN, so a RepairProduct
works out a frame that holds one from the signs of the basis.
"""

import math
from typing import NamedTuple

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.layers import RepairProduct
from ort_recurrent.compiler.program.passes.exactness import tolerates_rounding
from ort_recurrent.compiler.program.passes.filter_banks import as_filter_bank
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register, shape_of

# Relative to the window at that tap: a stored weight is the rounded product of two rounded numbers.
_TOLERANCE = 2.0**-22


class Basis(NamedTuple):
    """A windowed DFT: for each of the first bins, a cosine and a sine."""

    window: Array
    bins: int
    sine_sign: int
    is_interleaved: bool  # cosine, sine, cosine and so on; else all the cosines come first

    @property
    def padded_bins(self) -> int:
        """The bins that the two products give."""
        n1 = _first_factor(len(self.window))
        return math.ceil(self.bins / n1) * n1

    def stages(self) -> tuple[Array, Array]:
        """Return the weights of the two products: [n2, n1, 2 * n1], and [parts of k2, 2 * n2]."""
        n1 = _first_factor(len(self.window))
        n2 = len(self.window) // n1
        second = _second_stage(n2, self.padded_bins // n1, self.sine_sign)
        return _first_stage(self.window, n1, n2), second


def factor_fourier_basis(b: Rewriter, instruction: Instruction) -> Register | None:
    bank = as_filter_bank(b, instruction)
    if bank is None:
        return None
    rows, n = bank.filters.shape
    basis = _find_basis(bank.filters) if rows % 2 == 0 and gains(n, rows // 2) else None
    if basis is None or not tolerates_rounding(b, instruction.result):
        return None

    frames, rank = bank.frames(), len(shape_of(bank.product.x)) - 1
    filters = np.sign(bank.filters)
    halves = (filters[0::2], filters[1::2]) if basis.is_interleaved else np.split(filters, 2)
    signs = np.zeros((2, basis.padded_bins, n), np.int8)
    signs[:, : basis.bins] = halves
    estimate = padded_spectrum(b, frames, rank, basis)
    spectrum = b.apply(RepairProduct(), estimate, frames, signs.reshape(-1, n))
    if basis.is_interleaved:
        return bank.result([b.reshape_last(as_pairs(b, spectrum, rank, basis), rank, rows)])
    starts = 0, basis.padded_bins
    return bank.result([b.slice(spectrum, rank, start, start + basis.bins) for start in starts])


def gains(n: int, bins: int) -> bool:
    """Return whether the two products save enough of the multiplications of the basis."""
    n1 = _first_factor(n)
    factored = 2 * n * n1 + 4 * math.ceil(bins / n1) * n
    return factored * policy.LEAST_FOURIER_GAIN <= 2 * bins * n


def padded_spectrum(b: Builder, frames: Register, rank: int, basis: Basis) -> Register:
    """Return [..., cosines and then sines] of the padded bins. ``rank`` axes count the frames."""
    first_stage, second_stage = basis.stages()
    n2, n1, _ = first_stage.shape
    samples = _swap_last_axes(b, b.reshape_last(frames, rank, n1, n2), rank)
    y = b.matmul(b.unsqueeze(samples, [rank + 1]), first_stage)
    spectrum = b.matmul(second_stage, b.reshape_last(y, rank, 2 * n2, n1))
    return b.reshape_last(spectrum, rank, 2 * basis.padded_bins)


def as_pairs(b: Builder, spectrum: Register, rank: int, basis: Basis) -> Register:
    """Return a `padded_spectrum` as [..., bins, 2]."""
    halves = b.reshape_last(spectrum, rank, 2, basis.padded_bins)
    return _swap_last_axes(b, b.slice(halves, rank + 1, 0, basis.bins), rank)


def _swap_last_axes(b: Builder, x: Register, rank: int) -> Register:
    return b.transpose(x, [*range(rank), rank + 1, rank])


def _first_factor(n: int) -> int:
    factors = [factor for factor in range(1, 4 * policy.BEST_FOURIER_FACTOR) if n % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / policy.BEST_FOURIER_FACTOR)))


def roots_of_unity(exponents: Array, n: int) -> Array:
    """Return w**exponents, with parts that are exactly 0 at the quarter turns."""
    roots = np.exp(-2j * np.pi * (exponents % n) / n)
    return np.asarray(np.where(4 * exponents % n == 0, np.round(roots), roots))


def _find_basis(filters: Array) -> Basis | None:
    rows, n = filters.shape
    window = filters[0].astype(np.float64)  # the cosine of bin 0 is 1 throughout
    if not np.isfinite(window).all():
        return None
    tolerance = _TOLERANCE * np.abs(window)

    def fits(cosines: Array, sines: Array, sign: int) -> bool:
        for k, (cosine, sine) in enumerate(zip(cosines, sines, strict=True)):
            ideal = window * roots_of_unity(k * np.arange(n), n)
            errors = np.abs([cosine - ideal.real, sine + sign * ideal.imag])
            if not (errors <= tolerance).all():
                return False
        return True

    for sign in (-1, 1):
        if fits(filters[: rows // 2], filters[rows // 2 :], sign):
            return Basis(window, rows // 2, sign, is_interleaved=False)
        if fits(filters[0::2], filters[1::2], sign):
            return Basis(window, rows // 2, sign, is_interleaved=True)
    return None


def _first_stage(window: Array, n1: int, n2: int) -> Array:
    """Return [j2, j1, (real or imaginary, k1)]."""
    j = np.arange(n1 * n2).reshape(n1, n2).T[..., None]
    factors = window[j] * roots_of_unity(j * np.arange(n1), n1 * n2)
    return np.concatenate([factors.real, factors.imag], axis=-1).astype(np.float32)


def _second_stage(n2: int, k2_count: int, sine_sign: int) -> Array:
    """Return [(real or imaginary, k2), (j2, real or imaginary)]: complex products, spelled out."""
    factors = roots_of_unity(np.outer(np.arange(k2_count), np.arange(n2)), n2)
    real = np.stack([factors.real, -factors.imag], axis=-1)
    imaginary = np.stack([factors.imag, factors.real], axis=-1)
    # The imaginary part of w**j is minus a sine.
    both = np.stack([real, -sine_sign * imaginary])
    return both.reshape(2 * k2_count, 2 * n2).astype(np.float32)
