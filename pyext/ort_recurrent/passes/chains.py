"""Find a recurrence that was unrolled: one body, repeated on consecutive entries of a tensor.

The last two steps give the body and its states. Earlier steps join for as long as they are the same
graph, node for node; a first step that an exporter simplified stays as it is.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.picks import PickedAxis, picks_of
from ort_recurrent.editor import Decision, Editor
from ort_recurrent.nodes import (
    Declined,
    all_graphs,
    label,
    op_of,
    reads,
    subgraphs,
)
from ort_recurrent.passes.lift_chain import Step, chain_recurrence
from ort_recurrent.passes.loops import emit_compiled, emit_if_one_cell
from ort_recurrent.recurrence import Recurrence

_FEWEST_STEPS = 3


def rewrite_chains(editor: Editor) -> None:
    for graph in list(all_graphs(editor.model.graph)):
        tried: set[tuple[PickedAxis, int]] = set()
        while _Chains(editor, graph).rewrite_one(tried):
            editor.tidy()
            editor.facts.refresh()
    editor.tidy()


class _Chains:
    def __init__(self, editor: Editor, graph: ir.Graph) -> None:
        self.editor, self.facts = editor, editor.facts
        self.order = {node: i for i, node in enumerate(graph)}
        found = (item for node in graph for item in picks_of(self.facts, node).items())
        self.picks = {value: pick for value, pick in found if self.facts(value).load is None}

    def rewrite_one(self, tried: set[tuple[PickedAxis, int]]) -> bool:
        by_axis: defaultdict[PickedAxis, defaultdict[int, list[ir.Value]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for value, (axis, index) in self.picks.items():
            by_axis[axis][index].append(value)
        for (axis, picks), stride in itertools.product(by_axis.items(), (1, -1)):
            last = max(picks) if stride > 0 else min(picks)
            if len(picks) < _FEWEST_STEPS or last - stride not in picks or (axis, stride) in tried:
                continue
            tried.add((axis, stride))
            with contextlib.suppress(Declined, RecursionError):
                r = self._lift(picks[last - stride], picks[last], stride)
                decision = Decision(label(r.anchor), "unrolled chain")
                if not emit_if_one_cell(r, decision):
                    emit_compiled(r, decision)
                self.editor.decisions.append(decision)
                return True
        return False

    def _kind(self, value: ir.Value) -> Hashable:
        """Return what must agree for two values to be made alike."""
        node = value.producer()
        if node is None or node not in self.order or subgraphs(node):
            return value
        attributes = tuple(
            ir.serde.serialize_attribute(a).SerializeToString()
            for _, a in sorted(node.attributes.items())
        )
        return op_of(node), attributes, value.index(), tuple(v is None for v in node.inputs)

    def _constant_key(self, value: ir.Value) -> Hashable:
        fact = self.facts(value)
        if fact.is_small and fact.constant is not None:
            return fact.dtype, fact.shape, fact.constant.tobytes()
        return (fact.dtype, fact.shape) if fact.load else None

    def _is_same(self, a: ir.Value, b: ir.Value) -> bool:
        if a is b:
            return True
        key = self._constant_key(a)
        if key is None or key != self._constant_key(b):
            return False
        first, second = self.facts.constant(a), self.facts.constant(b)
        return first is not None and second is not None and np.array_equal(first, second)

    def _signatures(self, picks: list[ir.Value], excluded: set[ir.Value]) -> dict[ir.Value, int]:
        """Hash how each value comes from the picks, with everything else left blank."""
        signatures = dict.fromkeys(picks, 0)
        for node in self.order:
            inputs = reads(node)
            if any(v in signatures for v in inputs) and excluded.isdisjoint(inputs):
                parts = tuple(signatures.get(v, self._constant_key(v)) for v in inputs)
                signatures |= {value: hash((self._kind(value), parts)) for value in node.outputs}
        return signatures

    def _position(self, value: ir.Value) -> int:
        node = value.producer()
        return -1 if node is None else self.order.get(node, -1)

    def _pair_last_steps(
        self, before: list[ir.Value], last: list[ir.Value], stride: int
    ) -> tuple[Step, set[ir.Value]]:
        """Return the last step's values with their twins in the one before, and its old states."""
        later = self._signatures(last, set())
        earlier: defaultdict[int, list[ir.Value]] = defaultdict(list)
        for value, signature in self._signatures(before, set(later)).items():
            earlier[signature].append(value)
        twins = {b: earlier[s].pop(0) for b, s in later.items() if earlier[s]}
        # Only what follows from the step before can be part of a recurrence.
        follows = self._signatures(before, set()).keys()
        pending = {b: a for b, a in twins.items() if b in follows}
        step: Step = {}
        seen: set[ir.Value] = set()
        states: set[ir.Value] = set()
        while pending:
            b = max(pending, key=self._position)
            step[b] = a = pending.pop(b)
            if b in seen:
                states.add(b)
                continue
            seen.add(a)
            for earlier_input, later_input in self._inputs_if_alike(a, b, stride):
                if (
                    step.get(later_input, pending.setdefault(later_input, earlier_input))
                    is not earlier_input
                ):
                    raise Declined("the steps are wired differently")
                if later_input in step:
                    del pending[later_input]
        return step, states

    def _inputs_if_alike(
        self, a: ir.Value, b: ir.Value, shift: int
    ) -> list[tuple[ir.Value, ir.Value]]:
        """Return the pairs of inputs that differ, given that ``a`` is ``shift`` entries before."""
        if self._is_slice(b, a, shift):
            return []
        first, second = a.producer(), b.producer()
        if first is None or second is None or self._kind(a) != self._kind(b):
            raise Declined("the steps differ")
        pairs = zip(reads(first), reads(second), strict=True)
        return [(p, q) for p, q in pairs if not self._is_same(p, q)]

    def _lift(self, before: list[ir.Value], last: list[ir.Value], stride: int) -> Recurrence:
        previous, states = self._pair_last_steps(before, last, stride)
        made_by_twin = {a: b for b, a in previous.items() if b not in states}
        updates = {old: made_by_twin[old] for old in sorted(states, key=self._position)}
        if not updates:
            raise Declined("no state is carried")
        body = sorted(previous.keys() - states, key=self._position)
        steps: list[Step] = [{value: value for value in previous}]
        with contextlib.suppress(Declined):
            while True:
                seeds = {new: steps[-1][old] for old, new in updates.items()}
                step = self._match_step(body, previous, seeds, stride * len(steps))
                if not step.keys() >= states or any(step[old] is steps[-1][old] for old in states):
                    break
                steps.append(step)
        if len(steps) < _FEWEST_STEPS:
            raise Declined("it has too few steps")
        slices = {
            value: self.picks[value]
            for value in body
            if self._is_slice(value, previous[value], stride)
        }
        return chain_recurrence(self.editor, body, slices, updates, steps[::-1], stride)

    def _is_slice(self, later: ir.Value, earlier: ir.Value, shift: int) -> bool:
        pick = self.picks.get(later)
        return pick is not None and self.picks.get(earlier) == (pick[0], pick[1] - shift)

    def _match_step(self, body: list[ir.Value], varying: Step, seeds: Step, shift: int) -> Step:
        """Return the step that computes ``seeds``, with whatever else of the body it has."""
        step = dict(seeds)

        def wiring(a: ir.Value, b: ir.Value) -> Step:
            node, differing = b.producer(), self._inputs_if_alike(a, b, shift)
            if self._is_slice(b, a, shift) or node is None:
                return {}
            wired = {q: p for p, q in differing}
            if wired.keys() != varying.keys() & set(reads(node)) or any(
                wired[q] is not p or not self._is_same(step.get(q, p), p) for p, q in differing
            ):
                raise Declined("the steps are wired differently")
            return wired

        for b in reversed(body):
            if b in step:
                step |= wiring(step[b], b)
        # What no state depends on, such as an output, is found from its inputs.
        for b in (value for value in body if value not in step):
            known = [step[v] for v in reads(b.producer()) if v in step]  # type: ignore[arg-type]
            for a in (value for v in known[:1] for node in v.consumers() for value in node.outputs):
                with contextlib.suppress(Declined):
                    if wiring(a, b).keys() <= step.keys():
                        step[b] = a
                        break
        return step
