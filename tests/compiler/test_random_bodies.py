"""Seeded random bodies and port maps, compiled and compared with stock ORT."""

import pytest

from graphs import Graph, check_rewrite
from misleading import add_stale_shapes, shadow_names
from random_graphs.bodies import SIZES, RandomBody, random_scan


@pytest.mark.parametrize("seed", range(150))
def test_random_scan(seed):
    assert "Scan" not in check_rewrite(*random_scan(seed), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_random_loop(seed):
    """A Loop with stale shapes around it and shadowing names in it, run on down to no steps."""
    g = Graph(seed)
    rng = g.rng
    entry, state = (tuple(rng.choice(SIZES[:4], rng.integers(1, 3)).tolist()) for _ in "ab")
    x = g.input("x", g.random(7, *entry), [None, *entry])
    h = g.input("h", g.random(*state), list(state))
    sequence, skipped = g.Tanh(x), int(rng.integers(2))
    reads_first_entry = seed % 3 == 0

    def step(b, i, s):
        values = [(b.Gather(sequence, b.Add(i, skipped)), entry), (s, state)]
        if reads_first_entry:  # which an empty input lacks
            first = b.Squeeze(b.Slice(sequence, [0], [1], [0]), [0])
            values.append((b.Sub(values[0][0], first), entry))
        body = RandomBody(b, values)
        for _ in range(rng.integers(1, 8)):
            body.grow()
        total = b.ReduceMean(
            b.Add(b.ReduceSum(values[-1][0]), b.ReduceSum(values[0][0])), keepdims=0
        )
        return True, b.Mul(b.Tanh(b.Add(body.shaped(state), total)), 0.3)

    model = g.model(*g.loop(step, g.Sub(g.length(x), skipped), [h], stacked=0), opset=20)
    add_stale_shapes(model, {sequence: [3, *entry]})
    shadow_names(model, rng)
    feed_sets = [g.feeds | {"x": g.feeds["x"][:steps]} for steps in (7, 3, 1, 0)]
    ops = check_rewrite(model, *feed_sets, tolerance=1e-4)
    assert reads_first_entry or "Loop" not in ops
