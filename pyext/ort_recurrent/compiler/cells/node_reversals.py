"""Turn reversals before and after a sequence op into its direction.

That is right if both reverse whole rows and the op has no lengths, or if both are ReverseSequence
with the op's own lengths. With other lengths the padded steps run too, so the reversals stay.
A whole reversal before the op alone becomes its direction and `reverse_y`.
"""

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.facts.queries import reader_chain, reversal_of
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import INTEGERS
from ort_recurrent.compiler.graph.nodes import is_used, made_by, operand
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode


def fold_node_reversals(editor: Editor) -> None:
    for node in editor.made_recurrent_ops():
        _fold(editor, node)


def _uncast(facts: Facts, lengths: ir.Value) -> ir.Value | tuple[int, ...]:
    """Return the lengths from before any Cast: ReverseSequence takes int64, and an LSTM int32."""
    if (constant := facts.constant(lengths)) is not None:
        return tuple(constant.reshape(-1).tolist())
    lengths = facts.source(lengths)
    while (cast := made_by(lengths, "Cast")) and facts(operand(cast)).dtype in INTEGERS:
        lengths = facts.source(operand(cast))
    return lengths


def _reverses(facts: Facts, node: ir.Node | None, layout: str, lengths: ir.Value | None) -> bool:
    reversal = reversal_of(facts, node)
    if node is None or reversal is None:
        return False
    axes = layouts.axes_of(layout)
    if facts(operand(node)).rank != len(axes) or axes[reversal.axis] != "T":
        return False
    if lengths is None or reversal.lengths is None:
        return lengths is reversal.lengths
    has_same_lengths = _uncast(facts, lengths) == _uncast(facts, reversal.lengths)
    return axes[1 - reversal.axis] == "N" and has_same_lengths


def _fold(editor: Editor, node: ir.Node) -> None:
    recurrent, facts = RecurrentNode.read(node), editor.facts
    x, lengths = recurrent.value("X"), recurrent.value("lengths")
    is_one_way = recurrent.form == "Sequence" and recurrent.directions == 1
    if not is_one_way or "mask" in recurrent.inputs or x is None:
        return
    before = x.producer()
    after, is_only_use = next(reader_chain(facts, node.outputs[0]), (None, False))
    if before is None or not _reverses(facts, before, recurrent.layout("x"), lengths):
        return
    targets = dict(zip(recurrent.output_names, node.outputs, strict=True))
    if after and is_only_use and _reverses(facts, after, recurrent.layout("y"), lengths):
        targets["Y"] = after.outputs[0]
    elif is_used(targets["Y"]) and lengths is not None:
        return
    elif is_used(targets["Y"]):
        recurrent.attributes["reverse_y"] = 1 - recurrent.attributes.get("reverse_y", 0)
    recurrent.inputs["X"] = operand(before)
    recurrent.attributes["direction"] = "forward" if recurrent.direction == "reverse" else "reverse"
    editor.reissue(node, recurrent, targets)
