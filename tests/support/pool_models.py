"""Per-frame models whose step is not one program, for the tests and benchmarks of pools."""

import numpy as np

from state_models import draw, parsed


def _cell(width):
    return {"Wx": draw(width, width) / width**0.5, "Wh": draw(width, width).T / width**0.5}


def around(middle, rows="N", width=8, more_inputs="", **constants):
    """Return layers with a state h, between which ``middle`` makes v from u."""
    return parsed(
        f"""g (float[{rows}, {width}] x, float[{rows}, {width}] h {more_inputs})
              => (float[{rows}, {width}] y, float[{rows}, {width}] h_out) {{
            a = MatMul(x, Wx)  b = MatMul(h, Wh)  c = Add(a, b)  u = Tanh(c)
            {middle}
            d = MatMul(v, Wh)  e = Add(d, h)  f = Sigmoid(e)  h_out = Mul(f, u)  y = Sub(f, x)
        }}""",
        **_cell(width),
        **constants,
    )


def sampling(rows="N", width=8, seed=""):
    """Return a policy that draws an action, and remembers it."""
    middle = f"k = Multinomial {seed} (u)  t = Gather(table, k)  v = Squeeze(t, one)"
    return around(middle, rows, width, table=draw(width, width), one=np.array([1]))


def with_rate(width=8, factor=0):
    """Return a model that adds its sample rate, times a constant, to its next state."""
    return parsed(
        f"""g (float[N, {width}] x, float[N, {width}] h, int64 sr)
              => (float[N, {width}] y, float[N, {width}] h_out) {{
            a = MatMul(x, Wx)  u = Tanh(a)  b = Unsqueeze(u, first)  s = Unsqueeze(h, first)
            z, n = RNN <hidden_size = {width}> (b, Wr, Rr, , , s)  y = Squeeze(n, first)
            m = Mul(sr, factor)  k = Cast <to = 1> (m)  h_out = Add(y, k)
        }}""",
        Wx=_cell(width)["Wx"],
        Wr=_cell(width)["Wx"][None],
        Rr=_cell(width)["Wh"][None],
        first=np.array([0]),
        factor=np.array(factor),
    )


def image_cell(rows="N", channels=32, side=4):
    """Return a convolutional recurrence over pictures."""
    shape = f"float[{rows}, {channels}, {side}, {side}]"
    return parsed(
        f"""g ({shape} x, {shape} h) => ({shape} y, {shape} h_out) {{
            j = Concat <axis = 1> (x, h)  c = Conv <pads = [1, 1, 1, 1]> (j, K)
            h_out = Tanh(c)  y = Add(h_out, x)
        }}""",
        K=draw(channels, 2 * channels, 3, 3) / 16,
    )
