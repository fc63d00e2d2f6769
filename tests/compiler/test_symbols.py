"""Floor division of integers that are not known until run time."""

import math
import random

from ort_recurrent.compiler.graph.symbols import (
    Quotient,
    as_linear,
    is_size,
    new_integer,
    new_size,
    ordered_terms,
    symbols_in,
)


def evaluate(value, numbers):
    def factor(f):
        return evaluate(f.dividend, numbers) // f.divisor if isinstance(f, Quotient) else numbers[f]

    return sum(n * math.prod(map(factor, monomial)) for monomial, n in ordered_terms(value))


def test_quotients_agree_with_integers():
    rng = random.Random(0)
    for _ in range(500):
        a, b = new_size(), new_integer()
        x, y = rng.randrange(200), rng.randrange(-50, 50)
        numbers = {symbols_in(a).pop(): x, symbols_in(b).pop(): y}
        value, expected = a, x
        for _ in range(3):
            p, q, r = rng.choice([1, 1, 2, -3]), rng.choice([0, 0, 1, 4]), rng.randrange(-9, 9)
            divisor = rng.choice([1, 2, 3, 4, 6, -2])
            value = (value * p + b * q + r) // divisor
            expected = (expected * p + y * q + r) // divisor
            assert evaluate(value, numbers) == expected


def test_equal_quotients_compare_equal():
    n, m = new_size(), new_size()
    assert (2 * n + 3) // 2 == n + 1
    assert (n + 2 - 3) // 2 + 1 == (n + 1) // 2
    assert n // 2 // 3 == (2 * n + 1) // 12
    assert n * m // m == n
    assert n // 2 != (n + 1) // 2


def test_a_quotient_still_depends_on_its_symbols():
    n = new_size()
    assert symbols_in(n // 2) == symbols_in(n)
    assert as_linear(n + n // 2, n) is None
    assert is_size(n // 2)
    assert not is_size(new_integer() // 2)


def test_nested_quotients_stay_small():
    value = new_size()
    for _ in range(2000):
        value = (value * 3 + 1) // 5
    assert len(repr(value)) < 100_000
