"""Lift the states of a Loop that only collect results, into concatenated outputs.

Exporters collect in three ways: a sequence that each step appends to, a buffer that ScatterND
writes, and a tensor that a Concat lengthens.
"""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import graph_of
from ort_recurrent.compiler.facts.queries import listed_tensors
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    is_used,
    made_by,
    op_of,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.compiler.graph.symbols import is_older
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.loops.loop_indices import LoopIndices
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.table import RESHAPES

_LIST_READS = ("SequenceAt", "SequenceLength")


def _is_only_measured(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(op_of(node) == "Shape" for node in value.consumers())


class Collectors:
    def __init__(self, recurrence: Recurrence, indices: LoopIndices) -> None:
        self.recurrence, self.indices = recurrence, indices
        self.facts, self.node, self.add = indices.facts, indices.node, indices.add

    def lift(self, state: State) -> bool:
        """Replace the state by ports if it only collects, and return whether it does."""
        return self._lift_sequence(state) or self._lift_buffer(state) or self._lift_concat(state)

    def _only_collects(self, state: State, update: ir.Node, *harmless: ir.Node) -> bool:
        """Return whether the body only updates the collection and takes its shape."""
        pending = [state.inner, update.outputs[0]]
        while pending:
            value = pending.pop()
            if value.is_graph_output() and value is not state.next:
                return False
            for reader in value.consumers():
                if self.facts.source(reader.outputs[0]) is self.facts.source(value):
                    pending.append(reader.outputs[0])
                elif reader is not update and reader not in harmless and op_of(reader) != "Shape":
                    return False
        return list(graph_of(update).outputs).count(state.next) == 1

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
        piece, position = operand(insert, 1), optional_input(insert, 2)
        at_front = position is not None and self.facts(position).scalar == 0
        seeds = listed_tensors(self.facts, state.initial)
        length = self.indices.iteration + len(seeds)
        at_back = position is None or self.facts(position).scalar == length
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
            self._read_from_stack(readers, seeds, piece, at_front)
        for join in joins:
            adds_axis = bool(attribute(join, "new_axis", 0))
            rank = len(args.shape_of(self.facts, piece)) + adds_axis
            axis = args.positive_axis(attribute(join, "axis"), rank)
            port = ConcatenatedOutput(piece, join.outputs[0], axis, at_front, adds_axis)
            pieces = [self.add("Unsqueeze", s, axes=[axis]) if adds_axis else s for s in seeds]
            self._concatenate_after(pieces, port)
        return True

    def _read_from_stack(
        self, readers: list[ir.Node], seeds: list[ir.Value], piece: ir.Value, at_front: bool
    ) -> None:
        """Let what indexes or measures a list afterwards use a concatenated output instead."""
        recurrence, shape = self.recurrence, args.shape_of(self.facts, piece)
        is_steady = all(is_older(size, self.indices.iteration) for size in shape)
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
        self._concatenate_after(pieces, ConcatenatedOutput(piece, stack, reverse=at_front))

    def _concatenate_after(self, pieces: list[ir.Value], port: ConcatenatedOutput) -> None:
        """Add an output whose result starts with these pieces; or ends, going backwards."""
        if pieces and is_used(port.result):
            whole, port.result = port.result, self.recurrence.placeholder(port.inner)
            joined = [port.result, *pieces] if port.reverse else [*pieces, port.result]
            new = self.add("Concat", *joined, axis=port.axis)
            self.recurrence.replacements.append((whole, new))
        self.recurrence.concatenated.append(port)

    def _lift_buffer(self, state: State) -> bool:
        facts, scatter = self.facts, self._update(state, "ScatterND")
        if scatter is None or state.final is None:
            return False
        if attribute(scatter, "reduction", "none") != "none":
            return False
        axis, index, adds_axis = self._written_entry(operand(scatter, 1), state.initial)
        reverse = self.indices.runs_backwards(index, args.shape_of(facts, state.initial)[axis])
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
            self.recurrence.sliced_inputs += [
                SlicedInput(state.initial, read.outputs[0], axis, reverse) for read in entry_reads
            ]
        elif not self.indices.never_repeats(index):
            return False
        if reverse is not None and not self.recurrence.continue_while:
            port = ConcatenatedOutput(operand(scatter, 2), state.final, axis, reverse, adds_axis)
            self.recurrence.concatenated.append(port)
        elif is_used(state.final):
            # Some entries stay as they were, so one ScatterND writes the steps' updates afterwards.
            ports = [
                ConcatenatedOutput(v, self.recurrence.placeholder(v)) for v in operands(scatter)[1:]
            ]
            filled = self.add("ScatterND", state.initial, *(port.result for port in ports))
            self.recurrence.concatenated += ports
            self.recurrence.replacements.append((state.final, filled))
        return True

    def _written_entry(self, indices: ir.Value, buffer: ir.Value) -> tuple[int, Any, bool]:
        """Return the axis and index that a step writes, and whether the updates lack that axis.

        The index is None unless the write is ``y[t]`` or ``y[:, t]``.
        """
        facts = self.facts
        rows, pairs = args.shape_of(facts, buffer)[0], made_by(indices, "Concat")
        if facts(indices).rank in (1, 2):
            return 0, facts(indices).scalar, facts(indices).rank == 1
        if pairs is None or [facts(v).shape for v in pairs.inputs if v] != [(rows, 1, 1)] * 2:
            return 0, None, False
        # Reshapes keep the order of the rows' numbers.
        row = facts.source(operand(pairs))
        while move := made_by(row, *RESHAPES):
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
            return False
        piece = pieces[0 if reverse else 1]
        if not isinstance(args.shape_of(facts, piece)[axis], int):
            raise Declined(f"the pieces of {state.inner.name!r} may differ in size")
        first = [state.initial] if args.shape_of(facts, state.initial)[axis] != 0 else []
        port = ConcatenatedOutput(piece, state.final, axis, reverse, adds_axis=False)
        self._concatenate_after(first, port)
        return True
