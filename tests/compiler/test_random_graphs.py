"""A few graphs of each family in `random_graphs`, and the command that checks many."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph
from helpers import ROOT
from random_graphs.case import Case
from random_graphs.checking import Result, check, draw, judge
from random_graphs.command import ENOUGH_TO_JUDGE, main
from random_graphs.families import FAMILIES
from random_graphs.oracle import difference
from random_graphs.transforms import RUNNERS


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    results = [check(family, seed) for seed in range(12)]
    assert [result for result in results if result.outcome == "failed"] == []
    assert "compiled" in [result.outcome for result in results]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_case_whatever_came_before(family):
    (first, _), _, (second, _) = (draw(family, seed) for seed in (1, 2, 1))
    assert first.model == second.model
    np.testing.assert_equal(first.clips, second.clips)


@pytest.mark.parametrize("transform", RUNNERS)
def test_a_transform_that_changes_an_op_is_found(transform, monkeypatch):
    cases = (draw("cancelling", seed)[0] for seed in range(200))
    case = next(c for c in cases if c.transform == transform and judge(c)[0] == "compiled")
    real = getattr(ort_recurrent, transform)

    def faulty(model, *arguments, **keywords):
        changed = model.SerializeToString().replace(b"Tanh", b"Atan")
        return real(type(model).FromString(changed), *arguments, **keywords)

    monkeypatch.setattr(ort_recurrent, transform, faulty)
    outcome, detail = judge(case)
    assert outcome == "failed"
    assert "differ)" in detail


def test_a_graph_does_not_count_if_stock_disagrees_with_itself():
    """Its optimiser makes the division a product with the rounded reciprocal."""
    g = Graph()
    x = g.input("x", np.arange(64, dtype=np.float32).reshape(-1, 1))
    model = g.model(g.Floor(g.Div(g.MatMul(x, [[41.0]]), 41.0)))
    assert judge(Case(model, "rewrite", [[g.feeds]]))[0] == "no oracle"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([np.nan], [1.0]), ([np.inf], [-np.inf]), ([2**62], [2**62 + 1]), ([[1]], [1]), ([1], [1.0])],
)
def test_near_misses_are_differences(ours, theirs):
    assert difference([{"y": np.array(ours)}], [{"y": np.array(theirs)}], 1e-4)


def crashing_check(family, seed):
    if seed == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return Result(family, seed, "compiled")


def declining_check(family, seed):
    return Result(family, seed, "declined")


def test_a_crash_fails_its_own_graph_and_no_other(capsys):
    assert main(["--count=4", "--seed=5", "--family=exact", "--jobs=1"], crashing_check) == 1
    out = capsys.readouterr().out
    assert "FAILED --family exact --seed 6: the process ended with SIGKILL" in out
    assert "exact 3 0 0 0 0 1" in " ".join(out.split())


def test_a_family_that_is_never_compiled_fails(capsys):
    assert main([f"--count={ENOUGH_TO_JUDGE}", "--family=exact", "--jobs=1"], declining_check) == 1
    assert "none of its graphs was compiled" in capsys.readouterr().out


def test_the_command():
    command = [sys.executable, ROOT / "tests/support/random_graphs", "--count=3", "--family=frames"]
    finished = subprocess.run([*command, "--jobs=2"], capture_output=True, text=True, check=True)
    assert "0 of 3 graphs failed" in finished.stdout
