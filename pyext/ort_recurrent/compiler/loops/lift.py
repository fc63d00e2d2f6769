"""Lift a Loop or a Scan to a `Recurrence`. A Scan states its ports; a Loop's must be found.

Reads indexed by a counter become sliced inputs. Scan outputs become concatenated outputs, and so do
the states that only collect results: see collectors.py.

The facts give each index as a * iteration + b. In a loop of T steps over xs of T entries, xs[i] is
a port on xs itself and xs[T - 1 - i] the same backwards. Any other, such as xs[2 * i + 1], is a
port on Gather(xs, Range(1, 2 * T + 1, 2)), which is computed before the loop.

That would do work for steps that an exit skips, and take memory for steps that nothing bounds. Such
loops carry their counters as states, and the body does those other reads itself.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.trip_count import (
    Steps,
    counted_steps,
    is_bounded,
    tests_first_step,
)
from ort_recurrent.compiler.graph.fact import INTEGERS, Array
from ort_recurrent.compiler.graph.geometry import END
from ort_recurrent.compiler.graph.loop_node import LoopNode, State
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    attribute,
    is_used,
    nodes_in_loops,
    op_of,
    operand,
    operands,
)
from ort_recurrent.compiler.graph.symbols import Int, is_size, sizes_in
from ort_recurrent.compiler.loops.collectors import Collectors
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.loops.loop_indices import LoopIndices
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.wrapping import cannot_wrap


def lift(editor: Editor, node: ir.Node) -> Recurrence:
    """Lift the loop, adding the nodes that its ports need. `ports_of` looks without adding any."""
    if op_of(node) != "Loop":
        return _lift_scan(editor, node)
    if node not in editor.facts.loops:
        raise Declined("it is not a valid Loop")
    with contextlib.suppress(Declined):
        return _LoopLifter(editor, node, counted_steps(editor.facts, node)).recurrence
    return _LoopLifter(editor, node, None).recurrence


def _lift_scan(editor: Editor, node: ir.Node) -> Recurrence:
    facts = editor.facts
    if facts.opset < 9:
        raise Declined("before opset 9, Scan has a batch axis of its own")
    body: ir.Graph = attribute(node, "body")
    inputs = operands(node)
    state_count = len(inputs) - attribute(node, "num_scan_inputs")
    recurrence = Recurrence(editor, node, list(body))
    recurrence.mark_varying([value for value in body.inputs if value not in facts.carried_from])

    for i in range(state_count):
        if body.inputs[i] in facts.carried_from:  # the body hands it on unchanged
            recurrence.replacements.append((node.outputs[i], inputs[i]))
        else:
            state = State(inputs[i], body.inputs[i], body.outputs[i], node.outputs[i])
            recurrence.states.append(state)

    for i in range(state_count, len(inputs)):
        axis, reverse = _walk(node, "input", i - state_count)
        axis = args.positive_axis(axis, len(args.shape_of(facts, inputs[i])))
        recurrence.sliced_inputs.append(SlicedInput(inputs[i], body.inputs[i], axis, reverse))
    first = recurrence.sliced_inputs[0]
    steps = args.shape_of(facts, first.outer)[first.axis]
    recurrence.takes_a_step = is_size(steps - 1)

    for i in range(state_count, len(node.outputs)):
        axis, reverse = _walk(node, "output", i - state_count)
        if axis < 0:
            axis = args.positive_axis(axis, len(args.shape_of(facts, node.outputs[i])))
        port = ConcatenatedOutput(body.outputs[i], node.outputs[i], axis, reverse)
        recurrence.concatenated.append(port)
    recurrence.prune()
    return recurrence


def _walk(scan: ir.Node, side: str, index: int) -> tuple[int, bool]:
    """Return the axis of one scanned input or output, and whether it is walked backwards."""
    axes = attribute(scan, f"scan_{side}_axes")
    directions = attribute(scan, f"scan_{side}_directions")
    direction = directions[index] if directions else 0
    if direction not in (0, 1):
        raise Declined("it is not valid: a direction must be 0 or 1")
    return axes[index] if axes else 0, direction == 1


class _Read(NamedTuple):
    port: SlicedInput
    progression: tuple[int, Int]
    visits_all: bool  # each entry once, if no exit cuts that short


class _LoopLifter:
    """Fills in `recurrence`. Without ``counted``, the loop's own count and conditions are used."""

    def __init__(self, editor: Editor, node: ir.Node, counted: Steps | None) -> None:
        self.editor, self.facts, self.node, self.loop = editor, editor.facts, node, LoopNode(node)
        self.steps = counted.most if counted else None
        self.indices = LoopIndices(editor, node, self.steps)
        loop, body = self.loop, self.loop.body
        self.recurrence = recurrence = Recurrence(editor, node, list(body))
        recurrence.takes_a_step = counted is not None and is_size(counted.most - 1)
        may_end_early = counted is None or counted.may_end_early
        if may_end_early and self.facts(loop.continue_while).scalar is not True:
            recurrence.continue_while = loop.continue_while
        varying = [s.inner for s in loop.states() if s.inner not in self.facts.carried_from]
        recurrence.mark_varying([loop.iteration, *varying])
        reads_in_order = [read for inner in body if (read := self._read_in_order(inner))]
        has_bound = bool(reads_in_order) or is_bounded(self.facts, node)
        self.plans_ahead = has_bound and not may_end_early and not self._count_varies()

        self.counted = [loop.iteration, *self.indices.counters]
        self.counted += [value for inner in body for value in inner.outputs]
        for state in loop.states():
            self._lift_state(state)
        recurrence.concatenated += [ConcatenatedOutput(*pair) for pair in loop.scan_outputs()]
        for read in reads_in_order:
            self._lift_read(read)
        self._lift_first_step_tests(body)
        if self.plans_ahead:
            self._lift_counters()
        else:
            self._carry_step_number()
            recurrence.prune()
        if not recurrence.sliced_inputs:
            recurrence.step_count = self._count()
        recurrence.is_bounded = bool(recurrence.sliced_inputs) or self._is_bounded(reads_in_order)

    def _is_bounded(self, reads_in_order: list[_Read]) -> bool:
        """Return whether the steps are bounded, as by a read that would fail past its end."""
        kept = set(self.recurrence.nodes)
        is_read = any(read.port.inner.producer() in kept for read in reads_in_order)
        return is_read or is_bounded(self.facts, self.node)

    def _count(self) -> ir.Value:
        """Return the most steps that the loop may take."""
        given, entry = self.loop.trip_count, self.loop.condition
        count: ir.Value | Array = np.array(END, np.int64)
        if self.steps is not None:
            count = self.indices.integer(self.steps)
        else:
            if given is not None:
                count = self.indices.scalar(given)
            if entry is not None and self.facts(entry).scalar is not True:
                enters = self.indices.scalar(entry)
                count = self.indices.add("Where", enters, count, np.array(0, np.int64))
        return self.editor.as_value(self.node, count)

    def _carry_step_number(self) -> None:
        recurrence, number = self.recurrence, self.loop.iteration
        if not is_used(number) or not recurrence.nodes:
            return
        editor, zero = self.editor, np.zeros([1] * (self.facts(number).rank or 0), np.int64)
        increment = editor.add_node(recurrence.nodes[0], "Add", [number, np.array(1, np.int64)])
        recurrence.nodes.insert(0, increment)
        recurrence.varying.update(increment.outputs)
        first = editor.as_value(self.node, zero)
        recurrence.states.append(State(first, number, increment.outputs[0], None))

    def _lift_first_step_tests(self, body: ir.Graph) -> None:
        """Find the Ifs that test for the first step, which then gets a plan of its own."""
        conditions = [operand(node) for node in all_nodes(body) if op_of(node) == "If"]
        tests = {
            condition: first
            for condition in conditions
            if (first := tests_first_step(self.facts, self.node, condition)) is not None
        }
        # Streams and some inner loops cannot plan the first step apart.
        if tests and not self.editor.settings.for_streaming and not self._is_inner_loop():
            self.recurrence.first_step_tests = tests

    def _count_varies(self) -> bool:
        """Return whether an outer loop's program would not know the count when it is planned."""
        numbers = [loop.iteration for loop in self.facts.loops.values()]
        steps = 0 if self.steps is None else self.steps
        is_data = any(not is_size(symbol) or symbol in numbers for symbol in sizes_in(steps))
        return is_data and self._is_inner_loop()

    def _is_inner_loop(self) -> bool:
        return self.node in nodes_in_loops(self.editor.model.graph)

    def _read_in_order(self, node: ir.Node) -> _Read | None:
        """Recognise a node that reads one entry, chosen by the step's number."""
        facts, op, recurrence = self.facts, op_of(node), self.recurrence
        if op not in ("Gather", "SequenceAt", "Slice") or operand(node) in recurrence.varying:
            return None
        data, inner = operand(node), node.outputs[0]
        is_data = inner in recurrence.varying and facts(inner).symbolic is None
        if not is_data or not is_used(inner):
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
        progression = self.indices.progression(index)
        if progression is None:
            return None
        reverse = self.indices.runs_backwards(index, args.shape_of(facts, data)[axis])
        port = SlicedInput(data, inner, axis, bool(reverse), keeps_axis)
        return _Read(port, progression, visits_all=reverse is not None)

    def _lift_read(self, read: _Read) -> None:
        port = read.port
        if not read.visits_all and not self.plans_ahead:
            return
        port.outer = self.editor.as_value(self.node, self.recurrence.hoist(port.outer))
        if not read.visits_all:
            # This also fails, as the loop would, if the steps run past the end.
            indices = self.indices.in_every_step(*read.progression)
            port.outer = self.indices.add("Gather", port.outer, indices, axis=port.axis)
        self.recurrence.sliced_inputs.append(port)

    def _lift_counters(self) -> None:
        """Slice from a Range each counter that is used as data, or one to count the steps."""
        recurrence = self.recurrence
        reached = {port.inner for port in recurrence.sliced_inputs}
        candidates = [
            (value, progression)
            for value in self.counted
            if self.facts(value).dtype in INTEGERS
            and self.facts(value).rank in (0, 1)
            and value not in reached
            and (progression := self.indices.progression(self.facts(value).scalar))
        ]
        ports = [
            SlicedInput(value, value, keeps_axis=self.facts(value).rank == 1)
            for value, _ in candidates
        ]
        recurrence.sliced_inputs += ports
        recurrence.prune()
        for port, (_, (slope, first)) in zip(ports, candidates, strict=True):
            if any(port is kept for kept in recurrence.sliced_inputs):
                fact = self.facts(port.inner)
                if cannot_wrap(fact.scalar, fact.dtype):
                    port.outer = self.indices.in_every_step(slope, first)
                else:
                    port.outer = self.indices.wrapping_count(slope, first, fact.dtype)

    def _lift_state(self, state: State) -> None:
        recurrence, final = self.recurrence, state.final
        assert final is not None
        if state.inner in self.facts.carried_from:
            recurrence.replacements.append((final, state.initial))
        elif state.inner in self.indices.counters and self.plans_ahead:
            if is_used(final):
                recurrence.replacements.append((final, self.indices.final_count(state)))
        elif not Collectors(recurrence, self.indices).lift(state):
            recurrence.states.append(state)
