"""Models of any size, for seeing how the graph pass grows."""

import numpy as np

from graphs import Graph, gru_step


def stacked_loops(count):
    g = Graph()
    x = g.input("x", g.random(5, 2, 4))
    for index in range(count):
        _, x = g.scan(
            lambda b, h, x, odd=index % 2: [gru_step(b, x, h, 4, 4, resets_x=odd)] * 2,
            [g.random(1, 4)],
            [x],
        )
    return g.model(x)


def residual_loops(count):
    g = Graph()
    x = g.input("x", g.random(5, 1, 8), [None, 1, 8])
    for _ in range(count):
        _, y = g.loop(
            lambda b, i, h, x=x: [True, *[b.Sin(b.Add(b.Gather(x, i), h))] * 2],
            g.length(x),
            [g.random(1, 8)],
        )
        x = g.Add(x, y)
    return g.model(x)


def unrolled_chain(count):
    g = Graph()
    x, h = g.input("x", g.random(count, 2, 4), [count, None, 4]), g.input("h", g.random(2, 4))
    for step in range(count):
        g.rng = np.random.default_rng(0)
        h = gru_step(g, g.Gather(x, step), h, 4, 4)
    return g.model(h)


def many_short_chains(count):
    g = Graph()
    x = g.input("x", g.random(4, 2, 4), [4, None, 4])
    for layer in range(count // 4):
        h, outputs = g.input(f"h{layer}", g.random(2, 4)), []
        for step in range(4):
            g.rng = np.random.default_rng(layer)
            h = gru_step(g, g.Gather(x, step), h, 4, 4)
            outputs.append(g.Unsqueeze(h, [0]))
        x = g.Concat(*outputs, axis=0)
    return g.model(x)


def streaming_cells(count):
    g = Graph()
    x, states = g.input("x", g.random(1, 4)), []
    for index in range(count):
        states.append(gru_step(g, x, g.input(f"h{index}", g.random(1, 4)), 4, 4))
        x = g.Relu(states[-1])
    return g.model(x, *states)


GROWING_MODELS = stacked_loops, residual_loops, unrolled_chain, many_short_chains, streaming_cells
