"""Lift a counted Loop.

Reads indexed by a counter become sliced inputs. Scan outputs, and carried values that only collect
results (a sequence, a buffer written by ScatterND, a growing Concat), become stacked outputs.

The facts give each index as a * iteration + b. In a loop of T steps over xs of T entries, xs[i] is
a port on xs itself and xs[T - 1 - i] the same backwards. Any other, such as xs[2 * i + 1], is a
port on Gather(xs, Range(1, 2 * T + 1, 2)), which is computed before the loop.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.trip_count import trip_count
from ort_recurrent.editing.editor import Editor, graph_of
from ort_recurrent.graph.fact import INTEGERS
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    is_used,
    made_by,
    op_of,
    operand,
    operands,
    optional_input,
    reads,
)
from ort_recurrent.graph.symbols import (
    Expr,
    Int,
    Quotient,
    as_linear,
    is_older,
    is_size,
    ordered_terms,
)
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.table import RESHAPES
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State


def lift_loop(editor: Editor, node: ir.Node) -> Recurrence:
    return _Lifter(editor, node).recurrence


class _Lifter:
    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.facts, self.node = editor.facts, node
        self.add = functools.partial(editor.add, node)
        if node not in self.facts.loops:
            raise Declined("it is not a valid Loop")
        self.loop, self.steps = self.facts.loops[node], trip_count(self.facts, node)
        body: ir.Graph = attribute(node, "body")
        self.recurrence = recurrence = Recurrence(editor, node, list(body))
        recurrence.takes_a_step = is_size(self.steps - 1)
        carried = body.inputs[2:]
        recurrence.mark_varying(
            [body.inputs[0], *(v for v in carried if v not in self.facts.carried_from)]
        )

        self.ranges: dict[tuple[Int, Int, int], ir.Value] = {}
        self.counted = [body.inputs[0], *self.loop.counters, *(v for n in body for v in n.outputs)]
        for i, inner in enumerate(carried):
            self._lift_carried(
                State(operand(node, i + 2), inner, body.outputs[i + 1], node.outputs[i])
            )
        for inner, result in zip(
            body.outputs[1 + len(carried) :], node.outputs[len(carried) :], strict=True
        ):
            recurrence.stacked.append(Stacked(inner, result))
        for inner_node in body:
            self._lift_read(inner_node)
        self._lift_counters()

    def _integer(self, value: Int) -> ir.Value | np.ndarray[Any, Any]:
        """Return an outer int64 scalar with a symbolic value."""
        if isinstance(value, int):
            return np.array(value, np.int64)
        terms = []
        for symbols, number in ordered_terms(value):
            factors = [self._symbol(symbol) for symbol in symbols]
            if number != 1 or not factors:
                factors.append(np.array(number, np.int64))
            terms.append(functools.reduce(functools.partial(self.add, "Mul"), factors))
        total: ir.Value = functools.reduce(functools.partial(self.add, "Add"), terms)
        return total

    def _symbol(self, symbol: int | Quotient) -> Any:
        wanted = Expr(frozenset({((symbol,), 1)}))
        for value in reads(self.node):
            fact = self.facts(value)
            if fact.dtype in INTEGERS and fact.scalar == wanted:
                scalar = self.recurrence.editor.as_scalar(self.node, value) if fact.rank else value
                is_wide = fact.dtype == ir.DataType.INT64
                return scalar if is_wide else self.add("Cast", scalar, to=int(ir.DataType.INT64))
            if fact.shape is not None and wanted in fact.shape:
                return self.add(
                    "Gather", self.add("Shape", value), np.array(fact.shape.index(wanted), np.int64)
                )
        raise Declined("its count of steps cannot be computed before it runs")

    def _progression(self, index: Any) -> tuple[int, Int] | None:
        """Return (a, b) if the index is a * iteration + b."""
        linear = as_linear(index, self.loop.iteration) if isinstance(index, Expr) else None
        return linear if linear and linear[0] and is_older(linear[1], self.loop.iteration) else None

    def _indices(self, slope: int, first: Int) -> ir.Value:
        bounds = first, first + slope * self.steps, slope
        if bounds not in self.ranges:
            # ORT turns a Gather straight from a Range into a Slice, which treats indices that are
            # negative or out of range differently. The Reshape keeps them apart.
            indices = self.add("Range", *map(self._integer, bounds))
            self.ranges[bounds] = self.add("Reshape", indices, np.array([-1], np.int64))
        return self.ranges[bounds]

    def _runs_backwards(self, index: Any, size: Int) -> bool | None:
        """Return whether the index runs backwards, if it visits each of ``size`` entries once."""
        progression = self._progression(index)
        if progression is None or size != self.steps:
            return None
        slope, first = progression
        if slope == 1 and first in (0, -size):
            return False
        if slope == -1 and first in (size - 1, -1):
            return True
        return None

    def _lift_read(self, node: ir.Node) -> None:
        """Make a sliced input of a node that reads one entry, chosen by the step's number."""
        facts, op, recurrence = self.facts, op_of(node), self.recurrence
        if op not in ("Gather", "SequenceAt", "Slice") or operand(node) in recurrence.varying:
            return
        data, inner = operand(node), node.outputs[0]
        if inner not in recurrence.varying or facts(inner).symbolic is not None:
            return
        if op == "SequenceAt":
            data, axis, keeps_axis = args.unbound_tensor(facts, facts.source(data))
            index = facts(operand(node, 1)).scalar
        elif op == "Gather":
            axis, indices = args.axis_of(facts, node), facts(operand(node, 1))
            index = indices.scalar if indices.rank in (0, 1) else None
            keeps_axis = indices.rank == 1
        else:
            (axis, index, _, _), *others = args.slices(facts, node)
            if others or args.shape_of(facts, inner)[axis] != 1:
                return
            keeps_axis = True
        progression = self._progression(index)
        if progression is None:
            return
        outer = recurrence.outside(data)
        reverse = self._runs_backwards(index, args.shape_of(facts, data)[axis])
        if reverse is None:
            # This also fails, as the loop would, if the steps run past the end.
            outer = self.add("Gather", outer, self._indices(*progression), axis=axis)
        recurrence.slices.append(Sliced(outer, inner, axis, bool(reverse), keeps_axis))

    def _lift_counters(self) -> None:
        """A counter that is used as data is read from a Range, as is the count if nothing is."""
        recurrence = self.recurrence
        reached = {port.inner for port in recurrence.slices}
        candidates = [
            (value, progression)
            for value in self.counted
            if self.facts(value).dtype in INTEGERS
            and self.facts(value).rank in (0, 1)
            and value not in reached
            and (progression := self._progression(self.facts(value).scalar))
        ]
        ports = [
            Sliced(value, value, keeps_axis=self.facts(value).rank == 1) for value, _ in candidates
        ]
        recurrence.slices += ports
        recurrence.prune()
        for port, (_, (slope, first)) in zip(ports, candidates, strict=True):
            if any(port is kept for kept in recurrence.slices):
                port.outer = self._indices(slope, first)

    def _lift_carried(self, state: State) -> None:
        recurrence, final = self.recurrence, state.final
        assert final is not None
        if state.inner in self.facts.carried_from:
            recurrence.replacements.append((final, state.initial))
        elif state.inner in self.loop.counters:
            if is_used(final):
                recurrence.replacements.append((final, self._final_count(state)))
        elif not (
            self._lift_sequence(state) or self._lift_buffer(state) or self._lift_concat(state)
        ):
            recurrence.states.append(state)

    def _final_count(self, state: State) -> ir.Value:
        steps = self._integer(self.steps)
        if not is_size(self.steps):
            zero = np.array(0, np.int64)
            steps = self.add("Size", self.add("Range", zero, steps, zero + 1))
        total = self.add("Mul", steps, np.array(self.loop.counters[state.inner][1], np.int64))
        return self.add(
            "Add",
            state.initial,
            self.add("Cast", total, to=int(self.facts(state.initial).dtype or 0)),
        )

    def _only_collects(self, state: State, update: ir.Node, *harmless: ir.Node) -> bool:
        """Return whether the body only updates the collection and takes its shape."""
        pending, others = [state.inner, update.outputs[0]], []
        while pending:
            value = pending.pop()
            if value.is_graph_output() and value is not state.next:
                return False
            for reader in value.consumers():
                if self.facts.source(reader.outputs[0]) is self.facts.source(value):
                    pending.append(reader.outputs[0])
                elif reader is not update and reader not in harmless and op_of(reader) != "Shape":
                    others.append(reader)
        return not others and list(graph_of(update).outputs).count(state.next) == 1

    def _update(self, state: State, op: str) -> ir.Node | None:
        """Return the ``op`` node, if any, that makes the state's next value from its last."""
        update = made_by(self.facts.source(state.next), op)
        if update is None or state.inner not in map(self.facts.source, operands(update)):
            return None
        return update

    def _lift_sequence(self, state: State) -> bool:
        insert = self._update(state, "SequenceInsert")
        if insert is None or state.final is None:
            return False
        position = optional_input(insert, 2)
        at_front = position is not None and self.facts(position).scalar == 0
        at_back = position is None or self.facts(position).scalar == self.loop.iteration
        starts_empty = made_by(self.facts.source(state.initial), "SequenceEmpty") is not None
        if not starts_empty or not (at_front or at_back):
            raise Declined(
                "it collects results in a sequence that does not start empty and grow at one end"
            )
        joins = state.final.consumers()
        if (
            not self._only_collects(state, insert)
            or state.final.is_graph_output()
            or any(
                op_of(join) != "ConcatFromSequence" or join.graph is not self.node.graph
                for join in joins
            )
        ):
            raise Declined("its sequence of results is used for more than ConcatFromSequence")
        for join in joins:
            adds_axis = bool(attribute(join, "new_axis", 0))
            axis = args.positive_axis(
                attribute(join, "axis"),
                len(args.shape_of(self.facts, operand(insert, 1))) + adds_axis,
            )
            self.recurrence.stacked.append(
                Stacked(operand(insert, 1), join.outputs[0], axis, at_front, adds_axis)
            )
        return True

    def _lift_buffer(self, state: State) -> bool:
        facts, scatter = self.facts, self._update(state, "ScatterND")
        if (
            scatter is None
            or state.final is None
            or attribute(scatter, "reduction", "none") != "none"
        ):
            return False
        axis, index, adds_axis = self._written_entry(operand(scatter, 1), state.initial)
        reverse = self._runs_backwards(index, args.shape_of(facts, state.initial)[axis])
        # Until a step writes its entry, that entry is still the first buffer's.
        entry_reads = [
            reader
            for reader in self.recurrence.nodes
            if op_of(reader) == "Gather"
            and facts.source(operand(reader)) is state.inner
            and args.axis_of(facts, reader) == axis
            and facts(operand(reader, 1)).rank == 0
            and facts(operand(reader, 1)).scalar == index
        ]
        if reverse is None or not self._only_collects(state, scatter, *entry_reads):
            raise Declined("it is not known to write each entry of its buffer once, in order")
        self.recurrence.slices += [
            Sliced(state.initial, read.outputs[0], axis, reverse) for read in entry_reads
        ]
        updates = operand(scatter, 2)
        self.recurrence.stacked.append(Stacked(updates, state.final, axis, reverse, adds_axis))
        return True

    def _written_entry(self, indices: ir.Value, buffer: ir.Value) -> tuple[int, Any, bool]:
        """Return the axis and the index of ``y[t]`` or ``y[:, t]``, and whether the updates lack
        that axis. For any other indices, the index is None."""
        facts = self.facts
        rows, pairs = args.shape_of(facts, buffer)[0], made_by(indices, "Concat")
        if facts(indices).rank in (1, 2):
            return 0, facts(indices).scalar, facts(indices).rank == 1
        if pairs is None or [facts(v).shape for v in pairs.inputs if v] != [(rows, 1, 1)] * 2:
            return 0, None, False
        # Reshapes keep the order of the rows' numbers.
        row = facts.source(operand(pairs))
        while (move := row.producer()) and op_of(move) in RESHAPES:
            row = facts.source(operand(move))
        counts = made_by(row, "Range")
        is_every_row = counts is not None and args.count_of_range(facts, counts) == rows
        is_column = is_every_row and args.axis_of(facts, pairs) == 2
        return (1, facts(operand(pairs, 1)).uniform, False) if is_column else (0, None, False)

    def _lift_concat(self, state: State) -> bool:
        facts, recurrence, concat = self.facts, self.recurrence, self._update(state, "Concat")
        if concat is None or state.final is None:
            return False
        pieces, axis = operands(concat), args.axis_of(facts, concat)
        reverse = facts.source(pieces[0]) is not state.inner
        if len(pieces) != 2 or not self._only_collects(state, concat) or pieces[0] is pieces[1]:
            raise Declined(f"its state {state.inner.name!r} grows with each step")
        piece, result = pieces[0 if reverse else 1], state.final
        if not isinstance(args.shape_of(facts, piece)[axis], int):
            raise Declined(f"the pieces of {state.inner.name!r} may differ in size")
        if args.shape_of(facts, state.initial)[axis] != 0 and is_used(result):
            result = recurrence.placeholder(piece)
            joined = [result, state.initial] if reverse else [state.initial, result]
            recurrence.replacements.append((state.final, self.add("Concat", *joined, axis=axis)))
        recurrence.stacked.append(Stacked(piece, result, axis, reverse, adds_axis=False))
        return True
