"""Halve the products of long filters that mirror themselves exactly.

The filter [a, b, b, a] on x gives a * (x0 + x3) + b * (x1 + x2), and [a, b, -b, -a] gives the same
with differences. All the filters of a kind share those sums. A middle tap is paired with itself,
at half its weight, so a NaN there is passed on even if that weight is 0.
"""

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.program.passes.filter_banks import as_filter_bank
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register


def fold_symmetric_filters(b: Rewriter, instruction: Instruction) -> Register | None:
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
