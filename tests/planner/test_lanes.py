"""Pools and clips that take a step in each lane give the bits of single steps."""

import functools

import numpy as np
import pytest

import ort_recurrent
from graphs import ops_in
from helpers import assert_close, assert_identical, enabled, stock
from narrow_models import NarrowModel
from ort_recurrent.cli.measuring.plans import trace_plans

SEEDS = range(24)
COUNT = 35  # whole chunks of any width, and some steps left over


@functools.cache
def compiled(seed):
    net = NarrowModel(seed)
    step = ort_recurrent.rewrite(net.model)
    assert ops_in(step) == ["TensorIterator"]
    return net, step, ort_recurrent.over_streams(step)


@pytest.mark.parametrize("seed", SEEDS)
def test_callers(seed):
    net, step, repeated = compiled(seed)
    feeds = net.rows(COUNT, net.g.feeds)
    feeds["x"][3, 0, 0, 0, 5] = np.nan
    each = [{name: rows[i] for name, rows in feeds.items()} for i in range(COUNT)]
    session = enabled(step)
    alone = [np.array(rows) for rows in zip(*[session.run(None, f) for f in each], strict=True)]
    assert_close([rows[0] for rows in alone], stock(net.model).run(None, each[0]), 1e-4)
    for threads in 1, 2:
        assert_identical(enabled(repeated, threads).run(None, feeds), alone)


@pytest.mark.parametrize("seed", SEEDS)
def test_frames(seed):
    net, step, _ = compiled(seed)
    frames = net.rows(COUNT, ["x"])["x"]
    session = ort_recurrent.InferenceSession(step.SerializeToString())
    by_clip, by_frame = (ort_recurrent.Stream(session, net.pairs) for _ in "ab")
    (clip,) = by_clip.run({"x": frames}).values()
    alone = [next(iter(by_frame.step({"x": frame}).values())) for frame in frames]
    assert_identical([clip, *by_clip.state.values()], [np.array(alone), *by_frame.state.values()])


def test_those_models_take_every_kind_of_task_into_the_lanes():
    moved = set()
    for seed in SEEDS:
        net, _, repeated = compiled(seed)
        for plan in trace_plans(repeated, net.rows(COUNT, net.g.feeds), every_pass=True):
            before, after = (plan.passes[name] for name in ("segments", "lanes"))
            kinds = ["recurrent", "reduce", "convolution", "windows"]
            moved |= {k for k in kinds if after.count(f"= {k}(") < before.count(f"= {k}(")}
    # Vectors of four leave too few lanes idle for every kind to gain.
    assert len(moved) >= (4 if ort_recurrent.cpu_target().startswith("avx") else 1)
