"""Find the axes of a model's inputs that may be time."""

import onnx_ir as ir

from ort_recurrent.base.signatures import QUANTIZED_LSTM
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import Declined, describe, op_of
from ort_recurrent.compiler.graph.symbols import Expr, Int
from ort_recurrent.compiler.loops.node_ports import ports_of
from ort_recurrent.compiler.ops.axes import Kept
from ort_recurrent.compiler.ops.record import Trait, has_trait
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.streaming.follow_chunks import blaming

InputAxis = tuple[int, int]  # the input's index, and its axis


def step_counts(editor: Editor) -> dict[ir.Node, Int]:
    """Return the number of steps of each recurrence in the main graph."""
    counts = {}
    for node in list(editor.model.graph):
        with blaming(node):
            if op_of(node) == QUANTIZED_LSTM:
                raise Declined(
                    "it takes one scale from all steps of a call, so chunks would round "
                    "differently; with weights='int8' each step has its own"
                )
            ports = ports_of(editor, node)
            if ports is not None and ports.sliced_inputs:
                if ports.steps is None:
                    name = ports.sliced_inputs[0].value.name
                    raise Declined(f"the rank of {name!r} is not known")
                counts[node] = ports.steps
            elif is_program(node):
                raise Declined("its layers are compiled already; start from the original model")
    return counts


def candidates_for_time(editor: Editor, counts: dict[ir.Node, Int]) -> list[list[InputAxis]]:
    """Return the free axes that recurrences step along, and then those that lead to their steps.

    With no recurrence of a free length, they are those that kernels move along, or else all.
    """
    graph, facts = editor.model.graph, editor.facts
    axes: dict[Int, InputAxis] = {}
    named: dict[str, InputAxis] = {}  # axes of one name count as one
    for index, value in enumerate(graph.inputs):
        for axis, size in enumerate(facts(value).shape or ()):
            if isinstance(size, Expr):
                name = getattr(value.shape and value.shape[axis], "value", None)
                is_shared = name and list(value.shape or ()).count(ir.SymbolicDim(name)) == 1
                place = index, axis
                axes[size] = named.setdefault(str(name), place) if is_shared else place
    direct = list(dict.fromkeys(axes[size] for size in counts.values() if size in axes))
    sliding = [n for n in graph if not has_trait(n, Trait.PADS) and not has_trait(n, Trait.CUTS)]
    sizes: list[Int] = [count for count in counts.values() if isinstance(count, Expr)]
    sizes = sizes or [new for n in sliding for _, new in _windowed_sizes(facts, n)]
    earlier = sorted({axes[size] for size in sizes_behind(editor, sizes) if size in axes})
    if earlier:
        return [direct, [axis for axis in earlier if axis not in direct]]
    free = [(node, steps) for node, steps in counts.items() if isinstance(steps, Expr)]
    if not free:
        return [] if counts else [sorted(set(axes.values()))]
    node, steps = free[0]
    sized = (each for each in graph if any(steps in (facts(v).shape or ()) for v in each.outputs))
    source = next(sized, None)
    reason = f"; {describe(source)} changes their number" if source else ""
    raise Declined(
        f"the steps of {describe(node)} are not those of a free axis of an input{reason}"
    )


def fixed_axes(editor: Editor) -> list[dict[int, int]]:
    """Return each fixed axis of an input, by index, and then with others' of the same size."""
    inputs = enumerate(editor.model.graph.inputs)
    shapes = {i: editor.facts(v).shape or () for i, v in inputs if not v.is_initializer()}
    alone, together = [], []
    for index, shape in shapes.items():
        for axis, size in enumerate(shape):
            if isinstance(size, int) and size > 1:
                alone.append({index: axis})
                alike = {i: each.index(size) for i, each in shapes.items() if each.count(size) == 1}
                together.append(alike | {index: axis})
    return [each for i, each in enumerate(alone + together) if each not in (alone + together)[:i]]


def sizes_behind(editor: Editor, sizes: list[Int]) -> set[Expr]:
    """Return the symbols in the sizes, and those that nodes such as convolutions made them from."""
    facts = editor.facts
    found = {root for size in sizes for root in facts.roots(size)}
    for node in reversed(editor.model.graph):
        for old, new in _windowed_sizes(facts, node):
            if not found.isdisjoint(facts.roots(new)):
                found |= facts.roots(old)
    return found


def _windowed_sizes(facts: Facts, node: ir.Node) -> list[tuple[Int, Int]]:
    """Return the size before and after the node, for each axis that it may have a window on."""
    record = record_of(facts, node)
    try:
        axes = record.window_axes()
        pairs = zip(record.input_shape(), record.result_shape(), strict=False) if axes else []
    except Declined:
        return []
    return [pair for axis, pair in enumerate(pairs) if axis in axes]


def has_window_on_one_entry(facts: Facts, node: ir.Node) -> bool:
    """Return whether a window lies on an axis of size one, which may be time."""
    record = record_of(facts, node)
    if has_trait(node, Trait.CUTS) or not node.outputs or record.result.load:
        return False
    uses = {axis: record.axes(0)[axis] for axis in record.window_axes()}
    return any(
        record.input_shape()[a] == 1 and not isinstance(use, Kept) for a, use in uses.items()
    )
