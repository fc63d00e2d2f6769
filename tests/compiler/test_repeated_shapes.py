"""`over_frames` and `over_streams` of steps that declare their shapes badly, or not at all."""

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph
from helpers import enabled, rewritten, stock
from state_models import draw, parsed

MIDDLES = {
    "one program": "d = Sin(c)",
    "a node that stays": "d = Sinh(c)",
    "an unproved rank": 's = Sinh(c)  e = Einsum <equation = "...->..."> (s)  d = Shrink(e)',
}
DECLARED = {
    "no shapes": ("float[1, 4]", "float[]"),
    "nor on the inputs": ("float[]", "float[]"),
    "scalars": ("float[1, 4]", "float"),
    "other sizes": ("float[N, 4]", "float[7, 4]"),
    "another rank": ("float[1, 4]", "float[4]"),
}


@pytest.mark.parametrize("open_session", [enabled, rewritten])
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
@pytest.mark.parametrize(("given", "made"), DECLARED.values(), ids=DECLARED)
def test_the_repeated_step_runs_wherever_the_single_one_does(given, made, middle, open_session):
    model = parsed(
        f"""g ({given} x, {given} h_in) => ({made} y, {made} h_out) {{
            a = Add(x, h_in)  b = Tanh(a)  c = MatMul(b, M)  {middle}
            f = Neg(d)  h_out = Tanh(f)  y = Sigmoid(h_out) }}""",
        M=draw(4, 4),
    )
    x, single, states, expected = draw(3, 1, 4), stock(model), [draw(1, 4)], []
    for frame in x:
        y, h = single.run(None, {"x": frame, "h_in": states[-1]})
        expected.append(y)
        states.append(h)
    for repeat, before, after in (
        (ort_recurrent.over_frames, states[0], states[-1]),
        (ort_recurrent.over_streams, np.stack(states[:-1]), np.stack(states[1:])),
    ):
        y, h = open_session(repeat(model)).run(None, {"x": x, "h_in": before})
        np.testing.assert_allclose(y, np.stack(expected), atol=1e-5, strict=True)
        np.testing.assert_allclose(h, after, atol=1e-5, strict=True)


def with_a_loop_that_stays():
    g = Graph()
    xs, gain = g.input("xs", g.random(3, 4), [None, 4]), g.input("gain", g.random(4), [4])

    def step(b, i):
        return True, b.Sinh(b.Mul(b.Gather(xs, i), gain))

    model = g.model(*g.loop(step, g.length(xs), []))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    return g, model


def test_a_step_whose_own_loop_takes_no_steps():
    g, model = with_a_loop_that_stays()
    session = enabled(ort_recurrent.over_streams(model, {}))
    (y,) = session.run(None, {"xs": g.random(2, 0, 4), "gain": g.random(2, 4)})
    assert y.shape[:2] == (2, 0)


@pytest.mark.parametrize("counts", [(2, 3), (3, 2)])
def test_inputs_with_different_numbers_of_streams_are_an_error(counts):
    g, model = with_a_loop_that_stays()
    session = enabled(ort_recurrent.over_streams(model, {}))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"xs": g.random(counts[0], 5, 4), "gain": g.random(counts[1], 4)})


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_streams_of_unknown_rank_are_repeated_in_an_old_opset(opset):
    model = parsed("g (float[] x) => (float[] y) { y = Sinh(x) }")
    model.opset_import[0].version = opset
    x = draw(3, 4)
    (y,) = enabled(ort_recurrent.over_streams(model)).run(None, {"x": x})
    np.testing.assert_allclose(y, np.sinh(x), atol=1e-5, strict=True)
