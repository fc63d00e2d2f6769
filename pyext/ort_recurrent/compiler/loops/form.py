"""The one form that Loop, Scan and unrolled chains are lifted to: ports and a body.

    h = h0                      State(initial=h0, inner=h, next=h2, final=h_last)
    for t in range(len(xs)):
        x = xs[t]               SlicedInput(outer=xs, inner=x)
        h2 = tanh(x + h @ R)    the body's nodes
        ys[t] = h = h2          ConcatenatedOutput(inner=h2, result=ys)

The ports are named as those of a program are, in program/ports.py.

An *outer* value lies in the graph around the loop, and an *inner* one is what a single step sees.
A value is *varying* if it may differ from step to step, as x, h and h2 do and R does not.

The sliced inputs give the number of steps. If there are none, `step_count` does. A loop with an
exit may stop sooner.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.fact import Array, Fact, FactSource
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    ancestors,
    describe,
    is_standard,
    is_used,
    op_of,
    operand,
    reads,
    subgraphs,
)
from ort_recurrent.compiler.graph.symbols import Int, is_size, new_size
from ort_recurrent.compiler.ops.table import may_fail

_RANDOM = {"Bernoulli", "Dropout", "Multinomial"}


def _is_repeatable(node: ir.Node) -> bool:
    """Return whether the same inputs are known to give the same results."""
    is_random = node.op_type.startswith("Random") or node.op_type in _RANDOM
    return is_standard(node) and not subgraphs(node) and not is_random


def _takes_entry_of_free_axis(facts: FactSource, node: ir.Node) -> bool:
    is_pick = op_of(node) == "Gather" and facts(operand(node, 1)).size == 1
    return (is_pick or op_of(node) == "Squeeze") and facts(operand(node)).size is None


@dataclass
class SlicedInput:
    """Step k sees ``inner`` as entry k of ``outer`` on ``axis``, whose size is the step count."""

    outer: ir.Value
    inner: ir.Value
    axis: int = 0
    reverse: bool = False
    keeps_axis: bool = False


@dataclass
class ConcatenatedOutput:
    """``result`` is each step's ``inner``, joined along ``axis``."""

    inner: ir.Value
    result: ir.Value
    axis: int = 0
    reverse: bool = False
    adds_axis: bool = True


