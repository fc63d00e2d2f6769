"""Scans and Loops: custom cells, decoders that attend, and refinement of a flow."""

from collections.abc import Callable, Sequence

import numpy as np

from networks.builder import BOOL, FLOAT, INT64, Builder, Declared, Value
from networks.layers import (
    activate,
    classify,
    conv,
    conv_block,
    dense,
    embed,
    join,
    layer_norm,
    mean,
    size_of,
    split,
    zeros,
)
from networks.pictures import conv_gru
from networks.recurrences import STATES, blend, cell, draw_stack, lstm_gates, over_batch_first

States = Sequence[Value]
MATRIX: Declared = FLOAT, [None, None]
PICTURE: Declared = FLOAT, [None] * 4


def loop(
    g: Builder,
    count: Value | int,
    step: Callable[..., States],
    states: Sequence[tuple[Value, Declared]],
    stacked: Sequence[Declared] = (),
) -> list[Value]:
    """Add a Loop. ``step(index, *states)`` returns the new states, and then what is stacked."""
    inputs = [(Value(""), (INT64, [])), (Value(""), (BOOL, [])), *states]
    outputs = [(BOOL, []), *(declared for _, declared in states), *stacked]
    body = g.body(lambda index, goes_on, *rest: [goes_on, *step(index, *rest)], inputs, outputs)
    return g.Loop(count, True, *(each for each, _ in states), body=body, outputs=len(outputs) - 1)


def _zero_states(g: Builder, batch: Value, units: int, count: int) -> list[tuple[Value, Declared]]:
    return [(zeros(g, batch, units).sized(units, 1), MATRIX)] * count


def _sums(g: Builder, x: Value, h: Value, gates: int) -> Value:
    return g.Add(*(dense(g, each, gates * h.width, 0.7, is_matrix=True) for each in (x, h)))


def layer_norm_lstm(g: Builder, x: Value, h: Value, c: Value) -> States:
    return lstm_gates(g, layer_norm(g, _sums(g, x, h, 4)), c)


def plain_lstm(g: Builder, x: Value, h: Value, c: Value) -> States:
    return cell(g, "LSTM", x, [h, c])


def plain_gru(g: Builder, x: Value, h: Value) -> States:
    return cell(g, "GRU", x, [h])


def light_gru(g: Builder, x: Value, h: Value) -> States:
    update, new = split(g, _sums(g, x, h, 2), 2, 1)
    return [blend(g, h, g.Relu(new), g.Sigmoid(update))]


def simple_recurrent_unit(g: Builder, x: Value, h: Value, c: Value) -> States:
    new, forget, reset, skip = split(g, dense(g, x, 4 * h.width, is_matrix=True), 4, 1)
    forget, reset = (g.Sigmoid(g.Add(v, g.Mul(c, g.bias(h.width)))) for v in (forget, reset))
    c = blend(g, new, c, forget)
    return [blend(g, skip, g.Tanh(c), reset), c]


def leaky_reservoir(g: Builder, x: Value, h: Value) -> States:
    return [g.Add(g.Mul(h, 0.7), g.Mul(g.Tanh(_sums(g, x, h, 1)), 0.3))]


def liquid(g: Builder, x: Value, h: Value) -> States:
    shared = activate(g, dense(g, join(g, [x, h], 1), h.width, is_matrix=True), "Swish")
    first, second, time = (dense(g, shared, h.width, is_matrix=True) for _ in range(3))
    return [blend(g, g.Tanh(first), g.Tanh(second), g.Sigmoid(time))]


# With the number of states that each has.
CELLS = {
    layer_norm_lstm: 2,
    plain_lstm: 2,
    plain_gru: 1,
    light_gru: 1,
    simple_recurrent_unit: 2,
    leaky_reservoir: 1,
    liquid: 1,
}


