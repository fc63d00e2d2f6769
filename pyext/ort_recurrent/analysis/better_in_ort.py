"""The rule for what stays with ORT although a program could take it: what ORT does as well.

It goes by sizes, and a free size never counts as small.
"""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.nodes import attribute, made_by, op_of, operand, operands, subgraphs
from ort_recurrent.graph.recurrent_node import is_recurrent
from ort_recurrent.ops.products import MOST_QUANTIZED_WEIGHTS, is_large_when_quantized
from ort_recurrent.program.instructions import LEVELS

# With no more multiplications than this, a node costs ORT little besides calling it.
_FEW_MULTIPLICATIONS = 1 << 22
# From this many channels in and out, ORT's blocked image kernels run near the processor's peak.
_IMAGE_CHANNELS = 32
# An inverse STFT: ORT needs one matrix product for it, where we have few channels to fill vectors.
_LONG_STRIDE = 8
_FEW_CHANNELS = 4
# ORT fuses a product with its bias, so fewer nodes than this leave a program nothing to gain.
_FEWEST_NODES = 3
# ORT copies or transposes the operands of these before it multiplies them.
_WORTH_IT_ALONE = ("Conv", "Einsum")

# These cost ORT no copy, but a program that has nothing else to do must make one.
_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")


def better_in_ort(
    facts: Facts, nodes: Sequence[ir.Node], runs_per_frame: bool
) -> dict[ir.Node, str]:
    """Return the reason for each of a graph's nodes that ORT should keep."""
    reasons = {}
    images = []
    takes_quantized = runs_per_frame and not any(_needs_integer_kernel(facts, n) for n in nodes)
    for node in nodes:
        if _is_large_image_convolution(facts, node):
            reasons[node] = "it is a large image convolution, which ORT does as well"
            images.append(node)
        elif _is_large_synthesis(facts, node):
            reasons[node] = "it has a long stride and few output channels, which ORT does as well"
        elif not takes_quantized and _is_quantized(facts, node):
            reasons[node] = "ORT fuses it with the quantized nodes around it"
        elif any(better_in_ort(facts, list(branch), runs_per_frame) for branch in subgraphs(node)):
            reasons[node] = "a branch has work that ORT does as well"
    for node in _image_layers_around(facts, images, set(nodes)):
        reasons.setdefault(node, "ORT fuses it with the image convolutions around it")
    return reasons


def is_worth_a_program(nodes: Sequence[ir.Node], runs_per_frame: bool) -> bool:
    """In a frame every node costs a call. Over a sequence, only those that do work count."""
    if runs_per_frame:
        # Only as one program can a cell and its layer run for many frames or callers at once.
        is_cell_and_layer = any(map(is_recurrent, nodes)) and any(
            op_of(node) in ("Gemm", "MatMul", "Conv") for node in nodes
        )
        return len(nodes) >= _FEWEST_NODES or is_cell_and_layer or any(map(subgraphs, nodes))
    working = [node for node in nodes if op_of(node) not in _VIEWS]
    return len(working) >= _FEWEST_NODES or any(op_of(node) in _WORTH_IT_ALONE for node in working)


def has_few_weights(facts: Facts, nodes: Iterable[ir.Node]) -> bool:
    """A table that is only looked into does not count."""
    constants = {
        facts.source(value)
        for node in nodes
        if op_of(node) != "Gather" and not all(facts(result).load for result in node.outputs)
        for value in operands(node)
        if facts(value).load
    }
    return sum(facts(value).size or 0 for value in constants) <= _FEW_MULTIPLICATIONS


def _weights_shape(facts: Facts, node: ir.Node) -> list[int] | None:
    """Return the shape of a convolution's weights, if it is fixed and has a kernel."""
    shape = facts(operand(node, 1)).shape or ()
    sizes = [size for size in shape if isinstance(size, int)]
    return sizes if len(sizes) == len(shape) > 2 else None


def _is_small(facts: Facts, value: ir.Value, multiplications_each: int) -> bool:
    size = facts(value).size
    return size is not None and size * multiplications_each <= _FEW_MULTIPLICATIONS


def _is_large_image_convolution(facts: Facts, node: ir.Node) -> bool:
    shape = _weights_shape(facts, node) if op_of(node) == "Conv" else None
    if shape is None:
        return False
    all_outputs, inputs, *kernel = shape
    outputs = all_outputs // max(attribute(node, "group", 1), 1)
    is_image_kernel = len(kernel) == 2 and math.prod(kernel) > 1
    if not is_image_kernel or min(inputs, outputs) < _IMAGE_CHANNELS:
        return False
    return not _is_small(facts, node.outputs[0], inputs * math.prod(kernel))


def _is_large_synthesis(facts: Facts, node: ir.Node) -> bool:
    shape = _weights_shape(facts, node) if op_of(node) == "ConvTranspose" else None
    if shape is None:
        return False
    _, outputs_of_group, *kernel = shape
    outputs = outputs_of_group * attribute(node, "group", 1)
    if outputs > _FEW_CHANNELS or math.prod(attribute(node, "strides", ())) < _LONG_STRIDE:
        return False
    return not _is_small(facts, operand(node), outputs_of_group * math.prod(kernel))


def _needs_integer_kernel(facts: Facts, node: ir.Node) -> bool:
    """Return whether the node is a convolution on integers, or reads many quantized weights."""
    for value in operands(node):
        if facts(value).dtype not in LEVELS and not made_by(value, "DequantizeLinear"):
            continue
        if (facts(value).size or 0) > MOST_QUANTIZED_WEIGHTS:
            return True
        is_matrix = op_of(node) in _PRODUCTS and facts(value).load
        if is_matrix and is_large_when_quantized(facts, node, value):
            return True
    return op_of(node) in ("ConvInteger", "QLinearConv")


def _is_quantized(facts: Facts, node: ir.Node) -> bool:
    """Return whether ORT may turn the node, with its neighbours, into one kernel on integers."""
    if any(facts(value).dtype in LEVELS for value in (*operands(node), *node.outputs)):
        return True
    if any(made_by(value, "DequantizeLinear", "DynamicQuantizeLinear") for value in node.inputs):
        return True
    return _ends_integer_product(node, ("Cast", "Mul", "Add"))


def _ends_integer_product(node: ir.Node | None, chain: Sequence[str]) -> bool:
    """An integer product is cast, scaled and given its bias, in that order."""
    if node is None or op_of(node) not in chain:
        return op_of(node) in _INTEGER_PRODUCTS
    earlier = chain[: chain.index(op_of(node))]
    return any(_ends_integer_product(value.producer(), earlier) for value in operands(node))


def _image_layers_around(facts: Facts, seeds: list[ir.Node], nodes: set[ir.Node]) -> set[ir.Node]:
    """ORT keeps images in a blocked layout from layer to layer, which a program would interrupt."""

    def keeps_an_image(node: ir.Node) -> bool:
        if node not in nodes or op_of(node) in ("Transpose", "Reshape") or not operands(node):
            return False
        takes_one = any(facts(value).rank == 4 for value in operands(node))
        return takes_one and facts(node.outputs[0]).rank == 4

    found, pending = set(seeds), list(seeds)
    while pending:
        node = pending.pop()
        for neighbour in (*node.predecessors(), *node.successors()):
            if neighbour not in found and keeps_an_image(neighbour):
                found.add(neighbour)
                pending.append(neighbour)
    return found
