"""Random per-frame models: stacks of cells and cached convolutions, with their states packed in the
ways that exporters use."""

import numpy as np

from graphs import Graph, gru_step
from helpers import declare, make_model, stock

WIDTH = 5  # of the signal between layers, which is [1, channels, WIDTH]


class CalmGraph(Graph):
    """Its weights are small enough that rounding errors do not grow from frame to frame."""

    def weights(self, *shape):
        return self.name_of(self.random(*shape, scale=0.12))


def convolution(g, x, channels, cache, length, newest_first):
    """``cache`` is [1, channels, length, WIDTH]."""
    entry = g.Unsqueeze(x, [2])
    seen = g.Concat(*([entry, cache] if newest_first else [cache, entry]), axis=2)
    start = 0 if newest_first else 1
    kept = g.Slice(seen, [start], [start + length], [2])
    dilation = length if g.rng.random() < 0.5 else 1
    group = channels if g.rng.random() < 0.5 else 1
    weights = g.weights(channels, channels // group, length // dilation + 1, 3)
    y = g.Conv(seen, weights, dilations=[dilation, 1], pads=[0, 1, 0, 1], group=group)
    return g.Tanh(g.Squeeze(y, [2])), kept


def cell(g, x, channels, state):
    """``state`` is [1, channels, 1, WIDTH]."""
    size = channels * WIDTH
    h = gru_step(g, g.Reshape(x, [1, size]), g.Reshape(state, [1, size]), size, size)
    return g.Reshape(h, [1, channels, WIDTH]), g.Reshape(h, [1, channels, 1, WIDTH])


def echo(g, x, cache, length):
    """The oldest entry comes back in, so that the delay line is part of a cycle."""
    oldest = g.Squeeze(g.Slice(cache, [0], [1], [2]), [2])
    y = g.Tanh(g.Add(x, oldest))
    seen = g.Concat(cache, g.Unsqueeze(y, [2]), axis=2)
    return y, g.Slice(seen, [1], [1 + length], [2])


def frame_model(seed, stays_with_ort=False):
    """Return a model with the inputs "x", "gain" and "mode", the outputs "y" and "loudest", and
    states that are named "cache<i>" and "cache<i>_out"."""
    g = CalmGraph(seed)
    channels = int(g.rng.choice([1, 3, 8, 20]))
    kinds = [
        "cell",
        *g.rng.choice(["cell", "convolution", "convolution", "echo"], g.rng.integers(4)),
    ]
    g.rng.shuffle(kinds)
    lengths = [1 if kind == "cell" else int(g.rng.choice([1, 2, 3, 7])) for kind in kinds]
    is_packed = g.rng.random() < 0.6

    x = g.input("x", g.random(1, channels, WIDTH), [1, channels, WIDTH])
    x = g.Mul(x, g.input("gain", g.random(1), [1]))
    mode = g.Equal(g.input("mode", np.int64(7), []), 7)
    branches = [Graph(), Graph()]
    bodies = branches[0].body(branches[0].Sin(x)), branches[1].body(branches[1].Neg(x))
    x = g.If(mode, then_branch=bodies[0], else_branch=bodies[1])
    if stays_with_ort:
        x = g.Add(x, g.Det(g.Slice(x, [0, 0], [1, 1], [1, 2])))

    shapes = [[1, channels, n, WIDTH] for n in ([sum(lengths)] if is_packed else lengths)]
    caches = [g.input(f"cache{i}", np.zeros(s, np.float32), s) for i, s in enumerate(shapes)]
    if is_packed:
        ends = np.cumsum(lengths).tolist()
        caches = [g.Slice(caches[0], [e - n], [e], [2]) for e, n in zip(ends, lengths, strict=True)]
    nexts = []
    for kind, cache, length in zip(kinds, caches, lengths, strict=True):
        if kind == "cell":
            x, following = cell(g, x, channels, cache)
        elif kind == "echo":
            x, following = echo(g, x, cache, length)
        else:
            x, following = convolution(g, x, channels, cache, length, g.rng.random() < 0.3)
        nexts.append(following)
    if is_packed:
        nexts = [g.Concat(*nexts, axis=2)]

    results = [("y", x, np.float32, [1, channels, WIDTH])]
    results += [("loudest", g.Greater(g.ReduceMax(x), 0.3), bool, [1, 1, 1])]
    results += [(f"cache{i}_out", v, np.float32, shapes[i]) for i, v in enumerate(nexts)]
    for name, value, _, _ in results:
        g.Identity(value)
        g.nodes[-1].output[0] = name
    outputs = [declare(name, dtype, shape) for name, _, dtype, shape in results]
    return make_model(g.nodes, g.inputs, outputs, g.constants)


def random_frames(model, count, seed=0):
    """Return "x" with a row for each frame, and the other inputs as the model declares them."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
    return {"x": x, "gain": np.array([0.8], np.float32), "mode": np.array(7)}


def frame_at(frames, index):
    ranks = {"x": 3, "gain": 1, "mode": 0}
    return {k: v[index, ...] if v.ndim > ranks[k] else v for k, v in frames.items()}


class ByHand:
    """Stock ORT, with the state carried from frame to frame."""

    def __init__(self, model, session=None):
        self.session = session or stock(model)
        ports = [port for port in self.session.get_inputs() if port.name.startswith("cache")]
        self.state = {port.name: np.zeros(port.shape, np.float32) for port in ports}

    def step(self, frame):
        names = [port.name for port in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, frame | self.state), strict=True))
        self.state = {name: results.pop(f"{name}_out") for name in self.state}
        return results

    def run(self, frames):
        steps = [self.step(frame_at(frames, i)) for i in range(len(frames["x"]))]
        return {name: np.stack([step[name] for step in steps]) for name in steps[0]}
