"""Exits, branches on the data, inner loops and searches, in programs written by hand."""

import numpy as np
import pytest

from helpers import assert_close
from programs import floats, program, run_iterator

FLOAT, INT64 = 1, 7
FOREVER = np.iinfo(np.int64).max


def integer(value):
    return np.array(value, np.int64)


@pytest.mark.parametrize(
    ("count", "stop", "steps"),
    [(9, 1, 1), (9, 9, 9), (9, 50, 9), (FOREVER, 37, 37), (1, 5, 1), (0, 5, 0), (-4, 5, 0)],
)
def test_an_exit_ends_the_steps(count, stop, steps):
    table, start = floats(steps, 3), floats(3)  # a step too many would fail in the Gather
    sums, counter, total = run_iterator(
        [integer(count), integer(0), integer(1), integer(stop), table, start],
        3,
        **program(("Gather", [4, 1], [0]), ("Add", [5, 6]), ("Add", [1, 2]), ("Less", [8, 3])),
        input_types=[INT64] * 4 + [FLOAT] * 2,
        output_types=[FLOAT, INT64, FLOAT],
        step_count=0,
        continue_while=9,
        back_edges=[1, 8, 5, 7],
        concatenated_outputs=[0, 7, 0, 1, 1],
        state_outputs=[1, 0, 2, 1],
    )
    assert counter == steps
    assert_close([sums, total], [start + table.cumsum(0), start + table.sum(0)])


def test_a_state_may_grow_until_the_exit():
    (ones,) = run_iterator(
        [integer(FOREVER), np.ones(1, np.float32), np.array(20, np.float32)],
        1,
        **program(("Concat", [1, 1], [0]), ("ReduceSum", [3], [0, 0]), ("Less", [4, 2])),
        step_count=0,
        continue_while=5,
        back_edges=[1, 3],
        state_outputs=[0, 0],
    )
    assert ones.tolist() == [1] * 32


@pytest.mark.parametrize("steps", [1, 2, 40])
def test_only_the_chosen_side_runs(steps):
    indices = np.random.default_rng(steps).integers(0, 8, steps)
    table, h, w = floats(4, 20), floats(20, seed=1), floats(20, 20, seed=2) / 4
    actual = run_iterator(
        [indices, h, table, integer(4), integer(2), w],
        2,
        [2, 3, 4, 5],
        **program(
            ("Less", [0, 3]),  # 6
            ("Less", [0, 4]),
            ("Gather", [2, 0], [0]),  # 8: it fails for an index from 4 on
            ("Linear", [1, 5]),
            ("Add", [8, 9]),  # 10
            ("Tanh", [10]),
            ("Choose", [7, 11, 8]),  # 12
            ("Choose", [6, 12, 1]),
            ("Choose", [6, 1, 9]),  # 14: the product is needed on both sides
        ),
        input_types=[INT64, FLOAT, FLOAT, INT64, INT64, FLOAT],
        sliced_inputs=[0, 0, 0, -1, 1, 1, 0],
        back_edges=[1, 13],
        concatenated_outputs=[0, 13, 0, 1, 1, 1, 14, 0, 1, 1],
    )
    states, others = [], []
    for index in indices:
        others.append(h if index < 4 else w @ h)
        if index < 4:
            h = np.tanh(table[index] + w @ h) if index < 2 else table[index]
        states.append(h)
    assert_close(actual, [np.stack(states), np.stack(others)])


