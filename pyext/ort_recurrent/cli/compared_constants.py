"""Finding the numbers that a model compares its integer inputs with, such as a sample rate."""

import math

import onnx

from ort_recurrent.graph.model_files import graphs_in

_COMPARISONS = ("Equal", "GreaterOrEqual", "LessOrEqual", "Greater", "Less")
_KEEP_THE_VALUE = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def _numbers(tensor: onnx.TensorProto) -> list[int]:
    """Return the tensor's value if it is one whole number."""
    if math.prod(tensor.dims) != 1 or tensor.data_type == onnx.TensorProto.STRING:
        return []
    value = onnx.numpy_helper.to_array(tensor).item()
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return [int(value)] if is_whole else []


def compared_constants(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Return the constants by input name. They are only values to try, so scopes are ignored."""
    graphs = list(graphs_in(model.graph))
    constants = {tensor.name: _numbers(tensor) for graph in graphs for tensor in graph.initializer}
    origins = {port.name: port.name for port in model.graph.input}
    found: dict[str, list[int]] = {}
    for node in (node for graph in graphs for node in graph.node if node.output):
        if node.op_type == "Constant":
            for attribute in node.attribute:
                if attribute.name == "value":
                    constants[node.output[0]] = _numbers(attribute.t)
                elif attribute.name == "value_int":
                    constants[node.output[0]] = [attribute.i]
        elif node.op_type in _KEEP_THE_VALUE and node.input:
            constants[node.output[0]] = constants.get(node.input[0], [])
            if node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type in _COMPARISONS and len(node.input) == 2:
            for value, other in (node.input, reversed(node.input)):
                if value in origins:
                    found.setdefault(origins[value], []).extend(constants.get(other, []))
    return found
