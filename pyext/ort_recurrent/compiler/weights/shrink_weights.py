"""Store the matrices of a model's layers in a smaller type.

Biases and peepholes stay as they are, and so do float64 nodes, weights that arrive at run time and
matrices that are integers already. A convolution becomes a Linear of its windows, and a product
that ORT would have run becomes a program.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ort_recurrent.base.precision import PrecisionError, WeightType, kept_names, shrink
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.programs import add_program, reissue_program
from ort_recurrent.compiler.editing.report import CompiledLayers
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, describe, label, op_of
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.ops.compiler import compile_nodes
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.control import changing_inner_constants
from ort_recurrent.compiler.program.passes.rewriter import Rewriter, rewrite
from ort_recurrent.compiler.program.passes.window_products import multiply_windows
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction, Register
from ort_recurrent.compiler.weights.weighted_layers import (
    OPERANDS,
    Layer,
    find_layers,
    layers_of_program,
)


def shrink_weights(editor: Editor) -> None:
    """Store the layers as the settings ask. Raises PrecisionError if a weight does not fit."""
    weights = editor.settings.weights
    if weights is None or weights == "float32":
        return
    layers = without_kept(editor, find_layers(editor), kept_names(editor.settings.keep_float))
    store_as(editor, {layer: weights for layer in layers if layer.suits(weights)})


def without_kept(editor: Editor, layers: list[Layer], keep_float: Collection[str]) -> list[Layer]:
    """Return the layers that ``keep_float`` does not name. Raises PrecisionError for a bad name.

    A name is a layer's, a node's, or that of a node whose work one of our ops has taken.
    """

    def names_of(node: ir.Node) -> set[str]:
        return {label(node), *editor.made.get(node, ())}

    names = {layer: {layer.name, *names_of(layer.node)} for layer in layers}
    ours = (names_of(node) for node in all_nodes(editor.model.graph) if node.domain == DOMAIN)
    # Any name that `explain` shows is valid, even if its node has no weights to shrink.
    known = {decision.node for decision in editor.report.decisions}.union(*names.values(), *ours)
    if unknown := sorted(set(keep_float) - known):
        raise PrecisionError(f"keep_float names {unknown[0]!r}, but the layers are {sorted(known)}")
    return [layer for layer in layers if names[layer].isdisjoint(keep_float)]


def store_as(editor: Editor, types: Mapping[Layer, WeightType]) -> None:
    by_node: defaultdict[ir.Node, dict[Layer, WeightType]] = defaultdict(dict)
    for layer, weights in types.items():
        by_node[layer.node][layer] = weights
    # Readers first: the layers' programs name their inputs as they were before any change.
    for node in reversed(list(editor.model.graph.all_nodes())):
        if node not in by_node:
            continue
        layer, weights = next(iter(by_node[node].items()))
        if layer.program:
            with changing_inner_constants(layer.program):
                changed = _shrink_program(layer.program, by_node[node])
            if changed:
                reissue_program(editor, node, layer.program)
        elif layer.is_recurrent:
            _shrink_recurrent(editor, layer, weights)
        else:
            with contextlib.suppress(Declined):
                _take_from_ort(editor, node, weights)


def _smaller(layer: Layer, weights: WeightType) -> dict[str, Array]:
    """Return the new operands. Outside a recurrence, weights that do not fit stay as they are."""
    changes = {}
    for name, matrix in layer.matrices.items():
        if matrix.dtype.name == weights:
            continue
        try:
            changes[name], scales = shrink(matrix, weights, f"{name} of {describe(layer.node)}")
        except PrecisionError:
            if layer.is_recurrent:
                raise
            return {}
        if scales is not None:
            changes[f"{name}_scale"] = scales
    return changes


def _shrink_recurrent(editor: Editor, layer: Layer, weights: WeightType) -> None:
    if changes := _smaller(layer, weights):
        recurrent = RecurrentNode.read(layer.node)
        recurrent.inputs |= changes
        editor.reissue(layer.node, recurrent)


def _shrink_program(program: Program, types: Mapping[Layer, WeightType]) -> bool:
    """Store the layers of a program in their types, and return whether anything changed."""
    changed = False
    convolutions: dict[Instruction, dict[str, Array]] = {}
    for layer, weights in types.items():
        instruction, changes = layer.instruction, _smaller(layer, weights)
        if instruction is None or not changes:
            continue
        changed = True
        if layer.op == "Conv":
            convolutions[instruction] = changes
            continue
        operands = dict(zip(OPERANDS[layer.op], instruction.operands, strict=False))
        operands |= {name: Builder().constant(array) for name, array in changes.items()}
        instruction.operands = [operands.get(name) for name in OPERANDS[layer.op]]

    def as_linear(b: Rewriter, instruction: Instruction) -> Register | None:
        new = convolutions.get(instruction)
        return multiply_windows(b, instruction, new["W"], new.get("W_scale")) if new else None

    if convolutions:
        rewrite(program, as_linear)
    return changed


def _with_bias(editor: Editor, product: ir.Node) -> list[ir.Node]:
    """Return the product, and any Add of a constant that ORT would have fused with it."""
    result = product.outputs[0]
    if len(result.uses()) != 1 or result.is_graph_output():
        return [product]
    ((reader, index),) = result.uses()
    is_sum = op_of(reader) == "Add" and reader.graph is product.graph
    if is_sum and editor.facts.constant(reader.inputs[1 - index]) is not None:
        return [product, reader]
    return [product]


def _take_from_ort(editor: Editor, product: ir.Node, weights: WeightType) -> None:
    nodes = _with_bias(editor, product)
    result = nodes[-1].outputs[0]
    program = compile_nodes(editor.facts, nodes, [result])
    if _shrink_program(program, dict.fromkeys(layers_of_program(product, program), weights)):
        new = add_program(editor, nodes[-1], program, [editor.facts(result).shape])
        editor.replace(result, new.outputs[0])
        editor.succeed(new, product)
        editor.has_compiled_layers = True
        ops = {node.op_type: 1 for node in nodes}
        editor.report.compiled.append(CompiledLayers(label(new), ops))
