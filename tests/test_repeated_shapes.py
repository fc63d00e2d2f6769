"""`over_frames` and `over_streams` of steps that declare their shapes badly, or not at all."""

import numpy as np
import pytest

import ort_recurrent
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
