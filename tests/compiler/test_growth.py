"""The graph pass's work, counted in function calls so that no clock is involved."""

import cProfile
import pstats

import pytest

import ort_recurrent
from growing_models import GROWING_MODELS


def calls_to_rewrite(model):
    profile = cProfile.Profile()
    profile.runcall(ort_recurrent.rewrite, model)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("make", GROWING_MODELS)
def test_work_grows_in_line_with_the_model(make):
    ort_recurrent.rewrite(make(4))  # imports and caches
    small, large = (calls_to_rewrite(make(count)) for count in (40, 160))
    assert 3 < large / small < 4.6
