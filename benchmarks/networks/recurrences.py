"""LSTMs and GRUs, over a sequence or for one step, as exporters write them."""

from collections.abc import Sequence
from dataclasses import dataclass

from networks.builder import Builder, Value
from networks.layers import dense, size_of, split, zeros

GATES = {"LSTM": 4, "GRU": 3}
STATES = {"LSTM": "hc", "GRU": "h"}


@dataclass(frozen=True)
class Stack:
    """Recurrent layers of one kind, each of which reads the one before."""

    op: str
    units: int
    depth: int
    directions: int

    def __str__(self) -> str:
        return f"{self.depth}x{'Bi' * (self.directions - 1)}{self.op}{self.units}"


def draw_stack(g: Builder, least: int, most: int, *, both_ways: float = 0.0) -> Stack:
    """Return a stack with this range of units. ``both_ways`` is the chance of two directions."""
    directions = 2 if g.chance(both_ways) else 1
    return Stack(g.pick(*GATES), g.width(least, most), g.pick(1, 1, 1, 2, 2, 3), directions)


def _layer(g: Builder, x: Value, stack: Stack, states: Sequence[Value]) -> list[Value]:
    """Return a layer's output as [steps, batch, width], and then its last states."""
    units, directions, rows = stack.units, stack.directions, GATES[stack.op] * stack.units
    g.work += x.positions * directions * rows * (x.width + 3 * units)  # steps run below the peak
    attributes = {"linear_before_reset": 1} if stack.op == "GRU" else {}
    y, *last = getattr(g, stack.op)(
        x,
        g.weights(directions, rows, x.width, terms=x.width),
        g.weights(directions, rows, units, terms=units, gain=0.7),
        g.bias(directions, 2 * rows),
        *(["", *states] if states else []),
        outputs=1 + len(STATES[stack.op]),
        hidden_size=units,
        direction="bidirectional" if directions == 2 else "forward",
        **attributes,
    )
    y = y.sized(directions * units)
    if directions == 1:
        return [g.Squeeze(y, [1]), *last]
    return [g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), *last]


def over_sequence(g: Builder, x: Value, stack: Stack) -> Value:
    """Run a stack from zeros over [steps, batch, width]."""
    for _ in range(stack.depth):
        start = [] if g.spells_out else [zeros(g, stack.directions, size_of(g, x, 1), stack.units)]
        x, *_ = _layer(g, x, stack, start * len(STATES[stack.op]))
    return x


def over_batch_first(g: Builder, x: Value, stack: Stack) -> Value:
    """Run a stack from zeros over [batch, steps, width]."""
    return g.Transpose(over_sequence(g, g.Transpose(x, perm=[1, 0, 2]), stack), perm=[1, 0, 2])


def with_state(g: Builder, x: Value, stack: Stack, batch: int | str) -> Value:
    """Run a stack over [steps, batch, width], with its states as inputs and outputs."""
    axes = [stack.depth, batch, stack.units]
    given = [g.input(f"{name}_in", axes) for name in STATES[stack.op]]
    lasts = []
    for index in range(stack.depth):
        own = [g.Slice(s, [index], [index + 1], [0]) for s in given] if stack.depth > 1 else given
        x, *last = _layer(g, x, stack, own)
        lasts.append(last)
    for name, parts in zip(STATES[stack.op], zip(*lasts, strict=True), strict=True):
        g.output(f"{name}_out", g.Concat(*parts, axis=0) if stack.depth > 1 else parts[0], axes)
    return x


def lstm_gates(g: Builder, sums: Value, c: Value) -> list[Value]:
    """Return an LSTM's new h and c, from the sums for its gates along axis 1."""
    enter, forget, new, leave = split(g, sums, 4, 1)
    c = g.Add(g.Mul(g.Sigmoid(forget), c), g.Mul(g.Sigmoid(enter), g.Tanh(new)))
    return [g.Mul(g.Sigmoid(leave), g.Tanh(c)), c]


def blend(g: Builder, old: Value, new: Value, share: Value) -> Value:
    """Return ``old``, moved towards ``new`` by ``share``."""
    return g.Add(g.Mul(g.Sub(1.0, share), old), g.Mul(share, new))


def cell(g: Builder, op: str, x: Value, states: Sequence[Value]) -> list[Value]:
    """Return the new states of a cell that is spelled out on matrices. The first is its output."""
    h = states[0]
    from_x, from_h = (dense(g, v, GATES[op] * h.width, 0.7, is_matrix=True) for v in (x, h))
    if op == "LSTM":
        return lstm_gates(g, g.Add(from_x, from_h), states[1])
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        split(g, each, 3, 1) for each in (from_x, from_h)
    )
    new = g.Tanh(g.Add(x_new, g.Mul(g.Sigmoid(g.Add(x_reset, h_reset)), h_new)))
    return [g.Add(new, g.Mul(g.Sigmoid(g.Add(x_keep, h_keep)), g.Sub(h, new)))]


def one_step(g: Builder, x: Value, stack: Stack, batch: int | str) -> Value:
    """Take a step on [batch, width], with the states as inputs and outputs."""
    if g.chance(0.6):
        return g.Squeeze(with_state(g, g.Unsqueeze(x, [0]), stack, batch), [0])
    axes = [batch, stack.units]
    for index in range(stack.depth):
        names = [f"{name}{index}" for name in STATES[stack.op]]
        states = cell(g, stack.op, x, [g.input(f"{name}_in", axes, stack.units) for name in names])
        x, *_ = [g.output(f"{n}_out", s, axes) for n, s in zip(names, states, strict=True)]
    return x