@pytest.mark.parametrize(("outer", "inner"), [(1, 3), (5, 4), (3, 0), (200, 1)])
def test_a_loop_inside_a_loop(outer, inner):
    x, h, w = floats(outer, inner, 6), floats(6, seed=1), floats(6, 6, seed=2) / 3
    body = {
        **program(("Linear", [1, 2]), ("Add", [0, 3]), ("Tanh", [4])),
        "sliced_inputs": [0, 0, 0, -1, 1, 1, 0],
        "back_edges": [1, 5],
        "concatenated_outputs": [0, 5, 0, 1, 1],
        "state_outputs": [1, 0],
    }
    actual = run_iterator(
        [x, h, w],
        2,
        [2],
        **program(("Loop", [0, 1, 2], [2]), ("Neg", [4])),
        **{f"i0_{name}": value for name, value in body.items()},
        sliced_inputs=[0, 0, 0, -1, 1, 1, 0],
        back_edges=[1, 5],
        concatenated_outputs=[0, 3, 0, 1, 1],
        state_outputs=[1, 0],
    )
    expected = np.empty_like(x)
    for i in range(outer):
        for j in range(inner):
            h = expected[i, j] = np.tanh(x[i, j] + w @ h)
        h = -h
    assert_close(actual, [expected, h])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_searches_and_running_sums(axis, dtype):
    x = np.random.default_rng(axis).integers(0, 3, (4, 5, 6)).astype(dtype)
    own = FLOAT if dtype == np.float32 else INT64
    first, last, picked, sums = run_iterator(
        [x],
        4,
        **program(
            ("ArgMax", [0], [axis, 1, 0]),
            ("ArgMin", [0], [axis, 0, 1]),
            ("GatherElements", [0, 1], [axis]),
            ("CumSum", [0], [axis]),
        ),
        input_types=[own],
        output_types=[INT64, INT64, own, own],
        last_outputs=[0, 1, 1, 2, 2, 3, 3, 4],
    )
    np.testing.assert_array_equal(first, x.argmax(axis, keepdims=True))
    np.testing.assert_array_equal(last, x.shape[axis] - 1 - np.flip(x, axis).argmin(axis))
    np.testing.assert_array_equal(picked, x.max(axis, keepdims=True))
    np.testing.assert_array_equal(sums, x.cumsum(axis))


@pytest.mark.parametrize("takes_it", [False, True])
def test_a_side_that_does_not_fit_fails_only_when_chosen(takes_it):
    def run():
        return run_iterator(
            [np.array([False, takes_it, False]), floats(3), floats(4)],
            1,
            **program(("Add", [1, 2]), ("Neg", [1]), ("Choose", [0, 3, 4])),
            input_types=[9, FLOAT, FLOAT],
            sliced_inputs=[0, 0, 0, -1, 1, 1, 0],
            back_edges=[1, 5],
            state_outputs=[0, 0],
        )

    if takes_it:
        with pytest.raises(Exception, match="the branch that the data chose"):
            run()
    else:
        assert_close(run(), [-floats(3)])


def test_max_steps_limits_a_count():
    ports = {"step_count": 0, "back_edges": [1, 2], "state_outputs": [0, 0], "max_steps": 9}
    with pytest.raises(Exception, match="9 steps at most"):
        run_iterator([integer(10), floats(3)], 1, **program(("Neg", [1])), **ports)


@pytest.mark.parametrize("steps", [1, 2, 300])
@pytest.mark.parametrize("starts_loop", [True, False])
def test_first_step(steps, starts_loop):
    x = floats(steps, 3)
    (y,) = run_iterator(
        [x, np.array(starts_loop)],
        1,
        threads=2,
        **program(("FirstStep", [1]), ("Neg", [0]), ("Choose", [2, 3, 0])),
        input_types=[1, 9],
        keyed_inputs=[1],
        sliced_inputs=[0, 0, 0, -1, 1, 1, 0],
        concatenated_outputs=[0, 4, 0, 1, 1],
    )
    x[0] *= -1 if starts_loop else 1
    np.testing.assert_array_equal(y, x)


def test_fail_is_an_error_only_in_the_branch_that_is_taken():
    def run(condition):
        return run_iterator(
            [floats(3), np.array(condition)],
            1,
            **program(("Fail", [0]), ("Choose", [1, 0, 2])),
            input_types=[1, 9],
            keyed_inputs=[1],
            last_outputs=[0, 3],
        )

    np.testing.assert_array_equal(run(True)[0], floats(3))
    with pytest.raises(Exception, match="cannot run on the branch that its inputs chose"):
        run(False)
