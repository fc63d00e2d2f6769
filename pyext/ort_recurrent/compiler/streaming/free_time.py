"""Free an axis of time that was exported with a fixed size, and the sizes that were baked from it.

Each new size is the old number at the old length, so the model is unchanged there. Whether it
means anything at other lengths is for `ChunkProof` to show.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.fact import Fact, Shape
from ort_recurrent.compiler.graph.geometry import INT32_MAX, slice_indices, with_size
from ort_recurrent.compiler.graph.nodes import Declined, op_of, operand, operands
from ort_recurrent.compiler.graph.symbols import (
    Expr,
    Int,
    exact_quotient,
    product,
    sizes_in,
    substituted,
)
from ort_recurrent.compiler.loops.node_ports import axes_of_steps, ports_of
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.slicing import Slice
from ort_recurrent.compiler.ops.table import record_of
from ort_recurrent.compiler.program.decoding import is_program

_TIME = "time"


def free_time(editor: Editor, axes: Mapping[int, int], steps: Expr) -> None:
    """Give the size ``steps`` to a fixed axis of some inputs, which are named by their index."""
    _Freeing(editor, steps).run(axes)


def _declare_free(editor: Editor, axes: Mapping[int, int], steps: Expr) -> None:
    inputs = editor.model.graph.inputs
    names = {getattr(dim, "value", None) for value in inputs for dim in value.shape or ()}
    name = _TIME
    while name in names:
        name += "_"
    for index, axis in axes.items():
        value = inputs[index]
        assert value.shape is not None
        value.shape = ir.Shape([*value.shape[:axis], name, *value.shape[axis + 1 :]])
        editor.facts.share_size(value, axis, steps)


class _Freeing:
    def __init__(self, editor: Editor, steps: Expr) -> None:
        self.editor, self.facts, self.steps = editor, editor.facts, steps
        self.graph = editor.model.graph
        values = [*self.graph.inputs, *(value for node in self.graph for value in node.outputs)]
        self.fixed = {value: self.facts(value).shape for value in values}
        # For the size of an axis that holds time and more: the entries before time, and its length.
        self.merged: dict[Int, tuple[Int, Int]] = {}
        sizes = (size for shape in self.fixed.values() for size in shape or ())
        self.old_sizes = {symbol for size in sizes for symbol in sizes_in(size)}

    def run(self, axes: Mapping[int, int]) -> None:
        _declare_free(self.editor, axes, self.steps)
        for node in list(self.graph):
            with contextlib.suppress(Declined):  # the proof will give the reason
                self._free(node)
            self.facts.add_node(node)
            if is_program(node):
                self._follow_program(node)
            for value in node.outputs:
                self._free_declared(value)
        self.editor.note_change()
        self.editor.refresh()

    def _time_axes(self, value: ir.Value) -> list[int]:
        """Return the axes whose sizes have symbols that they did not have before."""
        shape, roots = self.facts(value).shape or (), self.facts.roots
        fixed = self.fixed.get(value) or ()
        sizes = zip(shape, fixed, strict=False)
        return [axis for axis, (size, old) in enumerate(sizes) if roots(size) - roots(old)]

    def _fixed_shape(self, value: ir.Value) -> Shape:
        if (shape := self.fixed.get(value)) is None:
            raise args.UnknownRank(value)
        return shape

    def _free(self, node: ir.Node) -> None:
        if isinstance(record_of(self.facts, node), Elementwise):
            self._cut_masks(node)
        axes = self._time_axes(operand(node)) if node.inputs else []
        if op_of(node) == "Expand":
            self._free_expand(node, axes)
        elif len(axes) == 1:
            rules = {"Reshape": self._free_reshape, "Slice": self._free_cut}
            rules["Gather"] = self._free_last_index
            if rule := rules.get(op_of(node)):
                rule(node, axes[0])

    def _length(self, node: ir.Node, value: ir.Value, axis: int) -> ir.Value:
        return self.editor.add(node, "Gather", self.editor.add(node, "Shape", value), _list(axis))

    def _set_entry(self, node: ir.Node, place: int, entry: ir.Value | int) -> None:
        """Replace one of the sizes that the node's second input lists."""
        add, sizes = self.editor.add, operand(node, 1)
        before = add(node, "Slice", sizes, starts=[0], ends=[place], axes=[0])
        after = add(node, "Slice", sizes, starts=[place + 1], ends=[INT32_MAX], axes=[0])
        middle = _list(entry) if isinstance(entry, int) else entry
        node.replace_input_with(1, add(node, "Concat", before, middle, after, axis=0))

    def _free_expand(self, node: ir.Node, axes: list[int]) -> None:
        listed, rank = self.facts(operand(node, 1)).size or 0, len(self._fixed_shape(operand(node)))
        for place in (axis - rank + listed for axis in axes):
            if place >= 0:
                self._set_entry(node, place, 1)

    def _free_reshape(self, node: ir.Node, axis: int) -> None:
        data, result = operand(node), node.outputs[0]
        source, target = self._fixed_shape(data), self._fixed_shape(result)
        size = args.shape_of(self.facts, data)[axis]
        found = next(self._places_of_time(source, axis, size, target), None)
        if found is None:
            return
        place, before, length = found
        self.facts.add_node(node)
        if self._time_axes(result) != [place]:
            self._set_entry(node, place, self._scaled(node, axis, source[axis], target[place]))
            self.facts.add_node(node)
        if target[place] != length:
            self.merged[args.shape_of(self.facts, result)[place]] = before, length

    def _places_of_time(
        self, source: Shape, axis: int, size: Int, target: Shape
    ) -> Iterator[tuple[int, Int, Int]]:
        """Yield where time may go in a reshape: its axis, the entries before it, its length."""
        ways: list[tuple[Int, Int]] = [(1, source[axis])]
        if size in self.merged:
            ways = [self.merged[size]]
        elif (steps := exact_quotient(source[axis], others := self._beside_time(size))) is not None:
            ways += [(1, steps), (others, steps)]  # a recurrent op has merged it with its rows
        for (within, length), place in itertools.product(ways, reversed(range(len(target)))):
            before = exact_quotient(product(source[:axis]) * within, product(target[:place]))
            if before is not None and exact_quotient(target[place], before * length) is not None:
                yield place, before, length

    def _beside_time(self, size: Int) -> Int:
        """Return what a size is a multiple of, apart from the length."""
        return substituted(size, dict.fromkeys(sizes_in(size) - self.old_sizes, 1)) or 1

    def _scaled(self, node: ir.Node, axis: int, old: Int, new: Int) -> ir.Value | int:
        """Return the size that is to the data's on ``axis`` as ``new`` was to ``old``."""
        if not isinstance(old, int) or not isinstance(new, int):
            return -1
        add, common = self.editor.add, math.gcd(old, new)
        size = add(node, "Div", self._length(node, operand(node), axis), _list(old // common))
        return add(node, "Mul", size, _list(new // common))

    def _free_cut(self, node: ir.Node, axis: int) -> None:
        """Count a Slice's start from the front and its end from the back, unless it is the last."""
        length = self._fixed_shape(operand(node))[axis]
        cuts = args.slices(self.facts, node)
        fixed = [
            (along, start, end, step)
            for along, start, end, step in cuts
            if isinstance(start, int) and isinstance(end, int)
        ]
        own = next((cut for cut in fixed if cut[0] == axis), None)
        if own is None or len(fixed) < len(cuts) or not isinstance(length, int) or own[3] < 1:
            return
        taken = slice_indices(length, *own[1:])
        start = -1 if list(taken) == [length - 1] else taken.start
        if len(taken) == 1 and start != -1:
            return  # one frame of a block is no sequence
        fixed[fixed.index(own)] = axis, start, min(taken.stop - length, 0) or INT32_MAX, own[3]
        Slice(self.facts, node).set_cuts(fixed, functools.partial(self.editor.as_value, node))

    def _free_last_index(self, node: ir.Node, axis: int) -> None:
        index, length = self.facts(operand(node, 1)), self._fixed_shape(operand(node))[axis]
        is_last = index.constant is not None and index.scalar == length - 1
        if is_last and args.axis_of(self.facts, node) == axis:
            last = np.full_like(index.constant, -1)
            node.replace_input_with(1, self.editor.as_value(node, last))

    def _cut_masks(self, node: ir.Node) -> None:
        """Cut a constant for every pair of steps to the length, as an export for any would."""
        pairs = [value for value in operands(node) if len(self._time_axes(value)) == 2]
        for index, value in enumerate(node.inputs if pairs else ()):
            fact = self.facts(value) if value else Fact()
            square = self._fixed_shape(pairs[0])[-2:]
            if fact.load and fact.shape and fact.shape[-2:] == square:
                length = self._length(node, pairs[0], -1)
                ends = self.editor.add(node, "Concat", length, length, axis=0)
                cut = self.editor.add(node, "Slice", value, _list(0, 0), ends, _list(-2, -1))
                node.replace_input_with(index, cut)
                self.facts.set(cut, Fact(fact.dtype, args.shape_of(self.facts, pairs[0])))

    def _follow_program(self, node: ir.Node) -> None:
        """Give a loop's outputs its new number of steps. Their facts are from when it was made."""
        ports = ports_of(self.editor, node)
        if ports is None or not isinstance(ports.steps, Expr):
            return
        for value, axis in axes_of_steps(self.editor, node).items():
            shape = with_size(args.shape_of(self.facts, value), axis, ports.steps)
            self.facts.set(value, Fact(self.facts(value).dtype, shape))

    def _free_declared(self, value: ir.Value) -> None:
        shape = self.facts(value).shape
        if value.shape is None:
            return
        if shape is None or len(shape) != len(value.shape) or not value.is_graph_output():
            value.shape = None
            return
        sizes = zip(value.shape, shape, strict=True)
        value.shape = ir.Shape([d if s == d or not isinstance(d, int) else None for d, s in sizes])


def _list(*numbers: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.array(numbers, np.int64)
