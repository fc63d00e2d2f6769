"""Fold the Transpose, Reshape, Squeeze and Unsqueeze nodes around our ops into their layouts.

A reshape is folded only if symbolic shapes prove that it moves nothing but axes of size one or, on
an output, merges neighbouring axes. H0 and C0 share a layout, as do Ho and Co, so each pair moves
together or not at all.
"""

import contextlib
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.picks import picks_of
from ort_recurrent.analysis.readers import joined_on_features, reader_chain
from ort_recurrent.analysis.shapes import RESHAPES
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph import layouts
from ort_recurrent.graph.nodes import Declined, is_used, made_by, op_of, operand
from ort_recurrent.graph.recurrent_node import (
    INPUT_LAYOUTS,
    OUTPUT_LAYOUTS,
    RecurrentNode,
)
from ort_recurrent.graph.symbols import Int

Option = tuple[str, ir.Value]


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
                fits = sizes and all(
                    d == 1 for a, d in zip(axes, facts(value).shape or (), strict=True) if a == "1"
                )
                found = (
                    layouts.reshaped(layout, sizes, args.shape_of(facts, earlier)) if fits else None
                )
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
        for node, is_all in reader_chain(facts, value):
            if op_of(node) == "Transpose":
                axes = layouts.axes_of(layout)
                layout = layouts.layout_of([axes[i] for i in args.permutation(facts, node)])
            elif op_of(node) not in ("Identity", *RESHAPES):
                return
            elif found := layouts.reshaped(layout, sizes, args.shape_of(facts, node.outputs[0])):
                layout = found
            else:
                return
            if is_all:
                yield layout, node.outputs[0]


def _directions_joined(facts: Facts, y: ir.Value, layout: str, sizes: Mapping[str, Int]) -> Option:
    """Look past each direction being picked out of Y and the two joined on their features."""
    axes, ends = layouts.axes_of(layout), {}
    for node in y.consumers():
        for value, (picked, index) in picks_of(facts, node).items():
            if picked.source is y and axes[picked.axis] == "D":
                own = layout.replace("D", "1" if picked.keeps_axis else "")
                ends[index] = list(_later(facts, value, own, sizes))[-1]
    picks = sum(len(node.outputs) for node in y.consumers())
    if (
        ends.keys() != {0, 1}
        or picks != 2
        or sizes["D"] != 2
        or y.is_graph_output()
        or ends[0][0] != ends[1][0]
    ):
        return layout, y
    joined = joined_on_features([ends[0][1], ends[1][1]], ends[0][0])
    return (layout, y) if joined is None else (ends[0][0].replace("H", "(DH)"), joined)


def _furthest(options: Mapping[str, list[Option]]) -> tuple[str, dict[str, ir.Value]]:
    """Return the last layout that every tensor can have, and the values that have it."""
    by_layout = {name: dict(own) for name, own in options.items()}
    first = next(iter(options.values()))
    layout = next(
        text for text, _ in reversed(first) if all(text in own for own in by_layout.values())
    )
    return layout, {name: own[layout] for name, own in by_layout.items()}


def _absorb_inputs(editor: Editor, node: ir.Node) -> None:
    own = RecurrentNode.read(node)
    own.attributes["final_state_layout"] = own.layout("final_state")
    for of in dict.fromkeys(INPUT_LAYOUTS.values()):
        options = {
            name: list(_earlier(editor.facts, value, own.layout(of)))
            for name, layout in INPUT_LAYOUTS.items()
            if layout == of and (value := own.value(name)) is not None
        }
        if options:
            layout, values = _furthest(options)
            # A state without D would pass for one direction of two.
            if of != "state" or own.directions == 1 or "D" in layout:
                own.attributes[f"{of}_layout"] = layout
                own.inputs |= values
    if own.inputs != RecurrentNode.read(node).inputs:
        editor.reissue(node, own)


def _absorb_outputs(editor: Editor, node: ir.Node) -> None:
    own = RecurrentNode.read(node)
    targets = dict(zip(own.output_names, node.outputs, strict=True))
    if own.directions == 2:
        sizes = own.output_sizes(editor.facts, "Y")
        own.attributes["y_layout"], targets["Y"] = _directions_joined(
            editor.facts, targets["Y"], own.layout("y"), sizes
        )
    for of in dict.fromkeys(OUTPUT_LAYOUTS.values()):
        options = {
            name: list(
                _later(editor.facts, value, own.layout(of), own.output_sizes(editor.facts, name))
            )
            for name, value in targets.items()
            if OUTPUT_LAYOUTS[name] == of and is_used(value)
        }
        if options:
            own.attributes[f"{of}_layout"], values = _furthest(options)
            targets |= values
    if list(targets.values()) != list(node.outputs):
        editor.reissue(node, own, targets)
