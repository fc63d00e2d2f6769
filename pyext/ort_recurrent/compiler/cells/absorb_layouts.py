"""Fold the Transpose, Reshape, Squeeze and Unsqueeze nodes around our ops into their layouts.

A reshape is folded only if symbolic shapes prove that it moves nothing but axes of size one or, on
an output, merges neighbouring axes. H0 and C0 share a layout, as do Ho and Co, so each pair moves
together or not at all.

PyTorch follows a bidirectional node with Transpose(0, 2, 1, 3) and Reshape(0, 0, -1). Those take
Y's layout from "TDNH" to "TNDH" and then "TN(DH)", which the op can write itself.
"""

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.facts.queries import joined_on_features, picks_of, reader_chain
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.nodes import Declined, is_used, made_by, op_of, operand
from ort_recurrent.compiler.graph.recurrent_node import (
    INPUT_LAYOUTS,
    OUTPUT_LAYOUTS,
    RecurrentNode,
)
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.table import RESHAPES

Option = tuple[str, ir.Value]  # a value that the op could read or write, after its layout


def absorb_input_layouts(editor: Editor) -> None:
    for node in editor.made_recurrent_ops():
        _absorb_inputs(editor, node)


def absorb_output_layouts(editor: Editor) -> None:
    for node in editor.made_recurrent_ops():
        _absorb_outputs(editor, node)


def _earlier(facts: Facts, value: ir.Value, layout: str) -> Iterator[Option]:
    """Yield each earlier value that the op could read instead, with its layout."""
    with contextlib.suppress(Declined):
        while True:
            yield layout, value
            node = made_by(value, "Transpose", "Identity", *RESHAPES)
            if node is None:
                return
            axes, earlier = layouts.axes_of(layout), operand(node)
            if op_of(node) == "Transpose":
                order = args.permutation(facts, node)
                if len(order) != len(axes):
                    return
                layout = layouts.layout_of([axes[order.index(i)] for i in range(len(axes))])
            elif op_of(node) != "Identity":
                sizes = layouts.sizes_in(layout, facts(value).shape)
                if not sizes:
                    return
                named = zip(axes, args.shape_of(facts, value), strict=True)
                if any(letter == "1" and size != 1 for letter, size in named):
                    return
                found = layouts.reshaped(layout, sizes, args.shape_of(facts, earlier))
                if found is None or "(" in found:
                    return
                layout = found
            value = earlier


def _later(
    facts: Facts, value: ir.Value, layout: str, sizes: Mapping[str, Int]
) -> Iterator[Option]:
    """Yield each later value that the op could write instead, with its layout."""
    yield layout, value
    with contextlib.suppress(Declined):
        for node, is_only_use in reader_chain(facts, value):
            if op_of(node) == "Transpose":
                axes = layouts.axes_of(layout)
                layout = layouts.layout_of([axes[i] for i in args.permutation(facts, node)])
            elif op_of(node) not in ("Identity", *RESHAPES):
                return
            elif found := layouts.reshaped(layout, sizes, args.shape_of(facts, node.outputs[0])):
                layout = found
            else:
                return
            if is_only_use:
                yield layout, node.outputs[0]


def _directions_joined(facts: Facts, y: ir.Value, layout: str, sizes: Mapping[str, Int]) -> Option:
    """Return the Concat of Y's two directions on their features, if there is one, or else Y."""
    unchanged = layout, y
    results_of_readers = sum(len(node.outputs) for node in y.consumers())
    if results_of_readers != 2 or sizes["D"] != 2 or y.is_graph_output():
        return unchanged
    axes = layouts.axes_of(layout)
    furthest: dict[int, Option] = {}  # by direction
    for node in y.consumers():
        for value, (picked, direction) in picks_of(facts, node).items():
            if picked.source is y and axes[picked.axis] == "D":
                picked_layout = layout.replace("D", "1" if picked.keeps_axis else "")
                furthest[direction] = list(_later(facts, value, picked_layout, sizes))[-1]
    if furthest.keys() != {0, 1}:
        return unchanged
    (forward_layout, forward), (reverse_layout, reverse) = furthest[0], furthest[1]
    joined = joined_on_features([forward, reverse], forward_layout)
    if joined is None or forward_layout != reverse_layout:
        return unchanged
    return forward_layout.replace("H", "(DH)"), joined


def _furthest(options: Mapping[str, list[Option]]) -> tuple[str, dict[str, ir.Value]]:
    """Return the last layout that every tensor can have, and the values that have it."""
    by_layout = {name: dict(choices) for name, choices in options.items()}
    of_first_tensor = [layout for layout, _ in next(iter(options.values()))]
    shared = [text for text in of_first_tensor if all(text in each for each in by_layout.values())]
    return shared[-1], {name: choices[shared[-1]] for name, choices in by_layout.items()}


def _absorb_inputs(editor: Editor, node: ir.Node) -> None:
    recurrent = RecurrentNode.read(node)
    recurrent.attributes["final_state_layout"] = recurrent.layout("final_state")
    for of in dict.fromkeys(INPUT_LAYOUTS.values()):
        options = {
            name: list(_earlier(editor.facts, value, recurrent.layout(of)))
            for name, layout in INPUT_LAYOUTS.items()
            if layout == of and (value := recurrent.value(name)) is not None
        }
        if options:
            layout, values = _furthest(options)
            # A state without D would pass for one direction of two.
            if of != "state" or recurrent.directions == 1 or "D" in layout:
                recurrent.attributes[f"{of}_layout"] = layout
                recurrent.inputs |= values
    if recurrent.inputs != RecurrentNode.read(node).inputs:
        editor.reissue(node, recurrent)


def _absorb_outputs(editor: Editor, node: ir.Node) -> None:
    recurrent, facts = RecurrentNode.read(node), editor.facts
    targets = dict(zip(recurrent.output_names, node.outputs, strict=True))
    if recurrent.directions == 2:
        recurrent.attributes["y_layout"], targets["Y"] = _directions_joined(
            facts, targets["Y"], recurrent.layout("y"), recurrent.output_sizes(facts, "Y")
        )
    for of in dict.fromkeys(OUTPUT_LAYOUTS.values()):
        options = {}
        for name, value in targets.items():
            if OUTPUT_LAYOUTS[name] == of and is_used(value):
                sizes = recurrent.output_sizes(facts, name)
                options[name] = list(_later(facts, value, recurrent.layout(of), sizes))
        if options:
            recurrent.attributes[f"{of}_layout"], values = _furthest(options)
            targets |= values
    if list(targets.values()) != list(node.outputs):
        editor.reissue(node, recurrent, targets)
