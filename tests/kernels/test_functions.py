"""The accuracy of Sin, Cos and Pow, against float64."""

import numpy as np
import pytest

from graphs import Graph
from helpers import enabled
from internals import as_one_program

EDGES = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30, np.inf, -np.inf, np.nan])


def run(op, *operands):
    g = Graph()
    inputs = [g.input(f"x{i}", np.float32(each)) for i, each in enumerate(operands)]
    return enabled(as_one_program(g.model(getattr(g, op)(*inputs)))).run(None, g.feeds)[0]


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(np.float32)
    is_plain = np.isfinite(rounded) & (rounded != 0)
    np.testing.assert_array_equal(actual[~is_plain], rounded[~is_plain])
    assert (np.signbit(actual) == np.signbit(rounded))[rounded == 0].all()
    errors = abs(actual - exact)[is_plain] / np.spacing(abs(rounded[is_plain]))
    assert errors.max() <= ulps


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_sine_and_cosine_over_the_whole_range(op):
    rng = np.random.default_rng(0)
    any_size = 10 ** rng.uniform(-30, 38, 100_000) * rng.choice([-1, 1], 100_000)
    near_zeros = np.arange(0, 6_000_000, 7) * (np.pi / 2)
    x = np.float32(np.concatenate([EDGES, rng.normal(size=100_000) * 10, any_size, near_zeros]))
    with np.errstate(all="ignore"):
        assert_within_ulps(run(op, x), getattr(np, op.lower())(np.float64(x)), 2)


def test_powers():
    rng = np.random.default_rng(0)
    pairs = [
        [each.ravel() for each in np.meshgrid(EDGES, EDGES)],
        [10 ** rng.uniform(-12, 12, 50_000), rng.uniform(-3, 3, 50_000)],
        [rng.uniform(0.99, 1.01, 5000), rng.uniform(-5000, 5000, 5000)],
        [rng.normal(size=5000), rng.integers(-6, 7, 5000)],
        [rng.integers(-9, 10, 5000), rng.integers(0, 8, 5000)],
    ]
    base, exponent = np.float32(np.concatenate(pairs, 1))
    with np.errstate(all="ignore"):
        assert_within_ulps(run("Pow", base, exponent), np.float64(base) ** exponent, 0.51)


@pytest.mark.parametrize("op", ["Sin", "Cos", "Pow"])
def test_no_result_depends_on_its_neighbours(op):
    x = np.random.default_rng(0).uniform(0, 9, 4000)
    spoiled = np.where(np.arange(4000) % 2, np.inf, x)
    alone, beside = (run(op, *[each] * (1 + (op == "Pow"))) for each in (x, spoiled))
    np.testing.assert_array_equal(alone[::2], beside[::2])
