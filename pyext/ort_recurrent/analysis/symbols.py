"""Integers that are not known until run time, as polynomials of symbols."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]

_serial = itertools.count(1)


@dataclass(frozen=True)
class Expr:
    """Never a plain number. A symbol is positive if it is a size, and negative if any integer."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Int) -> Int:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Int) -> Int:
        pairs = itertools.product(self.terms, _terms(other))
        return _collect((tuple(sorted(a + b)), p * q) for (a, p), (b, q) in pairs)

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Int: TypeAlias = int | Expr


@dataclass(frozen=True)
class AllPositive:
    """A condition: that each of these is above zero."""

    values: frozenset[Int]


# Arithmetic in a hostile model could otherwise double a polynomial with each node.
_MAX_TERMS = 32


def _terms(value: Int) -> list[tuple[Monomial, int]]:
    return list(value.terms) if isinstance(value, Expr) else [((), int(value))]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Int:
    sums: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        sums[monomial] += factor
    kept = frozenset(item for item in sums.items() if item[1])
    if len(kept) > _MAX_TERMS or any(len(m) > _MAX_TERMS or abs(f) >> 64 for m, f in kept):
        return new_integer()
    return Expr(kept) if any(monomial for monomial, _ in kept) else sums[()]


def new_size() -> Expr:
    return Expr(frozenset({((next(_serial),), 1)}))


def new_integer() -> Expr:
    return Expr(frozenset({((-next(_serial),), 1)}))


def symbols_in(value: Int) -> set[int]:
    return {symbol for monomial, _ in _terms(value) for symbol in monomial}


def sizes_in(value: Int) -> set[Expr]:
    """Return each of the value's symbols as an integer of its own."""
    return {Expr(frozenset({((symbol,), 1)})) for symbol in symbols_in(value)}


def is_older(value: Int, mark: Expr) -> bool:
    """Return whether all of the value's symbols were made before the symbol ``mark``."""
    (limit,) = symbols_in(mark)
    return all(abs(symbol) < abs(limit) for symbol in symbols_in(value))


def is_size(value: object) -> bool:
    """Return whether the value is an integer that cannot be negative."""
    if not isinstance(value, int | Expr):
        return False
    return all(factor >= 0 and min(monomial, default=1) > 0 for monomial, factor in _terms(value))


def exact_quotient(value: Int, divisor: Int) -> Int | None:
    """Return value / divisor if that is a polynomial, and the divisor one term or the value."""
    if value == divisor and divisor != 0:
        return 1
    (below, factor), *others = _terms(divisor)
    if others or factor == 0:
        return None
    terms = []
    for monomial, own in _terms(value):
        if own % factor or Counter(below) - Counter(monomial):
            return None
        terms.append(
            (tuple(sorted((Counter(monomial) - Counter(below)).elements())), own // factor)
        )
    return _collect(terms)


def as_linear(value: Int, symbol: Expr) -> tuple[int, Int] | None:
    """Return a number a, and b free of the symbol, such that value = a * symbol + b."""
    ((monomial, _),) = symbol.terms
    slope = dict(_terms(value)).get(monomial, 0)
    rest = value - slope * symbol
    return None if symbols_in(rest) & symbols_in(symbol) else (slope, rest)
