"""Random per-frame models with few channels, whose pools and clips gain from steps in the lanes."""

import numpy as np
import onnx

from graphs import Graph


class NarrowModel:
    """Layers on an image [1, channels, 1, width]. ``pairs`` is as a `Stream` takes it."""

    def __init__(self, seed):
        self.g = g = Graph(seed)
        self.channels, self.width = self.number(2, 6), self.number(9, 40)
        self._states = []
        x = self._input("x", 1, self.channels, 1, self.width)
        layers = [getattr(self, name) for name in dir(self) if name.startswith("_add_")]
        for index in g.rng.choice(len(layers), 5):
            x = layers[index](self._mixed(self._mixed(x)))
        x = self._add_cache(self._mixed(self._add_cells_along_time(x)))
        self.model = g.model(x, *[value for _, value in self._states])
        for output, (name, _) in zip(self.model.graph.output[1:], self._states, strict=True):
            output.type.CopyFrom(next(i.type for i in self.model.graph.input if i.name == name))
        self.model = onnx.shape_inference.infer_shapes(self.model)
        outputs = [output.name for output in self.model.graph.output[1:]]
        self.pairs = dict(zip(outputs, [name for name, _ in self._states], strict=True))

    def number(self, least, most):
        return int(self.g.rng.integers(least, most + 1))

    def pick(self, *options):
        return options[self.number(0, len(options) - 1)]

    def _input(self, name, *shape):
        return self.g.input(name, self.g.random(*shape, scale=1), list(shape))

    def _state(self, *shape):
        return self._input(f"state{len(self.g.inputs)}", *shape)

    def _conv(self, x, outputs, taps, pads=(0, 0), groups=1, stride=1, dilation=1):
        shape = outputs, self.channels // groups, 1, taps
        weights = self.g.random(*shape, scale=(shape[1] * taps) ** -0.5)
        self.channels = outputs
        self.width = (self.width + sum(pads) - (taps - 1) * dilation - 1) // stride + 1
        return self.g.Conv(
            x,
            weights,
            self.g.weights(outputs),
            pads=[0, pads[0], 0, pads[1]],
            group=groups,
            strides=[1, stride],
            dilations=[1, dilation],
        )

    def _mixed(self, x):
        y = self._conv(x, self.pick(3, 5, 9, 10, 18), 5, (2, 2))
        return getattr(self.g, self.pick("Tanh", "LeakyRelu", "Relu"))(y)

    def _by_position(self, x):
        return self.g.Transpose(self.g.Reshape(x, [1, self.channels, self.width]), perm=[2, 0, 1])

    def _as_image(self, rows, channels):
        self.channels = channels
        flat = self.g.Transpose(self.g.Reshape(rows, [self.width, channels]))
        return self.g.Reshape(flat, [1, channels, 1, self.width])

    def _cell(self, x, hidden, states, direction):
        op, count = self.pick("GRU", "LSTM", "RNN"), 2 if direction == "bidirectional" else 1
        rows = {"GRU": 3, "LSTM": 4, "RNN": 1}[op] * hidden
        weights = [self.g.weights(count, rows, depth) for depth in (self.channels, hidden)]
        bias = self.pick(self.g.weights(count, 2 * rows), "")
        given = [self._state(*states) for _ in range(1 + (op == "LSTM"))] if states else []
        attributes = {"linear_before_reset": self.pick(1, 1, 0)} if op == "GRU" else {}
        y, *last = getattr(self.g, op)(
            *(x, *weights, bias, "", *given),
            hidden_size=hidden,
            direction=direction,
            outputs=2 + (op == "LSTM"),
            **attributes,
        )
        self._states += zip(given, last, strict=False)
        return self._as_image(y, count * hidden)

    def _add_strided_conv(self, x):
        taps, pads = self.number(1, 4), (self.number(2, 4), self.number(2, 4))
        return self._conv(x, self.number(1, 40), taps, pads, 1, self.number(1, 2), self.pick(1, 2))

    def _add_groups_and_shuffle(self, x):
        each = self.number(2, 9)
        y = self._conv(self._conv(x, 2 * self.number(1, 10), 1), 2 * each, 3, (1, 1), groups=2)
        halves = self.g.Transpose(self.g.Reshape(y, [2, each, self.width]), perm=[1, 0, 2])
        return self.g.Reshape(halves, [1, 2 * each, 1, self.width])

    def _add_transposed_conv(self, x):
        if self.width > 30:
            return x
        weights = self.g.random(self.channels, outputs := self.number(1, 12), 1, 5, scale=0.2)
        self.channels, self.width = outputs, 2 * self.width - 1
        return self.g.ConvTranspose(x, weights, strides=[1, 2], pads=[0, 2, 0, 2])

    def _add_depthwise(self, x):
        pads = self.number(1, 3), self.number(1, 3)
        return self._conv(x, self.channels, 3, pads, self.channels, self.pick(1, 1, 2))

    def _add_cache(self, x):
        g, kept = self.g, self.number(1, 5)
        cache = self._state(1, self.channels, kept, self.width)
        joined = g.Concat(cache, x, axis=2)
        self._states.append((cache, g.Slice(joined, [1], [kept + 1], [2])))
        weights = g.weights(self.channels, 1, 2, 3)
        return g.Conv(joined, weights, group=self.channels, dilations=[kept, 1], pads=[0, 1, 0, 1])

    def _add_pool(self, x):
        op = getattr(self.g, self.pick("MaxPool", "AveragePool"))
        return op(x, kernel_shape=[1, 3], pads=[0, 1, 0, 1])

    def _add_affine_prelu(self, x):
        g, shape = self.g, (self.channels, 1, self.width)
        line = g.Add(g.Mul(x, g.weights(*shape)), g.weights(*shape))
        return g.Add(line, g.PRelu(x, g.weights(self.channels, 1, 1)))

    def _add_gates(self, x):
        g = self.g
        for axes in [3], [1], [1, 3]:
            reduce = getattr(g, self.pick("ReduceMean", "ReduceMax", "ReduceSumSquare"))
            x = g.Mul(x, g.Sigmoid(reduce(x, axes=axes)))
        return x

    def _add_norm(self, x):
        axis = self.pick(1, 3)
        shape = (self.channels, 1, self.width)[axis - 1 :]
        return self.g.LayerNormalization(x, *[self.g.weights(*shape) for _ in "ab"], axis=axis)

    def _add_linear(self, x):
        width, self.width = self.width, self.number(6, 40)
        return self.g.MatMul(x, self.g.random(width, self.width, scale=width**-0.5))

    def _add_softmax(self, x):
        return self.g.Softmax(x)

    def _add_cells_along_width(self, x):
        direction = self.pick("forward", "reverse", "bidirectional")
        return self._cell(self._by_position(x), self.number(1, 19), None, direction)

    def _add_cells_along_time(self, x):
        rows, hidden = self.g.Transpose(self._by_position(x), perm=[1, 0, 2]), self.number(1, 19)
        return self._cell(rows, hidden, (1, self.width, hidden), "forward")

    def rows(self, count, names):
        """Return that many random values of each input."""
        return {
            name: self.g.random(count, *np.shape(self.g.feeds[name]), scale=1) for name in names
        }
