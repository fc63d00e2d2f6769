"""Makes a case of one step of a recurrence: as a per-frame model, a Loop or a Scan."""

from dataclasses import dataclass

import numpy as np
import onnx

from graphs import Graph
from random_graphs.case import STEPPED, Case


@dataclass
class Position:
    """Where a Loop's step is, for steps that look at other entries or count."""

    index: str
    length: str
    sequence: str


def finished(dice, g, outputs, opset):
    """Return the model with the named outputs. Their types are declared, and maybe their shapes."""
    model = g.model(*outputs.values(), opset=opset)
    nodes = model.graph.node[-len(outputs) :]
    for name, node, port in zip(outputs, nodes, model.graph.output, strict=True):
        node.output[0] = port.name = name
    inferred = onnx.shape_inference.infer_shapes(model)
    if dice.chance(0.5):
        return inferred
    for port, typed in zip(model.graph.output, inferred.graph.output, strict=True):
        port.type.tensor_type.elem_type = typed.type.tensor_type.elem_type
    return model


def add_loop(g, step, count, states, stacked, types):
    """`Graph.loop`, for a graph that may have several."""
    results = g.loop(step, count, states, stacked, types=types)
    g.nodes[-1].name = results[0]
    return results


def recurrence(dice, step, entries, states, *, outputs=1, variants=({},), opset=17, **settings):
    """Return a case that runs ``step(g, position, *entries, *states)``.

    It returns the new states and then ``outputs`` values. ``position`` is None but in a Loop that
    is not streamed. ``entries(**variant)`` returns one step's arrays, and ``states`` holds the
    first ones. An axis on which the variants differ is free.
    """
    form = dice.pick("frame", "frame", "Loop", "Loop", "Loop", "Scan")
    if form == "frame":
        transform = dice.pick(*STEPPED)
    else:
        transform = dice.pick(*STEPPED, *["rewrite"] * 4, *["make_streamable"] * 2)

    g, samples = Graph(), [entries(**variant) for variant in variants]
    inputs = []
    for i, arrays in enumerate(zip(*samples, strict=True)):
        sizes = zip(*(array.shape for array in arrays), strict=True)
        shape = [s[0] if len(set(s)) == 1 else f"size{axis}" for axis, s in enumerate(sizes)]
        inputs.append(g.input(f"x{i}", arrays[0], shape if form == "frame" else ["time", *shape]))
    initial = {f"state{i}": value for i, value in enumerate(states)}
    if form != "frame" and dice.chance(0.5):
        initial = {}
    starts = [g.input(name, value, list(value.shape)) for name, value in initial.items()] or states

    if form == "frame":
        results = step(g, None, *inputs, *starts)
    elif form == "Scan":
        results = _scan(g, step, inputs, starts, states, outputs)
    else:
        results = _loop(g, step, inputs, starts, states, outputs, transform != "make_streamable")
    stacked = [f"y{i}" for i in range(outputs)]
    names = [f"state{i}_out" for i in range(len(states))] + stacked
    model = finished(dice, g, dict(zip(names, results, strict=True)), opset)

    def feeds(variant, length):
        if form == "frame":
            return dict(zip(inputs, entries(**variant), strict=True))
        columns = zip(*(entries(**variant) for _ in range(max(length, 1))), strict=True)
        return {name: np.stack(c)[:length] for name, c in zip(inputs, columns, strict=True)}

    if form == "frame":
        clips = [[feeds(variant, None) for _ in range(5)] for variant in variants]
    else:
        lengths = [dice.number(4, 12), 1, 2, 3]
        runs = [(variants[i % len(variants)], lengths[i % 4]) for i in range(max(len(variants), 4))]
        runs += [(variants[0], 0)] * (form == "Loop" and transform != "make_streamable")
        count = 1 if transform == "make_streamable" else 2
        clips = [[feeds(*run) for _ in range(count)] for run in runs]
    time_axes = dict.fromkeys(inputs + stacked, 0)
    return Case(model, transform, clips, initial, time_axes=time_axes, **settings)


def _scan(g, step, inputs, starts, states, outputs):
    b = Graph()
    carried = [b.parameter(state.dtype) for state in states]
    entries = [b.parameter(g.feeds[name].dtype) for name in inputs]
    body = b.body(*step(b, None, *entries, *carried))
    count = len(states) + outputs
    return g.Scan(*starts, *inputs, body=body, num_scan_inputs=len(inputs), outputs=count)


def _loop(g, step, inputs, starts, states, outputs, tells_position):
    length = g.length(inputs[0])

    def body(b, i, *carried):
        position = Position(i, length, inputs[0]) if tells_position else None
        return True, *step(b, position, *(b.Gather(name, i) for name in inputs), *carried)

    return add_loop(g, body, length, starts, outputs, [state.dtype for state in states])
