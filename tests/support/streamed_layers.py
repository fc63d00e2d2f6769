"""Layers with windows over time, and the check that a model gives the same in chunks."""

import itertools
import json

import numpy as np

from graphs import Graph, gru_step
from helpers import assert_close, enabled, stock
from node_cases import ORT_ERRORS
from ort_recurrent import Stream, make_streamable

END = 2**63 - 1


def timing_of(model):
    return json.loads({e.key: e.value for e in model.metadata_props}["ort_recurrent.timing"])


def streamed(stream, timing, feeds, cuts):
    """Return each output: joined if it holds frames, and else as it was last."""
    results = []
    for start, end in itertools.pairwise(cuts):
        chunk = {k: feeds[k].take(range(start, end), axis) for k, axis in timing["inputs"].items()}
        results.append(stream.step(feeds | chunk))
    results.append(stream.flush())
    joined = {name: value for result in results for name, value in result.items()}
    for name, output in timing["outputs"].items():
        joined[name] = np.concatenate([r[name] for r in results if name in r], output["axis"])
    return joined


def check_streams(model, feeds, lengths=(), seed=0):
    """Check all of the feeds, and their first ``lengths`` strides. Return the streamable model."""
    streamable = make_streamable(model)
    timing, theirs = timing_of(streamable), stock(model)
    stream, rng = Stream(enabled(streamable)), np.random.default_rng(seed)
    stride, (name, axis) = timing["stride"], next(iter(timing["inputs"].items()))
    most = feeds[name].shape[axis] // stride
    for strides in (most, *(length for length in lengths if length < most)):
        cut = {k: feeds[k].take(range(strides * stride), a) for k, a in timing["inputs"].items()}
        try:
            # ORT's own GRU aborts the process if a short sequence leaves it no steps.
            expected = (theirs if strides == most else enabled(model)).run(None, feeds | cut)
        except ORT_ERRORS:
            assert strides < most  # too short for a window
            continue
        chunkings = [0, strides], range(strides + 1), [0, *rng.integers(0, strides, 5), strides]
        for cuts in chunkings:
            actual = streamed(stream, timing, feeds | cut, np.sort(cuts) * stride)
            assert_close([actual[port.name] for port in theirs.get_outputs()], expected)
    return streamable


class Layers(Graph):
    """Each layer takes and gives [rows, 4, time]."""

    def signal(self, frames=24, rows="rows"):
        return self.input("x", self.random(2, 4, frames, scale=1), [rows, 4, "time"])

    def conv(self, x, size, **attributes):
        return self.Conv(x, self.weights(4, 4, size), self.weights(4), **attributes)

    def up(self, x, size, **attributes):
        return self.ConvTranspose(x, self.weights(4, 4, size), self.weights(4), **attributes)

    def pad(self, x, before, after, fill=0.0, **attributes):
        return self.Pad(x, [0, 0, before, 0, 0, after], fill, **attributes)

    def cut(self, x, start, end, step=1):
        return self.Slice(x, [start], [end], [2], [step])

    def frames_in(self, x):
        return self.Shape(x, start=2)

    def recurrent(self, x, op="GRU", **attributes):
        gates = {"GRU": 12, "LSTM": 16}[op]
        weights = self.weights(1, gates, 4), self.weights(1, gates, 4), self.weights(1, 2 * gates)
        steps = self.Transpose(x, perm=[2, 0, 1])
        y, h = getattr(self, op)(steps, *weights, hidden_size=4, outputs=2, **attributes)
        return self.Transpose(self.Squeeze(y, [1]), perm=[1, 2, 0]), h

    def gru(self, x):
        return self.recurrent(x)[0]

    def lstm(self, x):
        return self.recurrent(x, "LSTM")[0]

    def custom_cell(self, x):
        def step(b, h, entry):
            return [gru_step(b, entry, h, 4, 4, resets_x=1)] * 2

        _, y = self.scan(step, [self.random(2, 4)], [self.Transpose(x, perm=[2, 0, 1])])
        return self.Transpose(y, perm=[1, 2, 0])


class RandomLayers(Layers):
    has_whole_strides = True
    rounds_up = False  # unlike ONNX, ORT may pool a sequence that is shorter than the window

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def window(self, x, stride, keeps_length):
        size, dilation = self.number(stride, 4), self.pick(1, 1, 2, 3)
        kind = self.pick("conv", "conv", "padded", "MaxPool", "AveragePool")
        dilation = dilation if kind in ("conv", "padded") else 1
        border = (size - 1) * dilation + 1 - stride
        before = self.number(0, border)
        pads = [before, border - before if keeps_length else self.number(0, border)]
        if kind == "padded":
            x, pads = self.pad(x, *pads, self.pick(0.0, 0.5)), [0, 0]
        if kind in ("conv", "padded"):
            return self.conv(x, size, strides=[stride], dilations=[dilation], pads=pads)
        self.rounds_up |= stride > 1 and not keeps_length
        counts = {"count_include_pad": self.number(0, 1)} if kind == "AveragePool" else {}
        return getattr(self, kind)(x, kernel_shape=[size], strides=[stride], pads=pads, **counts)

    def down_and_up(self, x, depth):
        stride = self.pick(2, 2, 3)
        inner = self.same_length(self.window(x, stride, keeps_length=True), depth)
        size = self.number(stride, 6)
        before = self.number(0, size - stride)
        return self.up(inner, size, strides=[stride], pads=[before, size - stride - before])

    def same_length(self, x, depth):
        count = self.number(1, 3)
        options = [
            lambda: self.window(x, 1, keeps_length=True),
            lambda: self.Tanh(self.window(x, 1, keeps_length=True)),
            lambda: self.cut(self.conv(x, count + 1, pads=[count, count]), 0, -count),
            lambda: self.cut(self.pad(x, count, 0), 0, -count),
            lambda: self.cut(self.pad(x, 0, count, 0.25), count, END),
            lambda: self.pick(self.gru, self.lstm, self.custom_cell)(x),
        ]
        nested = [
            lambda: self.Add(x, self.same_length(x, depth - 1)),
            lambda: self.Mul(self.same_length(x, depth - 1), self.same_length(x, depth - 1)),
        ]
        if self.has_whole_strides:
            nested.append(lambda: self.Add(x, self.down_and_up(x, depth - 1)))
        return self.pick(*options, *(nested * 2 if depth else ()))()

    def any_layer(self, x):
        options = [
            lambda: self.window(x, self.pick(1, 2), keeps_length=False),
            lambda: self.up(x, self.number(1, 4), strides=[2], dilations=[self.number(1, 2)]),
            lambda: self.Sigmoid(self.pad(x, self.number(0, 3), self.number(0, 3))),
            lambda: self.cut(x, self.number(0, 2), self.pick(END, -1, -2), self.pick(1, 2)),
        ]
        if self.number(0, 1):
            return self.same_length(x, 2)
        self.has_whole_strides = False
        return self.pick(*options)()
