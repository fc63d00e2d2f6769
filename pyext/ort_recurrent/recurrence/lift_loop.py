"""Lift a Loop.

Reads indexed by a counter become sliced inputs. Scan outputs, and carried values that only collect
results (a sequence, a buffer written by ScatterND, a growing Concat), become stacked outputs.

The facts give each index as a * iteration + b. In a loop of T steps over xs of T entries, xs[i] is
a port on xs itself and xs[T - 1 - i] the same backwards. Any other, such as xs[2 * i + 1], is a
port on Gather(xs, Range(1, 2 * T + 1, 2)), which is computed before the loop.

That would do work for steps that an exit skips, and take memory for steps that nothing bounds. Such
loops carry their counters as states, and the body does those other reads itself.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.lists import listed_tensors
from ort_recurrent.analysis.trip_count import Steps, counted_steps, is_bounded, tests_first_step
from ort_recurrent.editing.editor import Editor, graph_of
from ort_recurrent.graph.fact import INTEGERS, Array
from ort_recurrent.graph.nodes import (
    Declined,
    all_nodes,
    attribute,
    is_used,
    made_by,
    nodes_in_loops,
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
    sizes_in,
)
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.table import RESHAPES
from ort_recurrent.ops.wrapping import cannot_wrap
from ort_recurrent.program.operations.moves import END
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State

_LIST_READS = ("SequenceAt", "SequenceLength")


def lift_loop(editor: Editor, node: ir.Node) -> Recurrence:
    if node not in editor.facts.loops:
        raise Declined("it is not a valid Loop")
    with contextlib.suppress(Declined):
        return _Lifter(editor, node, counted_steps(editor.facts, node)).recurrence
    return _Lifter(editor, node, None).recurrence


def _is_only_measured(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(op_of(node) == "Shape" for node in value.consumers())


class _Read(NamedTuple):
    port: Sliced
    progression: tuple[int, Int]
    visits_all: bool  # each entry once, if no exit cuts that short


class _Lifter:
    def __init__(self, editor: Editor, node: ir.Node, counted: Steps | None) -> None:
        """Without ``counted``, the loop's own trip count and conditions are used as they are."""
        self.facts, self.node = editor.facts, node
        self.add = functools.partial(editor.add, node)
        self.loop, self.steps = self.facts.loops[node], counted.most if counted else None
        body: ir.Graph = attribute(node, "body")
        self.recurrence = recurrence = Recurrence(editor, node, list(body))
        recurrence.takes_a_step = counted is not None and is_size(counted.most - 1)
        may_end_early = counted is None or counted.may_end_early
        if may_end_early and self.facts(body.outputs[0]).scalar is not True:
            recurrence.goes_on = body.outputs[0]
        carried = body.inputs[2:]
        recurrence.mark_varying(
            [body.inputs[0], *(v for v in carried if v not in self.facts.carried_from)]
        )
        reads_in_order = [read for inner in body if (read := self._read_in_order(inner))]
        has_bound = bool(reads_in_order) or is_bounded(self.facts, node)
        self.plans_ahead = has_bound and not may_end_early and not self._count_varies()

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
        for read in reads_in_order:
            self._lift_read(read)
        self._lift_first_step_tests(body)
        if self.plans_ahead:
            self._lift_counters()
        else:
            self._carry_step_number(body)
            recurrence.prune()
        if not recurrence.slices:
            recurrence.count = self._count()
        recurrence.is_bounded = bool(recurrence.slices) or self._is_bounded(reads_in_order)

    def _is_bounded(self, reads_in_order: list[_Read]) -> bool:
        """A read that is needed fails when the steps run past its tensor's end."""
        kept = set(self.recurrence.nodes)
        is_read = any(read.port.inner.producer() in kept for read in reads_in_order)
        return is_read or is_bounded(self.facts, self.node)

    def _count(self) -> ir.Value:
        """Return the most steps that the loop may take."""
        editor, given, entry = self.recurrence.editor, *self.node.inputs[:2]
        count: ir.Value | Array = np.array(END, np.int64)
        if self.steps is not None:
            count = self._integer(self.steps)
        else:
            if given is not None:
                count = self._scalar(given)
            if entry is not None and self.facts(entry).scalar is not True:
                count = self.add("Where", self._scalar(entry), count, np.array(0, np.int64))
        return count if isinstance(count, ir.Value) else editor.constant(graph_of(self.node), count)

    def _scalar(self, value: ir.Value) -> ir.Value:
        editor = self.recurrence.editor
        return value if self.facts(value).rank == 0 else editor.as_scalar(self.node, value)

    def _carry_step_number(self, body: ir.Graph) -> None:
        recurrence, number = self.recurrence, body.inputs[0]
        if not is_used(number) or not recurrence.nodes:
            return
        editor, zero = recurrence.editor, np.zeros([1] * (self.facts(number).rank or 0), np.int64)
        increment = editor.add_node(recurrence.nodes[0], "Add", [number, np.array(1, np.int64)])
        recurrence.nodes.insert(0, increment)
        recurrence.varying.update(increment.outputs)
        first = editor.constant(graph_of(self.node), zero)
        recurrence.states.append(State(first, number, increment.outputs[0], None))

    def _lift_first_step_tests(self, body: ir.Graph) -> None:
        """The first step gets a plan of its own, which streams and some inner loops cannot."""
        editor = self.recurrence.editor
        conditions = [operand(node) for node in all_nodes(body) if op_of(node) == "If"]
        tests = {
            condition: first
            for condition in conditions
            if (first := tests_first_step(self.facts, self.node, condition)) is not None
        }
        if tests and not editor.settings.for_streaming and not self._is_inner_loop():
            self.recurrence.first_step_tests = tests

    def _count_varies(self) -> bool:
        """Return whether an outer loop's program would not know the count when it is planned."""
        numbers = [loop.iteration for loop in self.facts.loops.values()]
        steps = 0 if self.steps is None else self.steps
        is_data = any(not is_size(symbol) or symbol in numbers for symbol in sizes_in(steps))
        return is_data and self._is_inner_loop()

    def _is_inner_loop(self) -> bool:
        return self.node in nodes_in_loops(self.recurrence.editor.model.graph)

    def _integer(self, value: Int) -> ir.Value | Array:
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
                scalar = self._scalar(value)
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
        assert self.steps is not None
        bounds = first, first + slope * self.steps, slope
        if bounds not in self.ranges:
            # ORT turns a Gather straight from a Range into a Slice, which treats indices that are
            # negative or out of range differently. The Reshape keeps them apart.
            indices = self.add("Range", *map(self._integer, bounds))
            self.ranges[bounds] = self.add("Reshape", indices, np.array([-1], np.int64))
        return self.ranges[bounds]

    def _wrapping_count(self, slope: int, first: Int, dtype: ir.DataType | None) -> ir.Value:
        """Return a counter's value in each step. A Range cannot go past the end of its type."""
        offsets = self._indices(slope, 0)
        return self.add("Cast", self.add("Add", offsets, self._integer(first)), to=int(dtype or 0))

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

    def _read_in_order(self, node: ir.Node) -> _Read | None:
        """Recognise a node that reads one entry, chosen by the step's number."""
        facts, op, recurrence = self.facts, op_of(node), self.recurrence
        if op not in ("Gather", "SequenceAt", "Slice") or operand(node) in recurrence.varying:
            return None
        data, inner = operand(node), node.outputs[0]
        if (
            inner not in recurrence.varying
            or facts(inner).symbolic is not None
            or not is_used(inner)
        ):
            return None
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
                return None
            keeps_axis = True
        progression = self._progression(index)
        if progression is None:
            return None
        reverse = self._runs_backwards(index, args.shape_of(facts, data)[axis])
        port = Sliced(data, inner, axis, bool(reverse), keeps_axis)
        return _Read(port, progression, visits_all=reverse is not None)

    def _lift_read(self, read: _Read) -> None:
        port = read.port
        if not read.visits_all and not self.plans_ahead:
            return
        port.outer = self.recurrence.outside(port.outer)
        if not read.visits_all:
            # This also fails, as the loop would, if the steps run past the end.
            indices = self._indices(*read.progression)
            port.outer = self.add("Gather", port.outer, indices, axis=port.axis)
        self.recurrence.slices.append(port)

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
                fact = self.facts(port.inner)
                if cannot_wrap(fact.scalar, fact.dtype):
                    port.outer = self._indices(slope, first)
                else:
                    port.outer = self._wrapping_count(slope, first, fact.dtype)

    def _lift_carried(self, state: State) -> None:
        recurrence, final = self.recurrence, state.final
        assert final is not None
        if state.inner in self.facts.carried_from:
            recurrence.replacements.append((final, state.initial))
        elif state.inner in self.loop.counters and self.plans_ahead:
            if is_used(final):
                recurrence.replacements.append((final, self._final_count(state)))
        elif not (
            self._lift_sequence(state) or self._lift_buffer(state) or self._lift_concat(state)
        ):
            recurrence.states.append(state)

    def _final_count(self, state: State) -> ir.Value:
        assert self.steps is not None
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
        seeds = listed_tensors(self.facts, state.initial)
        at_back = position is None or self.facts(position).scalar == self.loop.iteration + len(
            seeds
        )
        if not at_front and not at_back:
            raise Declined("it collects results in a sequence that does not grow at one end")
        readers = [n for n in state.final.consumers() if op_of(n) in _LIST_READS]
        joins = [node for node in state.final.consumers() if node not in readers]
        if not self._only_collects(state, insert):
            raise Declined("its steps read its sequence of results, and not just the last entry")
        if state.final.is_graph_output() or any(
            op_of(join) != "ConcatFromSequence" or join.graph is not self.node.graph
            for join in joins
        ):
            raise Declined("its sequence of results is used for more than joining or indexing")
        if readers:
            self._read_from_stack(readers, seeds, operand(insert, 1), at_front)
        for join in joins:
            adds_axis = bool(attribute(join, "new_axis", 0))
            axis = args.positive_axis(
                attribute(join, "axis"),
                len(args.shape_of(self.facts, operand(insert, 1))) + adds_axis,
            )
            port = Stacked(operand(insert, 1), join.outputs[0], axis, at_front, adds_axis)
            pieces = [self.add("Unsqueeze", s, axes=[axis]) if adds_axis else s for s in seeds]
            self._stack_after(pieces, port)
        return True

    def _read_from_stack(
        self, readers: list[ir.Node], seeds: list[ir.Value], piece: ir.Value, at_front: bool
    ) -> None:
        """Let what indexes or measures a list afterwards use a stacked output instead."""
        recurrence, shape = self.recurrence, args.shape_of(self.facts, piece)
        is_steady = all(is_older(size, self.loop.iteration) for size in shape)
        if not is_steady or any(self.facts(seed).shape != shape for seed in seeds):
            raise Declined("the tensors in its sequence of results may differ in shape")
        stack = recurrence.placeholder(piece)
        for reader in readers:
            add = functools.partial(recurrence.editor.add, reader)
            if op_of(reader) == "SequenceLength":
                new = add("Gather", add("Shape", stack), np.array(0, np.int64))
            else:
                index = operand(reader, 1)
                if self.facts(index).rank != 0:
                    index = recurrence.editor.as_scalar(reader, index)
                new = add("Gather", stack, index)
            recurrence.replacements.append((reader.outputs[0], new))
        pieces = [self.add("Unsqueeze", seed, axes=[0]) for seed in seeds]
        self._stack_after(pieces, Stacked(piece, stack, reverse=at_front))

    def _stack_after(self, pieces: list[ir.Value], port: Stacked) -> None:
        """Add a stacked output whose result starts with these pieces; or ends, going backwards."""
        if pieces and is_used(port.result):
            whole, port.result = port.result, self.recurrence.placeholder(port.inner)
            joined = [port.result, *pieces] if port.reverse else [*pieces, port.result]
            self.recurrence.replacements.append(
                (whole, self.add("Concat", *joined, axis=port.axis))
            )
        self.recurrence.stacked.append(port)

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
        if reverse is None:
            # Exporters take the shape of the update from the entry, which needs no port.
            entry_reads = [read for read in entry_reads if _is_only_measured(read.outputs[0])]
        if not self._only_collects(state, scatter, *entry_reads):
            return False
        if reverse is not None:
            self.recurrence.slices += [
                Sliced(state.initial, read.outputs[0], axis, reverse) for read in entry_reads
            ]
        elif not self._never_repeats(index):
            return False
        if reverse is not None and not self.recurrence.goes_on:
            updates = operand(scatter, 2)
            self.recurrence.stacked.append(Stacked(updates, state.final, axis, reverse, adds_axis))
        elif is_used(state.final):
            # Some entries stay as they were, so one ScatterND writes the steps' updates afterwards.
            ports = [Stacked(v, self.recurrence.placeholder(v)) for v in operands(scatter)[1:]]
            filled = self.add("ScatterND", state.initial, *(port.result for port in ports))
            self.recurrence.stacked += ports
            self.recurrence.replacements.append((state.final, filled))
        return True

    def _never_repeats(self, index: Any) -> bool:
        """An index that changes its sign may come to the same entry twice."""
        progression = self._progression(index)
        if progression is None:
            return False
        slope, first = progression
        last = None if self.steps is None else first + slope * (self.steps - 1)
        return is_size(first) if slope > 0 else is_size(-first - 1) or is_size(last)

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
        facts, concat = self.facts, self._update(state, "Concat")
        if concat is None or state.final is None:
            return False
        pieces, axis = operands(concat), args.axis_of(facts, concat)
        reverse = facts.source(pieces[0]) is not state.inner
        if len(pieces) != 2 or not self._only_collects(state, concat) or pieces[0] is pieces[1]:
            raise Declined(f"its state {state.inner.name!r} grows with each step")
        piece = pieces[0 if reverse else 1]
        if not isinstance(args.shape_of(facts, piece)[axis], int):
            raise Declined(f"the pieces of {state.inner.name!r} may differ in size")
        first = [state.initial] if args.shape_of(facts, state.initial)[axis] != 0 else []
        self._stack_after(first, Stacked(piece, state.final, axis, reverse, adds_axis=False))
        return True
