"""A terse way to write the graphs that the pass is tested on."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

import ort_recurrent
from helpers import assert_close, declare, enabled, make_model, stock
from ort_recurrent.compiler.graph.model_files import nodes_in

_serial = itertools.count()


class Graph:
    """`g.Add(x, 1.0, name=...)` adds a node and returns its output's name. Anything but a name is a
    constant: Python floats are float32 and integers int64."""

    def __init__(self, seed=0):
        self.nodes, self.inputs, self.constants, self.feeds = [], [], {}, {}
        self.rng = np.random.default_rng(seed)

    def __getattr__(self, op):
        def add(*inputs, outputs=None, **attributes):
            names = [f"{op.lower()}{next(_serial)}" for _ in range(outputs or 1)]
            self.nodes.append(
                helper.make_node(op, list(map(self.name_of, inputs)), names, **attributes)
            )
            return names if outputs else names[0]

        return add

    def name_of(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        name = f"constant{next(_serial)}"
        self.constants[name] = array.astype(np.float32) if is_python_float else array
        return name

    def random(self, *shape, scale=0.4):
        return (self.rng.normal(size=shape) * scale).astype(np.float32)

    def weights(self, *shape):
        return self.name_of(self.random(*shape))

    def input(self, name, value, shape=None):
        """Add an input of the model. By default every axis but the last is free."""
        value = self.feeds[name] = np.asarray(value)
        shape = shape or [*[None] * (value.ndim - 1), *value.shape[-1:]]
        self.inputs.append(declare(name, value.dtype, shape))
        return name

    def parameter(self, dtype=np.float32, shape=None):
        """Add an input of a body."""
        self.inputs.append(declare(f"parameter{next(_serial)}", dtype, shape))
        return self.inputs[-1].name

    def _declared(self, outputs):
        return [helper.make_value_info(self.Identity(name), helper.TypeProto()) for name in outputs]

    def body(self, *outputs):
        declared = self._declared(outputs)
        constants = [numpy_helper.from_array(v, k) for k, v in self.constants.items()]
        return helper.make_graph(
            self.nodes, f"body{next(_serial)}", self.inputs, declared, constants
        )

    def model(self, *outputs, opset=17):
        declared = self._declared(outputs)
        return make_model(self.nodes, self.inputs, declared, self.constants, opset)

    def scan(self, step, states, sequences, stacked=1, **attributes):
        """``step(body, *states, *entries)`` returns the new states and then the outputs."""
        body = Graph(self.rng.integers(1 << 30))
        types = [self.feeds[v].dtype if v in self.feeds else np.float32 for v in sequences]
        results = step(body, *map(body.parameter, [np.float32] * len(states) + types))
        attributes |= {"body": body.body(*results), "num_scan_inputs": len(sequences)}
        return self.Scan(*states, *sequences, outputs=len(states) + stacked, **attributes)

    def loop(self, step, count, states, stacked=1, condition=True, types=None):
        """``step(body, i, *states)`` returns whether to go on, the new states, then the outputs."""
        body = Graph(self.rng.integers(1 << 30))
        i, _ = body.parameter(np.int64, []), body.parameter(bool, [])
        results = step(body, i, *map(body.parameter, types or [np.float32] * len(states)))
        return self.Loop(
            count,
            condition,
            *states,
            body=body.body(*results),
            outputs=len(states) + stacked,
            name="loop",
        )

    def length(self, value, axis=0):
        return self.Gather(self.Shape(value), axis)


def branch(b, condition, if_true, if_false):
    """Each side is a function of its own graph that returns a list."""
    graphs = {"then_branch": Graph(1), "else_branch": Graph(2)}
    results = [side(each) for side, each in zip((if_true, if_false), graphs.values(), strict=True)]
    bodies = {name: each.body(*r) for (name, each), r in zip(graphs.items(), results, strict=True)}
    return b.If(condition, outputs=len(results[0]), **bodies)


def ops_in(model):
    """Return the ops of a model and its subgraphs, but for Identity."""
    return [node.op_type for node in nodes_in(model) if node.op_type != "Identity"]


def check_rewrite(model, *feed_sets, tolerance=None):
    """Check the rewritten model against stock ORT on the original; return its ops."""
    before = model.SerializeToString()
    rewritten = ort_recurrent.rewrite(model)
    assert model.SerializeToString() == before
    reasons = [each.reason or "" for each in ort_recurrent.explain(model)]
    assert not any("could not be analysed" in r for r in reasons), reasons
    ours, theirs = enabled(rewritten), stock(model)
    for feeds in feed_sets:
        assert_close(ours.run(None, feeds), theirs.run(None, feeds), tolerance)
    assert ort_recurrent.rewrite(rewritten) == rewritten
    return ops_in(rewritten)


def lstm_step(g, x, h, c, inputs, hidden, order="ifco", **changes):
    """A spelled-out LSTM cell; ``changes`` swap its parts, to make near misses."""
    gates = g.Add(
        g.Add(
            g.MatMul(x, g.weights(inputs, 4 * hidden)), g.MatMul(h, g.weights(hidden, 4 * hidden))
        ),
        g.weights(4 * hidden),
    )
    i, f, n, o = (
        dict(zip(order, parts, strict=True))[k]
        for parts in [g.Split(gates, axis=-1, outputs=4)]
        for k in "ifco"
    )
    kept = g.Mul(
        getattr(g, changes.get("forget", "Sigmoid"))(f), h if changes.get("keeps_h") else c
    )
    c_next = getattr(g, changes.get("join", "Add"))(kept, g.Mul(g.Sigmoid(i), g.Tanh(n)))
    squashed = g.Tanh(c if changes.get("squashes_old") else c_next)
    return g.Mul(g.Sigmoid(o), g.Neg(squashed) if changes.get("negates") else squashed), c_next


def gru_step(g, x, h, inputs, hidden, after=True, **changes):
    def dense(value, size):
        return g.Gemm(value, g.weights(hidden, size), g.weights(hidden), transB=1)

    z = g.Sigmoid(g.Add(dense(x, inputs), dense(h, hidden)))
    r = getattr(g, changes.get("reset", "Sigmoid"))(g.Add(dense(x, inputs), dense(h, hidden)))
    from_x, from_h = (
        dense(x, inputs),
        g.Mul(r, dense(h, hidden)) if after else dense(g.Mul(r, h), hidden),
    )
    n = g.Tanh(g.Add(g.Mul(r, from_x) if changes.get("resets_x") else from_x, from_h))
    rest = getattr(g, changes.get("complement", "Sub"))(changes.get("one", 1.0), z)
    return g.Add(g.Mul(rest, n), g.Mul(r if changes.get("keeps_by_r") else z, h))
