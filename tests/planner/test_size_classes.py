"""One plan serves many sizes, and gives for each the bits of a plan that was made for it alone."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest

import ort_recurrent
import sized_graphs
from graphs import ops_in
from helpers import ROOT, assert_identical
from many_sizes import (
    check_like_exact_plans,
    described,
    outcome,
    session_with,
    with_any_sizes_drawn,
    with_free_sizes_drawn,
)
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.resizing import SizesIn
from ort_recurrent.compiler.program.ports import LastOutput
from ort_recurrent.compiler.program.registers import FLOAT, INT64
from programs import model_of
from random_graphs.checking import draw
from random_graphs.dice import Dice
from random_graphs.families import family_of
from random_graphs.oracle import LEVELS, difference, stock_at, with_sizes_forgotten
from random_programs import Maker
from sized_graphs import SIZES

sys.path.append(str(ROOT / "benchmarks"))
import networks


def check_like_stock(model, feed_sets, outcomes):
    """Compare where stock has an answer. It treats NaN and infinity in more than one way."""
    session = stock_at(model, LEVELS.ORT_DISABLE_ALL)
    for feeds, got in zip(feed_sets, outcomes, strict=True):
        if not all(np.isfinite(each).all() for each in feeds.values()):
            continue
        want = outcome(session, feeds)
        if isinstance(want, str):
            continue
        assert not isinstance(got, str), f"{got}, with {described(feeds)}"
        want = dict(enumerate(want))
        found = difference([with_sizes_forgotten(dict(enumerate(got)), want)], [want], 2e-3)
        assert not found, f"{found}, with {described(feeds)}"


def check_sized_graph(kind, seed):
    """Return whether it was compiled whole, and so checked."""
    model, feed_sets = sized_graphs.MAKERS[kind](Dice(seed))
    ours = ort_recurrent.rewrite(model)
    if {"Loop", "Scan"} & set(ops_in(ours)):
        return False  # ORT's optimiser gets some of these wrong
    check_like_stock(model, feed_sets, check_like_exact_plans(ours, feed_sets, 1 + seed % 2))
    return True


def check_network(seed):
    network, dice = networks.generate(seed), Dice(seed)
    small = network.fixed_sizes[0]
    sizes = [{name: dice.pick(*SIZES, *[small[name]] * 6) for name in small} for _ in range(6)]
    sizes += [small, network.usual_size]
    feed_sets = [network.feeds(sizes[i]) for i in dice.rng.permutation(len(sizes))]
    ours = ort_recurrent.rewrite(network.model)
    outcomes = check_like_exact_plans(ours, feed_sets, 1 + seed // 6 % 2)
    # Stock's recurrent ops end the process on some empty inputs.
    full = [i for i, feeds in enumerate(feed_sets) if all(each.size for each in feeds.values())]
    check_like_stock(network.model, [feed_sets[i] for i in full], [outcomes[i] for i in full])


def check_random_graph(seed):
    case, dice = draw(family_of(seed), seed)[0], Dice(seed)
    feed_sets = [clip[0] | case.initial for clip in case.clips]
    feed_sets += [with_free_sizes_drawn(dice, case.model, feed_sets[0], SIZES) for _ in range(6)]
    check_like_exact_plans(ort_recurrent.rewrite(case.model), feed_sets, 1 + seed % 2)


def check_random_program(seed):
    made, dice = Maker(seed), Dice(seed)
    model, feeds = model_of(made.program, made.feeds)
    feed_sets = [feeds, *(with_any_sizes_drawn(dice, feeds, SIZES[:-4]) for _ in range(12))]
    assert not isinstance(check_like_exact_plans(model, feed_sets, 1 + seed % 2)[0], str)


@pytest.mark.parametrize("kind", sized_graphs.MAKERS)
def test_graphs_whose_work_follows_from_sizes(kind):
    compiled = [check_sized_graph(kind, seed) for seed in range(40)]
    assert sum(compiled) > 20


@pytest.mark.parametrize("seed", range(2 * len(networks.FAMILIES)))
def test_generated_networks(seed):
    check_network(seed)


@pytest.mark.parametrize("seed", range(0, 100, 3))
def test_random_graphs(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    check_random_program(seed)


def test_with_caches_so_small_that_there_are_blocks_and_workers():
    wanted = "follows_from_sizes or generated_networks"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", __file__, "-k", wanted],
        env=os.environ | {"ORT_RECURRENT_MACHINE": "4096,32768,4"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


EXTREMES = [0, 1, 2, 5, -1, -3, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63), 1 - 2**63]


def uses_of_two_integers():
    """Yield the functions that make an output of x and the keyed inputs m and n."""
    for name in ["Add", "Sub", "Mul", "Div", "FloorDiv", "Mod", "FMod", "Min", "Less", "Equal"]:
        yield lambda b, x, m, n, name=name: b.elementwise(name, m, n)
    yield lambda b, x, m, n: b.elementwise("Less", b.elementwise("Mul", m, 4), n)
    for step in (1, -1, 3, -2):
        yield lambda b, x, m, n, step=step: b.slice(x, 0, m, n, step)
    yield lambda b, x, m, n: b.gather(x, m, 0)
    # An end that wrapped round would ask for a range of many gigabytes.
    yield lambda b, x, m, n: b.range(
        start := b.elementwise("Min", m, 2**62), b.elementwise("Add", start, 3), n
    )
    yield lambda b, x, m, n: b.range(m, n, 2**61)
    yield lambda b, x, m, n: b.reshape(x, [SizesIn(b.unsqueeze(k, [0])) for k in (m, n)])
    yield lambda b, x, m, n: b.expand(b.slice(x, 0, 0, 1), [0, SizesIn(b.unsqueeze(m, [0]))])


@pytest.mark.parametrize("use", list(uses_of_two_integers()))
def test_keyed_integers_of_any_magnitude(use):
    b, dice = Builder(), Dice(0)
    x = b.input(ir.Value(name="x"), FLOAT, [None])
    m, n = (b.input(ir.Value(name=name), INT64, []) for name in "mn")
    b.program.keyed_inputs += [m, n]
    b.program.outputs += map(LastOutput, [use(b, x, m, n), b.elementwise("Max", m, n), x])
    feed_sets = [
        {"x": dice.normal(dice.pick(2, 5, 10)), "m": np.array(first), "n": np.array(second)}
        for first, second in dice.rng.permutation(list(itertools.product(EXTREMES, repeat=2)))
    ]
    outcomes = check_like_exact_plans(model_of(b.program, feed_sets[0])[0], feed_sets)
    assert not all(isinstance(each, str) for each in outcomes)


def test_the_formula_of_a_size_that_is_squared_many_times_stays_short():
    b = Builder()
    power = m = b.input(ir.Value(name="m"), INT64, [])
    for _ in range(60):
        power = b.elementwise("Mul", power, power)
    b.program.keyed_inputs.append(m)
    b.program.outputs.append(LastOutput(power))
    session = session_with(model_of(b.program, {"m": np.array(0)})[0])
    assert [session.run(None, {"m": np.array(m)})[0] for m in (0, 1, -1)] == [0, 1, 1]


def test_callers_on_many_threads_meet_new_sizes_at_once():
    network = networks.generate(next(networks.seeds_from(0, 1, ["caches"])))
    model, dice = ort_recurrent.rewrite(network.model), Dice(0)
    small = network.fixed_sizes[0]
    feed_sets = [network.feeds({name: dice.number(1, 40) for name in small}) for _ in range(40)]
    expected, session = check_like_exact_plans(model, feed_sets), session_with(model)
    with ThreadPoolExecutor(4) as callers:
        outcomes = list(callers.map(lambda feeds: outcome(session, feeds), feed_sets * 5))
    for got, want in zip(outcomes, expected * 5, strict=True):
        assert_identical(got, want)
