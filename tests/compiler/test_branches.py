"""A branch that is not taken does not fail, however it is entangled with others."""

import numpy as np
import pytest

from graphs import Graph, branch, check_rewrite
from helpers import rewritten
from ort_recurrent import _core, explain


def loop_over(step, lengths=(1, 2, 9)):
    """``step(b, xs, i, h)`` returns the next h. Return the model, and feeds of those lengths."""
    g = Graph()
    xs, h = g.input("xs", g.random(9, 4)), g.input("h", g.random(4))
    model = g.model(*g.loop(lambda b, i, h: (True, step(b, xs, i, h)), g.length(xs), [h], 0))
    return model, [g.feeds | {"xs": g.feeds["xs"][:length]} for length in lengths]


def check_compiled(model, feeds):
    assert not {"Loop", "If"} & set(check_rewrite(model, *feeds))


def ahead(b, xs, i, count):
    """Return whether there is an entry so far ahead."""
    return b.Less(b.Add(i, count), b.length(xs))


READS = {
    "Gather": lambda b, xs, i: b.Gather(xs, b.Add(i, 1)),
    "Div": lambda b, xs, i: b.Cast(b.Div(64, b.Sub(b.length(xs), b.Add(i, 1))), to=1),
    "Mod": lambda b, xs, i: b.Cast(b.Mod(64, b.Sub(b.length(xs), b.Add(i, 1))), to=1),
    "a constant": lambda b, xs, i: b.Cast(b.Div(64, b.Sub(b.length(xs), 1)), to=1),
}


@pytest.mark.parametrize("read", READS)
def test_two_branches_with_the_same_read(read):
    def step(b, xs, i, h):
        for count in (1, 2):
            (h,) = branch(
                b,
                ahead(b, xs, i, count),
                lambda c, h=h: [c.Tanh(c.Add(h, READS[read](c, xs, i)))],
                lambda c, h=h: [h],
            )
        return b.PRelu(h, b.weights(1))

    check_compiled(*loop_over(step))


@pytest.mark.parametrize("read", READS)
def test_one_result_of_a_branch_is_read_under_another_condition(read):
    def step(b, xs, i, h):
        def both(c):
            value = c.Add(h, READS[read](c, xs, i))
            return [c.Sin(value), c.Cos(value)]

        first, second = branch(b, ahead(b, xs, i, 1), both, lambda c: [h, h])
        is_positive = b.Greater(b.ReduceSum(b.Gather(xs, i), keepdims=0), 0.0)
        (chosen,) = branch(
            b, is_positive, lambda c: [c.MatMul(second, c.weights(4, 4))], lambda c: [h]
        )
        return b.Add(first, chosen)

    check_compiled(*loop_over(step))


def chain_of_choices(count):
    def step(b, xs, i, h):
        x, result = b.Gather(xs, i), h
        for place in range(count):
            (result,) = branch(
                b,
                b.Equal(b.Mod(b.Mul(i, 7), count), place),
                lambda c, place=place: [
                    c.Tanh(c.Add(c.MatMul(c.Add(x, h), c.weights(4, 4)), place / 9))
                ],
                lambda c, earlier=result: [earlier],
            )
        return result

    return loop_over(step)


@pytest.mark.parametrize("count", [17, _core.MAX_GUARDS])
def test_a_long_chain_of_choices(count):
    check_compiled(*chain_of_choices(count))


def test_a_chain_past_the_limit_stays():
    model, feeds = chain_of_choices(_core.MAX_GUARDS + 1)
    assert "Loop" in check_rewrite(model, *feeds)
    assert f"more than {_core.MAX_GUARDS} conditions" in explain(model)[0].reason


def test_a_constant_that_fails_still_does_when_its_branch_is_taken():
    def step(b, xs, i, h):
        def read(c):
            return [c.Add(c.Gather(xs, i), READS["a constant"](c, xs, i))]

        return b.PRelu(branch(b, b.Equal(i, 0), read, lambda c: [h])[0], np.float32([0.5]))

    model, (one_step, *others) = loop_over(step)
    check_compiled(model, others)
    with pytest.raises(Exception, match="by zero"):
        rewritten(model).run(None, one_step)