def _over_time(g: Builder, x: Value, step: Callable[..., States], units: int, op: str) -> Value:
    """Run a cell over [steps, batch, width], in a Scan or a Loop."""
    states = _zero_states(g, size_of(g, x, 1), units, CELLS[step])

    def advance(frame: Value, old: States) -> States:
        new = step(g, frame, *old)
        return [*new, new[0]]

    if op == "Scan":
        outputs = [MATRIX] * (len(states) + 1)
        body = g.body(lambda *v: advance(v[-1], v[:-1]), [*states, (x, MATRIX)], outputs)
        starts = [each for each, _ in states]
        results = g.Scan(*starts, x, body=body, num_scan_inputs=1, outputs=len(outputs))
    else:
        count = g.Gather(g.Shape(Value(x)), 0)
        results = loop(g, count, lambda i, *old: advance(g.Gather(x, i), old), states, [MATRIX])
    return results[-1].sized(units, 1)


def custom_cell(g: Builder) -> str:
    batch, width, units = g.batch(32), g.number(4, 128), g.width(16, 320)
    step, op, depth = g.pick(*CELLS), g.pick("Scan", "Loop"), g.pick(1, 1, 2)
    x = g.input("series", [batch, g.free("steps", 4, 400), width], width)
    x = g.Relu(dense(g, x, units)) if g.chance(0.4) else x
    x = g.Transpose(x, perm=[1, 0, 2])
    for _ in range(depth):
        x = _over_time(g, x, step, units, op)
    classes = g.number(2, 64)
    scores = classify(g, g.Transpose(x, perm=[1, 0, 2]), classes)
    g.output("scores", scores, [batch, "steps", classes])
    g.work *= 3  # products of one row run far below the peak
    return f"{op} of {depth}x {step.__name__} {units}"


def attention_decoder(g: Builder) -> str:
    """Decode words greedily, or frames from the last frame, attending to an encoder's output."""
    batch, width, units, op = g.batch(), g.width(32, 256), g.width(32, 320), g.pick(*STATES)
    length = g.free("length", 5, 200, multiplies_work=False)
    memory = g.input("encoded", [batch, length, width], width)
    count = g.input("steps", [], holds_size=g.free("steps", 3, 100))
    if g.chance(0.4):
        memory = over_batch_first(g, memory, draw_stack(g, 32, 128, both_ways=0.8))
    is_additive, is_greedy, classes = g.chance(0.5), g.chance(0.6), g.width(30, 2000)
    classes = classes if is_greedy else g.pick(20, 80)
    keys, rows = dense(g, memory, g.width(32, 128)).sized(positions=50), size_of(g, memory, 0)

    def step(_: Value, last: Value, *old: Value) -> States:
        query = dense(g, old[0], keys.width, is_matrix=True)
        if is_additive:
            mixed = g.Tanh(g.Add(keys, g.Unsqueeze(query, [1])))
            scores = g.MatMul(mixed, g.weights(keys.width, 1, terms=keys.width))
        else:
            scores = g.Mul(g.MatMul(keys, g.Unsqueeze(query, [2])), keys.width**-0.5)
        weights = g.Softmax(g.Transpose(Value(scores), perm=[0, 2, 1]), axis=-1)
        context = g.Squeeze(g.MatMul(weights, memory), [1]).sized(memory.width, 1)
        if is_greedy:
            fed = embed(g, last, classes, g.width(16, 128))
        else:
            fed = g.Relu(dense(g, last, g.width(32, 128), is_matrix=True))
        new = cell(g, op, join(g, [fed, context], 1), old)
        y = dense(g, join(g, [new[0], context], 1), classes, is_matrix=True)
        return [g.ArgMax(y, axis=1, keepdims=0) if is_greedy else y, *new, y]

    if is_greedy:
        first = g.Expand(np.array([1]), rows).sized(positions=1), (INT64, [None])
    else:
        (first,) = _zero_states(g, rows, classes, 1)
    states = [first, *_zero_states(g, rows, units, len(STATES[op]))]
    g.output("decoded", loop(g, count, step, states, [MATRIX])[-1], ["steps", batch, classes])
    g.work *= 3  # as in `custom_cell`
    attention = "additive" if is_additive else "dot"
    return f"decoder of {classes} {'words' if is_greedy else 'bands'}, {attention}, {op}{units}"