@dataclass
class Recurrence:
    editor: Editor
    anchor: ir.Node  # new nodes go before it
    nodes: list[ir.Node]  # the body, in order
    sliced_inputs: list[SlicedInput] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    concatenated: list[ConcatenatedOutput] = field(default_factory=list)
    # Further (old, new) values to swap, once the recurrence has its op.
    replacements: list[tuple[ir.Value, ir.Value]] = field(default_factory=list)
    varying: set[ir.Value] = field(default_factory=set)
    takes_a_step: bool = False  # whether it is proved to
    step_count: ir.Value | None = None  # an outer int64 scalar; a negative one means no steps
    # An inner bool. The step in which it is false is the last.
    continue_while: ir.Value | None = None
    is_bounded: bool = True  # by the size of a tensor, or by a modest constant
    # Inner bools, each with its value in the first step. All later steps have the opposite.
    first_step_tests: dict[ir.Value, bool] = field(default_factory=dict)
    _placeholders: list[ir.Value] = field(default_factory=list)
    _hoisted: dict[ir.Value, ir.Value] = field(default_factory=dict)

    @property
    def has_open_end(self) -> bool:
        """Whether the concatenated outputs must be made before their length is known."""
        return self.continue_while is not None or not self.is_bounded

    def steps(self) -> Int:
        """Return the number of steps: a new symbol, if nothing is known of it."""
        facts, steps = self.editor.facts, None
        if self.sliced_inputs:
            shape = facts(self.sliced_inputs[0].outer).shape
            steps = shape[self.sliced_inputs[0].axis] if shape else None
        elif self.step_count is not None:
            steps = facts(self.step_count).scalar
        if steps is None or not is_size(steps) or self.continue_while:
            return new_size()
        return steps

    def results(self) -> list[ir.Value]:
        """Return the inner values that each step must give."""
        values = [port.inner for port in self.concatenated] + [state.next for state in self.states]
        return values + ([self.continue_while] if self.continue_while else [])

    def mark_varying(self, ports: list[ir.Value]) -> None:
        """Find the values that differ from step to step, given those that enter the body."""
        self.varying = set(ports)
        for node in self.nodes:
            if not _is_repeatable(node) or not self.varying.isdisjoint(reads(node)):
                self.varying.update(v for v in node.outputs if self.editor.facts(v).load is None)

    def hoist(self, value: ir.Value) -> ir.Value | Array:
        """Return an outer value or a constant for a value that is the same in every step."""
        facts = self.editor.facts
        value = facts.source(value)
        if (constant := facts.constant(value)) is not None:
            return constant
        if not any(value.graph is body for body in subgraphs(self.anchor)):
            return value
        node = value.producer()
        if node is None or value in self.varying:
            raise Declined(f"{value.name!r} cannot be computed before the first step")
        if not self.takes_a_step and may_fail(facts, node):
            raise Declined(f"{describe(node)} could fail before a loop that takes no steps")
        if value not in self._hoisted:
            inputs = [None if v is None else self.hoist(v) for v in node.inputs]
            copy = self.editor.add_node(
                self.anchor, node.op_type, inputs, node.attributes, outputs=len(node.outputs)
            )
            self._hoisted |= dict(zip(node.outputs, copy.outputs, strict=True))
        return self._hoisted[value]

    def keep_fallible_work_inside(self) -> None:
        """Keep in the body the invariant nodes that could fail, if it may never run."""
        if self.takes_a_step or not subgraphs(self.anchor):
            return
        facts, (body,) = self.editor.facts, subgraphs(self.anchor)
        used = [value for node in self.nodes for value in reads(node)]
        used += self.results()

        def needs_no_work(value: ir.Value) -> bool:
            fact = facts(value)
            is_known = fact.load or (fact.symbolic is not None and not fact.is_opaque)
            return bool(is_known) or value.graph is not body or value in self.varying

        shared, kept = ancestors(used, needs_no_work), []
        for node in filter(shared.__contains__, body):
            # An empty input lacks that entry, and with no plan a concatenated output has no shape.
            if self.concatenated and _takes_entry_of_free_axis(facts, node):
                continue
            if may_fail(facts, node) or not self.varying.isdisjoint(reads(node)):
                self.varying.update(node.outputs)
                kept.append(node)
        self.nodes = kept + self.nodes

    def placeholder(self, like: ir.Value) -> ir.Value:
        """Return a value for new outer nodes to read, until a result of the op replaces it."""
        value = self.editor.add_node(self.anchor, "Identity", [None]).outputs[0]
        self.editor.facts.set(value, Fact(self.editor.facts(like).dtype))
        self._placeholders.append(value)
        return value

    def prune(self) -> None:
        """Drop the outputs that nothing reads and the states that they do not depend on."""
        self.concatenated = [port for port in self.concatenated if is_used(port.result)]
        ports = {port.inner for port in self.sliced_inputs} | {state.inner for state in self.states}
        ports |= self.first_step_tests.keys()
        live = [state for state in self.states if is_used(state.final)]
        if not live and not self.concatenated:
            raise Declined(f"nothing reads what {describe(self.anchor)} computes")
        while True:
            roots = [port.inner for port in self.concatenated] + [state.next for state in live]
            roots += [self.continue_while] if self.continue_while else []
            nodes = ancestors(roots, lambda value: value in ports or value not in self.varying)
            read = {*roots, *(value for node in nodes for value in reads(node))}
            more = [state for state in self.states if state.inner in read and state not in live]
            if not more:
                break
            live += more
        self.states = [state for state in self.states if state in live]
        self.nodes = [node for node in self.nodes if node in nodes]
        kept = [port for port in self.sliced_inputs if port.inner in read]
        self.sliced_inputs = kept or self.sliced_inputs[:1]  # one must count the steps

    def commit(self, results: list[tuple[ir.Value, ir.Value]]) -> None:
        """Put the op's results, as (old, new) pairs, in the place of the loop's."""
        waiting: set[ir.Node] = set()
        pending = list(self._placeholders)
        while pending:
            readers = pending.pop().consumers()
            waiting.update(readers)
            pending += [value for reader in readers for value in reader.outputs]
        for old, new in results + self.replacements:
            if is_used(old):
                self.editor.replace(old, new)
        # Only now is anything known of the nodes that were added on a placeholder.
        pending = [new for _, new in results]
        while pending:
            for reader in pending.pop().consumers():
                if reader in waiting:
                    self.editor.facts.add_node(reader)
                    pending += reader.outputs
