"""Seeded random loops with exits, branches, inner loops and integer states, against stock ORT."""

import pytest

import ort_recurrent
from graphs import check_rewrite
from random_graphs.control import random_loop


@pytest.mark.parametrize("seed", range(24))
def test_random_control_flow(seed):
    model, feeds, bound = random_loop(seed)
    ops = check_rewrite(model, *feeds, tolerance=1e-3)
    decisions = ort_recurrent.explain(model)
    assert all(each.becomes for each in decisions), decisions
    assert ops.count("Loop") == (bound == "nothing")
