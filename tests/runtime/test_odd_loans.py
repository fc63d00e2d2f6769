"""A node refuses the loan of a cache that it cannot change in place, whatever its ports are."""

import numpy as np
import pytest

from helpers import assert_identical, enabled
from ort_recurrent._core import CacheLender
from programs import floats, iterator_model, program


def lend_first_input(model, feeds, axis):
    """Offer i0 as the cache that o1 follows. Return the lender's answer, and the plain outputs."""
    session = enabled(model)
    lender = CacheLender([("i0", "o1", axis)])
    answer = lender.run(lambda given, _: session.run(["o0"], given), dict(feeds))
    return answer, session.run(None, feeds)


def appending(cache, x, axis):
    instructions = program(("Concat", [0, 1], [axis]), ("Neg", [2]))
    return iterator_model([cache, x], 2, last_outputs=[0, 3, 1, 2], **instructions)


def test_a_cache_that_is_appended_to_is_taken():
    assert_identical(*lend_first_input(*appending(floats(40, 32), floats(1, 32), 0), 0))


def test_a_sliced_input_is_refused():
    ports = {"sliced_inputs": [0, 0, 10, -1, 30, 30, 1], "last_outputs": [0, 1, 1, 0]}
    model, feeds = iterator_model([floats(40, 32)], 2, **ports, **program(("Neg", [0])))
    assert lend_first_input(model, feeds, 0)[0] == {"i0"}


@pytest.mark.parametrize(("shape", "axis"), [((3, 0), 0), ((0, 3), 1), ((2, 3, 0, 4), 1)])
def test_a_cache_of_empty_entries_is_refused(shape, axis):
    empty = np.zeros(shape, "f")
    assert lend_first_input(*appending(empty, empty, axis), axis)[0] == {"i0"}
