"""Per-frame models with many tables that follow from the input's length alone.

On a long input they are more than a plan computes ahead, and bounds after them are still needed.
"""

from graphs import Graph
from random_graphs.case import STEPPED, Case
from random_graphs.forms import finished

WIDTH = 64


def draw(dice):
    g, state = Graph(), dice.normal(1, WIDTH)
    x = g.input("x", dice.normal(1, 1), ["length", 1])
    y = g.Add(x, g.input("h", state, [1, WIDTH]))
    places = g.Cast(g.Unsqueeze(g.Range(0, g.length(x), 1), [1]), to=1)
    for _ in range(dice.pick(1, 1, 2, 3, 5, dice.number(50, 90))):
        angles = g.Add(g.Mul(places, dice.normal(WIDTH, scale=0.002)), dice.normal(WIDTH))
        wave = dice.op(g, "Sin", "Cos")(angles)
        y = g.Tanh(g.Add(g.Mul(y, 0.5), g.Mul(wave, g.Tanh(wave))))
    means = g.ReduceMean(y, axes=[1])
    count = g.Shape(means, end=1)
    result = dice.call(
        lambda: g.Slice(means, [0], g.Sub(count, [1]), [0]),
        lambda: g.Reshape(means, g.Concat([1], g.Mul(count, [1]), axis=0)),
        lambda: g.Add(means, g.Expand(0.5, g.Concat(count, g.Min(count, [3]), axis=0))),
    )
    model = finished(dice, g, {"y0": result, "h_out": g.Slice(y, [-1], [2**62], [0])}, 17)
    clips = [[{"x": dice.normal(length, 1)}] for length in (2, dice.pick(1000, 1024, 1025))]
    return Case(model, dice.pick(*STEPPED), clips, {"h": state})
