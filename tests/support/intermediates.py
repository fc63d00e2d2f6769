"""Every value that stock ORT computes in a model, those in branches and loop bodies too.

ORT does not show what happens in a subgraph, so each is run again as a model of its own.
"""

import re

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper, numpy_helper

from helpers import declare, options
from node_cases import PLAIN_TYPES

STEPS_SHOWN = 3


class TensorList(list):
    """An ONNX sequence, which has a type even if it is empty."""

    element_type = None


def _declare(name, data, with_shape):
    if isinstance(data, TensorList):
        return helper.make_tensor_sequence_value_info(name, data.element_type, None)
    # ORT's Concat passes over an empty operand of any shape, but its shape inference does not.
    shape = data.shape if data.size else [None] * data.ndim
    return declare(name, data.dtype, shape if with_shape else None)


def _element_type(output):
    """Return the type of the elements of a session's output, or None if NumPy cannot hold it."""
    match = re.fullmatch(r"(?:seq\()?tensor\((\w+)\)+", output.type)
    element = match and onnx.TensorProto.DataType.Value(match[1].upper())
    return element if element and helper.tensor_dtype_to_np_dtype(element) in PLAIN_TYPES else None


class Tracer:
    """Calls ``visit(values, context)`` for each run of a graph, with the data of its values.

    What that returns is the context of the graphs inside.
    """

    def __init__(self, model, visit):
        self.model, self.visit = model, visit

    def trace(self, graph, inputs, outer, context):
        """Return the graph's outputs. ``inputs`` and ``outer`` map values to their data."""
        values = {value: value.const_value.numpy() for value in graph.initializers.values()}
        values |= inputs
        read = {value for node in graph.all_nodes() for value in node.inputs}
        values |= self._run(graph, values | {v: outer[v] for v in outer if v in read})
        context = self.visit(values, context)
        scope = outer | values
        for node in graph:
            follow = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
            if follow and all(value in scope for value in node.inputs if value):
                follow(node, [scope.get(value) for value in node.inputs], scope, context)
        return [scope.get(value) for value in graph.outputs]

    def _run(self, graph, given):
        made = {value.name: value for node in graph for value in node.outputs if value.name}
        if not made:
            return {}
        constants = [v for v in given if v.is_initializer() and not v.is_graph_input()]
        feeds = {value.name: data for value, data in given.items() if value not in constants}
        # ORT refuses a Scan whose shapes it cannot infer. Elsewhere they could hide a kernel's own.
        with_shapes = any(node.op_type == "Scan" for node in graph.all_nodes())
        session = self._session(graph, feeds, constants, made, with_shapes)
        types = {o.name: _element_type(o) for o in session.get_outputs() if _element_type(o)}
        results = {}
        for name, data in zip(types, session.run(list(types), feeds), strict=True):
            if isinstance(data, list):
                data = TensorList(data)
                data.element_type = types[name]
            results[made[name]] = data
        return results

    def _session(self, graph, feeds, constants, outputs, with_shapes):
        proto = helper.make_graph(
            [ir.serde.serialize_node(node) for node in graph],
            "exposed",
            [_declare(name, data, with_shapes) for name, data in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(v.const_value.numpy(), v.name) for v in constants],
        )
        opsets = [helper.make_opsetid(*each) for each in self.model.opset_imports.items()]
        model = helper.make_model(proto, opset_imports=opsets, ir_version=10)
        settings = options()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return ort.InferenceSession(model.SerializeToString(), settings)

    def _step(self, node, inputs, scope, context):
        body = node.attributes["body"].value
        return self.trace(body, dict(zip(body.inputs, inputs, strict=True)), scope, context)

    def _branch(self, node, inputs, scope, context):
        taken = "then_branch" if inputs[0].item() else "else_branch"
        self.trace(node.attributes[taken].value, {}, scope, context)

    def _loop(self, node, inputs, scope, context):
        count, going, *states = inputs
        # ORT passes these two with the rank that the body declares.
        number_shape, going_shape = (
            (1,) if value.shape else () for value in node.attributes["body"].value.inputs[:2]
        )
        for step in range(STEPS_SHOWN if count is None else min(STEPS_SHOWN, count.item())):
            if going is not None and not going.item():
                return
            header = [np.full(number_shape, step, np.int64), np.ones(going_shape, bool)]
            going, *results = self._step(node, header + states, scope, context)
            states = results[: len(states)]

    def _scan(self, node, inputs, scope, context):
        if self.model.opset_imports[""] < 9:
            return  # it has a batch axis, and nothing is proved about it
        count = node.attributes["num_scan_inputs"].value
        states, sequences = inputs[:-count], []
        axes = node.attributes.get_ints("scan_input_axes", [0] * count)
        directions = node.attributes.get_ints("scan_input_directions", [0] * count)
        for data, axis, is_reversed in zip(inputs[-count:], axes, directions, strict=True):
            steps = np.moveaxis(data, axis, 0)
            sequences.append(steps[::-1] if is_reversed else steps)
        for step in range(min(STEPS_SHOWN, len(sequences[0]))):
            entries = [np.array(sequence[step], order="C") for sequence in sequences]
            states = self._step(node, states + entries, scope, context)[: len(states)]
