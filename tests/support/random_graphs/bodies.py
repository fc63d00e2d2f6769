"""Bodies of random ops on values of random shapes."""

import math

import numpy as np

from graphs import Graph
from misleading import shadow_names
from random_graphs.case import Case
from random_graphs.forms import recurrence

UNARY = [
    *(
        "Abs",
        "Celu",
        "Cos",
        "Elu",
        "Erf",
        "Exp",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "LeakyRelu",
        "Mish",
        "Neg",
    ),
    *("Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Tanh"),
]
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
SIZES = [1, 2, 3, 5, 8, 17]


class RandomBody:
    """Grows a body from values of known shapes. Every value stays in [-1, 1] or near it."""

    def __init__(self, g, values):
        self.g, self.rng, self.values = g, g.rng, list(values)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shaped(self, shape):
        """Return some value of the body, or a constant, that has the shape."""
        g, (value, own) = self.g, self.pick(self.values)
        if own == shape:
            return value
        if self.rng.random() < 0.25:
            return g.weights(*shape)
        flat = g.Reshape(value, [1, -1])
        mixed = g.MatMul(
            flat, g.random(math.prod(own), math.prod(shape), scale=math.prod(own) ** -0.5)
        )
        return g.Reshape(mixed, np.array(shape, np.int64))

    def broadcastable(self, shape):
        kept = shape[self.rng.integers(len(shape) + 1) :] if self.rng.random() < 0.3 else shape
        return self.shaped(tuple(1 if self.rng.random() < 0.25 else dim for dim in kept))

    def grow(self):
        value, shape = self.pick(self.values[-4:])
        rules = [self.elementwise, self.select, self.unsqueeze]
        rules += [
            self.reduce,
            self.normalise,
            self.move,
            self.cut,
            self.join,
            self.multiply,
        ] * bool(shape)
        value, shape = self.pick(rules)(value, shape)
        if math.prod(shape) < 600 and len(shape) < 5:
            self.values.append(
                (
                    self.g.Tanh(value)
                    if self.rng.random() < 0.4
                    else self.g.Clip(value, -1.5, 1.5)
                    if self.rng.random() < 0.5
                    else value,
                    tuple(shape),
                )
            )

    def elementwise(self, x, shape):
        g, other, positive = self.g, self.broadcastable(shape), self.g.Add(self.g.Abs(x), 0.5)
        options = [
            lambda: getattr(g, self.pick(UNARY))(g.Tanh(x)),
            lambda: getattr(g, self.pick(["Add", "Sub", "Mul", "Min", "Max", "Mean", "Sum"]))(
                *[x, other][:: self.pick([1, -1])]
            ),
            lambda: g.Add(g.Mul(x, other), self.broadcastable(shape)),
            lambda: g.Div(other, positive),
            lambda: g.PRelu(x, other),
            lambda: g.Pow(positive, self.pick([2.0, 3.0, -0.5, g.Tanh(other)])),
            lambda: getattr(g, self.pick(["Log", "Sqrt", "Reciprocal"]))(positive),
        ]
        return self.pick(options)(), shape

    def select(self, x, shape):
        # Only the raw entries are compared: a rounding error must not flip a choice.
        g, (entry, own) = self.g, self.values[0]
        first, second = (
            getattr(g, self.pick(["Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"]))(
                entry, g.weights(*own)
            )
            for _ in "ab"
        )
        truth = getattr(g, self.pick(["And", "Or", "Xor"]))(g.Not(first), second)
        return self.pick(
            [g.Where(truth, self.shaped(own), self.broadcastable(own)), g.Cast(truth, to=1)]
        ), own

    def unsqueeze(self, x, shape):
        axis, size = self.rng.integers(len(shape) + 1), self.pick([1, 1, 3])
        wide = (*shape[:axis], size, *shape[axis:])
        return self.g.Expand(self.g.Unsqueeze(x, [axis]), list(wide)), wide

    def reduce(self, x, shape):
        axes = [axis for axis in range(len(shape)) if self.rng.random() < 0.5] or [len(shape) - 1]
        keep = int(self.rng.integers(2))
        result = getattr(self.g, f"Reduce{self.pick(REDUCTIONS)}")(
            self.g.Tanh(x), [a - len(shape) for a in axes], keepdims=keep
        )
        return self.g.Mul(result, 0.2), [
            1 if i in axes else d for i, d in enumerate(shape) if keep or i not in axes
        ]

    def normalise(self, x, shape):
        g, axis = self.g, int(self.rng.integers(len(shape)))
        if self.rng.random() < 0.5:
            return getattr(g, self.pick(["Softmax", "LogSoftmax"]))(x, axis=axis), shape
        return g.LayerNormalization(
            x, g.weights(*shape[axis:]), g.weights(*shape[axis:]), axis=axis, epsilon=0.1
        ), shape

    def move(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        x, shape, axis = (
            self.g.Transpose(x, perm=order),
            [shape[i] for i in order],
            int(self.rng.integers(len(shape))),
        )
        if self.rng.random() < 0.5:
            return x, shape
        return self.g.Flatten(x, axis=axis), (math.prod(shape[:axis]), math.prod(shape[axis:]))

    def cut(self, x, shape):
        g, axis = self.g, int(self.rng.integers(len(shape)))
        size, step = shape[axis], self.pick([1, 2, -1, -3])
        first = int(self.rng.integers(size))
        indices = self.rng.integers(-size, size, self.pick([(), (3,), (2, 2)]))
        x, sizes = self.pick(
            [
                (
                    g.Slice(x, [first], [99 * step], [axis], [step]),
                    (len(range(first, size if step > 0 else -1, step)),),
                ),
                (g.Gather(x, indices, axis=axis), indices.shape),
                (g.Split(x, [first, size - first], axis=axis, outputs=2)[1], (size - first,)),
            ]
        )
        return x, (*shape[:axis], *sizes, *shape[axis + 1 :])

    def join(self, x, shape):
        axis, other = int(self.rng.integers(len(shape))), list(shape)
        other[axis] = self.pick(SIZES[:3])
        joined = self.g.Concat(self.shaped(tuple(other)), x, axis=axis - len(shape))
        return joined, (*shape[:axis], shape[axis] + other[axis], *shape[axis + 1 :])

    def multiply(self, x, shape):
        g, columns = self.g, self.pick(SIZES)
        if len(shape) == 2 and self.rng.random() < 0.5:
            other = self.shaped((columns, shape[0]))
            return g.Gemm(
                x,
                other,
                self.broadcastable((shape[1], columns)),
                transA=1,
                transB=1,
                alpha=0.3,
                beta=0.7,
            ), (shape[1], columns)
        right = self.pick([(shape[-1],), (shape[-1], columns), (*shape[:-2], shape[-1], columns)])
        return g.Mul(g.MatMul(x, self.shaped(right)), 0.3), (*shape[:-1], *right[1:][-1:])


def random_scan(seed):
    """Return a Scan with a random body and random port maps, and its feeds."""
    g = Graph(seed)
    rng = g.rng

    def random_shape():
        return tuple(
            rng.choice(SIZES, rng.integers(0, 4), p=[0.2, 0.25, 0.25, 0.15, 0.1, 0.05]).tolist()
        )

    steps = int(rng.choice([1, 2, 7, 150]))
    states, entries = ([random_shape() for _ in range(rng.integers(low, 3))] for low in (0, 1))
    axes = [int(rng.integers(len(shape) + 1)) for shape in entries]
    sequences = [
        g.input(
            f"x{i}",
            g.random(*shape[:axis], steps, *shape[axis:]),
            [*shape[:axis], None, *shape[axis:]],
        )
        for i, (shape, axis) in enumerate(zip(entries, axes, strict=True))
    ]
    initial = [g.input(f"s{i}", g.random(*shape), list(shape)) for i, shape in enumerate(states)]
    # ORT lets an input that is declared as a scalar have any shape, so only a Reshape proves one.
    initial = [
        value if shape else g.Reshape(value, np.array([], np.int64))
        for value, shape in zip(initial, states, strict=True)
    ]
    output_axes = [0, 0]

    def step(b, *values):
        given = list(zip(values, states + entries, strict=True))
        body = RandomBody(b, given[::-1])
        for _ in range(rng.integers(1, 12)):
            body.grow()
        outputs = [body.values[-1], body.pick(body.values)]
        output_axes[:] = [
            int(rng.integers(-len(shape) - 1, len(shape) + 1)) for _, shape in outputs
        ]
        return *(b.Mul(b.Tanh(body.shaped(shape)), 0.3) for shape in states), *(
            value for value, _ in outputs
        )

    directions = {
        f"scan_{side}_directions": rng.integers(0, 2, count).tolist()
        for side, count in (("input", len(entries)), ("output", 2))
    }
    results = g.scan(
        step,
        initial,
        sequences,
        2,
        scan_input_axes=axes,
        scan_output_axes=output_axes,
        **directions,
    )
    model = g.model(*results, opset=20)
    if seed % 2:
        shadow_names(model, rng)
    return model, g.feeds


def draw(dice):
    if dice.chance(0.3):
        model, feeds = random_scan(dice.number(0, 2**31))
        return Case(model, "rewrite", [[feeds]], tolerance=2e-4)
    entry, state = (tuple(dice.pick(*SIZES[:5]) for _ in range(dice.number(1, 2))) for _ in "ab")

    def step(b, position, x, h):
        b.rng = dice.rng
        body = RandomBody(b, [(x, entry), (h, state)])
        for _ in range(dice.number(1, 6)):
            body.grow()
        return b.Mul(b.Tanh(b.Add(body.shaped(state), h)), 0.3), body.values[-1][0]

    def entries():
        return [dice.normal(*entry, scale=0.4)]

    states = [dice.normal(*state, scale=0.4)]
    return recurrence(dice, step, entries, states, opset=20, tolerance=2e-4)
