"""Compute a windowed DFT, whose basis is stored as weights, in two small products.

With w = exp(-2 pi i / n), bin k of a frame x is the sum over j of window[j] * x[j] * w**(j * k).
Split n = n1 * n2, j = j1 * n2 + j2 and k = k1 + n1 * k2, as Cooley and Tukey do. Then

    y[j2, k1] = sum over j1 of x[j] * window[j] * w**(j * k1)
    bin[k]    = sum over j2 of y[j2, k1] * w**(n1 * j2 * k2)

For n = 256 that is 17,408 real products, where the basis takes 66,048. A frame that holds a NaN
still gives NaN in every bin. One that holds an infinity gives no finite bin, as before, but may
give NaN where the basis gave an infinity.
"""

import math
from typing import NamedTuple

import numpy as np

from ort_recurrent.program.instructions import Array, Instruction, Register, shape_of
from ort_recurrent.program.operations.resizing import SizeOf
from ort_recurrent.program.passes.filter_banks import as_filter_bank
from ort_recurrent.program.passes.rewriter import Rewriter

# Of the window's value at that tap. A stored weight is the rounded product of two rounded numbers.
_TOLERANCE = 2.0**-22
# The floats in the widest vector: each product's rows are then whole vectors.
_BEST_N1 = 16


class _Basis(NamedTuple):
    window: Array
    sine_sign: int
    is_interleaved: bool  # cosine, sine, cosine and so on; else all the cosines come first


def factor_fourier_basis(b: Rewriter, instruction: Instruction) -> Register | None:
    bank = as_filter_bank(b, instruction)
    if bank is None:
        return None
    rows, n = bank.filters.shape
    bins, n1 = rows // 2, _first_factor(n)
    n2, k2_count = n // n1, math.ceil(bins / n1)
    products = 2 * n * n1 + 4 * k2_count * n2 * n1
    if rows % 2 or 2 * products > rows * n:
        return None
    basis = _find_basis(bank.filters)
    if basis is None:
        return None

    frames = bank.frames()
    rank = len(shape_of(bank.product.x)) - 1  # of the axes that count frames

    def reshape(x: Register, *sizes: int) -> Register:
        return b.reshape(x, [*(SizeOf(x, axis) for axis in range(rank)), *sizes])

    def swap_last_axes(x: Register) -> Register:
        return b.transpose(x, [*range(rank), rank + 1, rank])

    samples = b.unsqueeze(swap_last_axes(reshape(frames, n1, n2)), [rank + 1])
    y = b.matmul(samples, _first_stage(basis.window, n1, n2))
    second_stage = _second_stage(n2, k2_count, basis.sine_sign)
    spectrum = b.matmul(second_stage, reshape(y, 2 * n2, n1))
    half = k2_count * n1
    if basis.is_interleaved:
        pairs = swap_last_axes(b.slice(reshape(spectrum, 2, half), rank + 1, 0, bins))
        return bank.result([reshape(pairs, rows)])
    spectrum = reshape(spectrum, 2 * half)
    return bank.result([b.slice(spectrum, rank, start, start + bins) for start in (0, half)])


def _first_factor(n: int) -> int:
    factors = [factor for factor in range(1, 4 * _BEST_N1) if n % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / _BEST_N1)))


def _roots(exponents: Array, n: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (exponents % n) / n))


def _find_basis(filters: Array) -> _Basis | None:
    rows, n = filters.shape
    window = filters[0].astype(np.float64)  # the cosine of bin 0 is 1 throughout
    if not np.isfinite(window).all():
        return None
    tolerance = _TOLERANCE * np.abs(window)

    def fits(cosines: Array, sines: Array, sign: int) -> bool:
        for k, (cosine, sine) in enumerate(zip(cosines, sines, strict=True)):
            ideal = window * _roots(k * np.arange(n), n)
            errors = np.abs([cosine - ideal.real, sine + sign * ideal.imag])
            if not (errors <= tolerance).all():
                return False
        return True

    for sign in (-1, 1):
        if fits(filters[: rows // 2], filters[rows // 2 :], sign):
            return _Basis(window, sign, is_interleaved=False)
        if fits(filters[0::2], filters[1::2], sign):
            return _Basis(window, sign, is_interleaved=True)
    return None


def _first_stage(window: Array, n1: int, n2: int) -> Array:
    """Return [j2, j1, (real or imaginary, k1)]."""
    j = np.arange(n1 * n2).reshape(n1, n2).T[..., None]
    factors = window[j] * _roots(j * np.arange(n1), n1 * n2)
    return np.concatenate([factors.real, factors.imag], axis=-1).astype(np.float32)


def _second_stage(n2: int, k2_count: int, sine_sign: int) -> Array:
    """Return [(real or imaginary, k2), (j2, real or imaginary)]: complex products, spelled out."""
    factors = _roots(np.outer(np.arange(k2_count), np.arange(n2)), n2)
    real = np.stack([factors.real, -factors.imag], axis=-1)
    imaginary = np.stack([factors.imag, factors.real], axis=-1)
    # The imaginary part of w**j is minus a sine.
    both = np.stack([real, -sine_sign * imaginary])
    return both.reshape(2 * k2_count, 2 * n2).astype(np.float32)
