"""Integers that are not known until run time, as polynomials of symbols and of quotients."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

_serial = itertools.count(1)


@dataclass(frozen=True)
class Quotient:
    """A division, rounded down, that leaves no polynomial. It is a factor, as a symbol is."""

    dividend: Expr
    divisor: int


Monomial: TypeAlias = tuple[int | Quotient, ...]


@dataclass(frozen=True)
class Expr:
    """A polynomial with at least one symbol. Sizes have positive symbols, and others negative."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Int) -> Int:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Int) -> Int:
        pairs = itertools.product(self.terms, _terms(other))
        return _collect((_monomial(a + b), p * q) for (a, p), (b, q) in pairs)

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return floor_quotient(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return floor_quotient(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Int: TypeAlias = int | Expr


@dataclass(frozen=True)
class AllPositive:
    """A condition: that each of these is above zero."""

    values: frozenset[Int]


# Arithmetic in a hostile model could otherwise double a polynomial with each node.
_MAX_TERMS = 32
_MAX_DEPTH = 8
# What is taken for granted of an axis or a count of steps, and of a product of different axes.
_LARGEST_SIZE = 2**31 - 2**16
_MOST_ELEMENTS = 2**40


def _terms(value: Int) -> list[tuple[Monomial, int]]:
    return list(value.terms) if isinstance(value, Expr) else [((), int(value))]


def _order(factor: int | Quotient) -> tuple[Any, ...]:
    if isinstance(factor, int):
        return (0, factor)
    return (factor.divisor, sorted(map(_term_order, factor.dividend.terms)))


def _term_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    monomial, factor = term
    return (list(map(_order, monomial)), factor)


def _monomial(factors: Iterable[int | Quotient]) -> Monomial:
    return tuple(sorted(factors, key=_order))


def ordered_terms(value: Int) -> list[tuple[Monomial, int]]:
    """Return the value's terms, in the same order on every run."""
    return sorted(_terms(value), key=_term_order)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Int:
    sums: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        sums[monomial] += factor
    kept = frozenset(item for item in sums.items() if item[1])
    if len(kept) > _MAX_TERMS or any(len(m) > _MAX_TERMS or abs(f) >> 64 for m, f in kept):
        return new_integer()
    return Expr(kept) if any(monomial for monomial, _ in kept) else sums[()]


def product(values: Iterable[Int]) -> Int:
    result: Int = 1
    for value in values:
        result *= value
    return result


def new_size() -> Expr:
    return Expr(frozenset({((next(_serial),), 1)}))


def new_integer() -> Expr:
    return Expr(frozenset({((-next(_serial),), 1)}))


def _mentions(value: Int) -> list[int]:
    """Return a symbol each time that the value names it, inside quotients too."""
    found = []
    for monomial, _ in _terms(value):
        for factor in monomial:
            found += [factor] if isinstance(factor, int) else _mentions(factor.dividend)
    return found


def _depth(value: Int) -> int:
    """Return how deeply the value's quotients are nested."""
    factors = [factor for monomial, _ in _terms(value) for factor in monomial]
    return max((1 + _depth(f.dividend) for f in factors if isinstance(f, Quotient)), default=0)


def value_at(value: Int, size: int) -> int:
    """Return the value when every symbol stands for ``size``."""

    def of_factor(factor: int | Quotient) -> int:
        if isinstance(factor, int):
            return size
        return value_at(factor.dividend, size) // factor.divisor

    return sum(n * math.prod(map(of_factor, monomial)) for monomial, n in _terms(value))


def substituted(value: Int, known: Mapping[Expr, Int], others: int | None = None) -> Int:
    """Return the value with some symbols replaced, and all others too if ``others`` is given."""

    def of_factor(factor: int | Quotient) -> Int:
        if isinstance(factor, Quotient):
            return substituted(factor.dividend, known, others) // factor.divisor
        symbol = Expr(frozenset({((factor,), 1)}))
        return known.get(symbol, symbol if others is None else others)

    return sum((n * product(map(of_factor, monomial)) for monomial, n in _terms(value)), 0)


def symbols_in(value: Int) -> set[int]:
    return set(_mentions(value))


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
    return all(
        factor >= 0 and all(f > 0 if isinstance(f, int) else is_size(f.dividend) for f in monomial)
        for monomial, factor in _terms(value)
    )


def is_unknown_integer(value: Expr) -> bool:
    """Return whether the value is one symbol from `new_integer`, and nothing more."""
    match list(value.terms):
        case [((int() as symbol,), 1)]:
            return symbol < 0
    return False


def bounds_of(value: Int) -> tuple[int, int] | None:
    """Return the least and the greatest that the value can be, if it is made of sizes alone."""
    least = greatest = 0
    for monomial, factor in _terms(value):
        top = 1
        for each in monomial:
            if isinstance(each, Quotient):
                inner = bounds_of(each.dividend) if is_size(each.dividend) else None
                if inner is None:
                    return None
                top *= inner[1] // each.divisor
            elif each < 0:
                return None
            else:
                top *= _LARGEST_SIZE
        if len(set(monomial)) == len(monomial):
            top = min(top, _MOST_ELEMENTS)
        extremes = (factor * top, 0) if monomial else (factor, factor)
        least, greatest = least + min(extremes), greatest + max(extremes)
    return least, greatest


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
        terms.append((_monomial((Counter(monomial) - Counter(below)).elements()), own // factor))
    return _collect(terms)


def floor_quotient(value: Int, divisor: Int) -> Int:
    """Return value // divisor, in a form in which the usual ways to write it compare equal.

    Whole multiples move out, so (2n + 3) // 2 is n + 1 and (n - 4) // 2 is n // 2 - 2.
    """
    if isinstance(divisor, Expr) or divisor == 0:
        exact = exact_quotient(value, divisor)
        return _unknown_quotient(value, divisor) if exact is None else exact
    if divisor < 0:
        return floor_quotient(-value, -divisor)
    whole = _collect((monomial, factor // divisor) for monomial, factor in _terms(value))
    left = [(monomial, factor % divisor) for monomial, factor in _terms(value)]
    common = math.gcd(divisor, *(factor for monomial, factor in left if monomial))
    rest = _collect((monomial, factor // common) for monomial, factor in left)
    return whole if isinstance(rest, int) else whole + _quotient(rest, divisor // common)


def _quotient(value: Expr, divisor: int) -> Int:
    if len(_mentions(value)) > _MAX_TERMS or _depth(value) > _MAX_DEPTH or divisor >> 64:
        return _unknown_quotient(value, divisor)
    offset = dict(value.terms).get((), 0)
    match _terms(value - offset):
        case [((Quotient() as inner,), 1)]:  # (a // b + c) // d is (a + c * b) // (b * d)
            return floor_quotient(inner.dividend + offset * inner.divisor, inner.divisor * divisor)
    return Expr(frozenset({((Quotient(value, divisor),), 1)}))


def _unknown_quotient(value: Int, divisor: Int) -> Expr:
    return new_size() if is_size(value) and is_size(divisor) else new_integer()


def as_linear(value: Int, symbol: Expr) -> tuple[int, Int] | None:
    """Return a number a, and b free of the symbol, such that value = a * symbol + b."""
    ((monomial, _),) = symbol.terms
    slope = dict(_terms(value)).get(monomial, 0)
    rest = value - slope * symbol
    return None if symbols_in(rest) & symbols_in(symbol) else (slope, rest)


def could_be_equal(first: Sequence[Int | None], second: Sequence[Int | None]) -> bool:
    """Return whether two shapes agree in rank, and wherever both have a number."""
    if len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