def warp(g: Builder, picture: Value, flow: Value, grid: Value) -> Value:
    """Sample a picture at ``grid``, moved by a flow of shape [batch, 2, height, width]."""
    g.work += 100 * picture.width * picture.positions  # stock's GridSample is slow
    places = g.Add(grid, g.Mul(g.Transpose(flow, perm=[0, 2, 3, 1]), 0.1))
    return g.GridSample(picture, places, align_corners=1, padding_mode=g.pick("zeros", "border"))


def _identity_grid(g: Builder, picture: Value) -> Value:
    """Return the places of a picture's own pixels, as [1, height, width, 2]."""
    lines = []
    for axis in (3, 2):
        size = g.Cast(g.Gather(g.Shape(Value(picture)), axis), to=FLOAT)
        lines.append(g.Sub(g.Div(g.Mul(g.Range(0.0, size, 1.0), 2.0), g.Sub(size, 1.0)), 1.0))
    across = g.Mul(g.Reshape(lines[0], [1, 1, -1, 1]), [1.0, 0.0])
    return g.Add(across, g.Mul(g.Reshape(lines[1], [1, -1, 1, 1]), [0.0, 1.0]))


def flow_refinement(g: Builder) -> str:
    """Improve a flow between two pictures a few times with a ConvGRU, as RAFT does."""
    g.opset = max(g.opset, 16)  # for GridSample
    channels, units, rounds = g.width(8, 48), g.width(8, 64), g.number(2, 8)
    axes = [1, channels, g.free("height", 6, 48), g.free("width", 8, 64)]
    first, second = (g.input(name, axes, channels) for name in ("first", "second"))
    # Real features are smooth. On noise, each round would multiply the rounding errors.
    second = g.AveragePool(second, kernel_shape=[3, 3], pads=[1] * 4)
    grid, kernels = _identity_grid(g, first), g.pick([[3, 3]], [[3, 3]], [[1, 5], [5, 1]])

    def step(_: Value, flow: Value, h: Value) -> States:
        moved = warp(g, second, flow, grid)
        match = mean(g, g.Mul(first, moved), [1]).sized(1)
        x = conv_block(g, join(g, [g.Sub(first, moved), match, flow], 1), units, [3, 3], "Relu")
        for kernel in kernels:
            h = conv_gru(g, x, h, kernel)
        return [g.Add(flow, conv(g, h, 2, [3, 3], gain=0.2)), h]

    flow, h = conv(g, first, 2, [1, 1], gain=0.2), g.Tanh(conv(g, first, units, [3, 3]))
    flow, _ = loop(g, rounds, step, [(flow, PICTURE), (h, PICTURE)])
    g.output("flow", flow, [1, 2, *axes[2:]])
    g.work *= rounds
    return f"flow refined {rounds} times, {channels} channels, ConvGRU{units}"


def vector_refinement(g: Builder) -> str:
    """Improve a vector some times with one residual perceptron, as a solver or a denoiser does."""
    width, units, activation = g.number(4, 96), g.width(32, 384), g.pick("Swish", "Gelu", "Tanh")
    axes = [g.free("batch", 1, 64), width]
    start, condition = (g.input(name, axes, width) for name in ("start", "condition"))
    count, depth = g.input("rounds", [], holds_size=g.free("rounds", 2, 50)), g.number(1, 3)

    def step(index: Value, x: Value) -> States:
        phase = g.Sin(g.Mul(g.Cast(index, to=FLOAT), g.bias(units)))
        y = g.Add(dense(g, join(g, [x, condition], 1), units, is_matrix=True), phase)
        for layer in range(depth):
            y = activate(g, y, activation)
            y = dense(g, y, width if layer == depth - 1 else units, is_matrix=True)
        return [g.Add(g.Mul(x, 0.9), g.Mul(y, 0.1))]

    g.output("refined", loop(g, count, step, [(start, MATRIX)])[0], axes)
    return f"vector of {width} refined by {depth}x{units} {activation}"


MAKERS = (
    *[custom_cell] * 3,
    *[attention_decoder] * 2,
    flow_refinement,
    vector_refinement,
)
