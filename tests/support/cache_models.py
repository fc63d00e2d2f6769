"""Steps of attention whose caches grow, slide, or are written at a position."""

import numpy as np

from graphs import Graph

HEADS, SIZE = 2, 16
WIDTH = HEADS * SIZE
END = 2**62


def named(g, outputs, opset=17):
    model = g.model(*outputs.values(), opset=opset)
    for name, node, declared in zip(
        outputs, model.graph.node[-len(outputs) :], model.graph.output, strict=True
    ):
        node.output[0] = declared.name = name
    return model


def by_head(g, x):
    return g.Transpose(g.Reshape(x, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])


def projected(g, x):
    return by_head(g, g.Add(g.MatMul(x, g.weights(WIDTH, WIDTH)), g.weights(WIDTH)))


def attend(g, x, keys, values, mask=None):
    scores = g.MatMul(projected(g, x), g.Transpose(keys, perm=[0, 1, 3, 2]))
    scores = g.Mul(scores if mask is None else g.Add(scores, mask), 0.05)
    mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), values), perm=[0, 2, 1, 3])
    return g.Add(x, g.Reshape(mixed, [0, 0, WIDTH]))


def start(time_name="T"):
    g = Graph()
    return g, g.input("x", g.random(1, 3, WIDTH), ["N", time_name, WIDTH])


def growing(window=None, time_name="T", cache_name="P"):
    """Keys and values [batch, heads, time, size] that start empty, and stop growing at `window`."""
    g, x = start(time_name)
    caches = {}
    for name in ("keys", "values"):
        past = g.input(name, g.random(1, HEADS, 0, SIZE), ["N", HEADS, cache_name, SIZE])
        caches[name] = g.Concat(past, projected(g, x), axis=2)
    y = attend(g, x, *caches.values())
    if window:
        caches = {name: g.Slice(each, [-window], [END], [2]) for name, each in caches.items()}
    return named(g, {"y": y} | {f"{name}_out": each for name, each in caches.items()}), g.feeds


def masked(length=20, taps=5):
    """A cache of inputs and a convolution's history, whose free lengths only the graph fixes."""
    g, x = start()
    cache = g.input("cache", np.zeros((1, length, WIDTH), "f"), ["a", "b", WIDTH])
    history = g.input("history", np.zeros((1, WIDTH, taps - 1), "f"), ["c", WIDTH, "d"])
    seen, count = g.Concat(cache, x, axis=1), g.length(x, 1)
    mask = g.Cast(g.Range(0, g.Add(count, length), 1), to=1)
    mixed = attend(g, x, projected(g, seen), projected(g, seen), mask)
    joined = g.Concat(history, g.Transpose(mixed, perm=[0, 2, 1]), axis=2)
    filtered = g.Conv(joined, g.weights(WIDTH, 1, taps), group=WIDTH)
    outputs = {
        "y": g.Add(mixed, g.Transpose(filtered, perm=[0, 2, 1])),
        "cache_out": g.Slice(seen, g.Unsqueeze(count, [0]), [END], [1]),
        "history_out": g.Slice(joined, [1 - taps], [END], [2]),
    }
    return named(g, outputs), g.feeds


def written_at_a_position(length=64):
    """A buffer of a fixed size, of which each step writes one entry and reads those so far."""
    g = Graph()
    x = g.input("x", g.random(1, 1, WIDTH), [1, 1, WIDTH])
    position = g.input("position", np.zeros(1, np.int64), [1])
    following, buffers = g.Add(position, 1), {}
    heads = np.array([[0, head] for head in range(HEADS)])
    indices = g.Concat(heads, g.Expand(position, [HEADS, 1]), axis=1)
    for name in ("keys", "values"):
        shape = [1, HEADS, length, SIZE]
        update = g.Reshape(projected(g, x), [HEADS, SIZE])
        buffers[name] = g.ScatterND(g.input(name, np.zeros(shape, "f"), shape), indices, update)
    y = attend(g, x, *(g.Slice(each, [0], following, [2]) for each in buffers.values()))
    outputs = {"y": y, "position_out": following} | {f"{n}_out": b for n, b in buffers.items()}
    return named(g, outputs), g.feeds


def broadcast_at_first():
    """A picture's state that starts as [1, 1, 1, 1], with the axis names that video matting has."""
    g = Graph()
    x = g.input("x", g.random(1, 3, 8, 12), ["N", 3, "H", "W"])
    state = g.input("r", np.zeros((1, 1, 1, 1), "f"), ["N", "C", "H", "W"])
    features = g.Conv(x, g.weights(4, 3, 2, 2), strides=[2, 2])
    both = g.Concat(features, g.Expand(state, g.Shape(features)), axis=1)
    following = g.Tanh(g.Conv(both, g.weights(4, 8, 3, 3), pads=[1] * 4))
    return named(g, {"y": g.ReduceMean(following, axes=[1]), "r_out": following}), g.feeds


def by_hand(session, first, frames):
    """Return each step's y and the last state, with the state carried from ``first``."""
    state, ys = {name: value for name, value in first.items() if name != "x"}, []
    for frame in frames:
        y, *following = session.run(["y", *(f"{name}_out" for name in state)], state | {"x": frame})
        state = dict(zip(state, following, strict=True))
        ys.append(y)
    return ys, state
