"""Find a recurrence that was unrolled: one body, repeated on consecutive entries of a tensor.

    h1 = Tanh(x[0] @ W)              the exporter dropped `+ zeros @ R`
    h2 = Tanh(x[1] @ W + h1 @ R)
    h3 = Tanh(x[2] @ W + h2 @ R)
    h4 = Tanh(x[3] @ W + h3 @ R)

x[0] to x[3] are *picks* of one axis, and the same value in two steps, such as h3 and h4, are
*twins*. The last two picks lead to the twins of the last two steps. Walking back from h4 and h3
side by side comes to h3 and h2. There h3, which is a twin in the earlier step, is read by the later
one: so it is the old value of a state, and h4 the new one. That gives the body. Earlier steps then
join for as long as they are the same graph, node for node. Here h2's does, and h1's stays as it is.

A decoder has no picks, since each step feeds on the one before alone. There the search starts from
the last two products that use the same weights.
"""

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.report import Decision
from ort_recurrent.compiler.facts.better_in_ort import better_in_ort, has_few_weights
from ort_recurrent.compiler.facts.queries import PickedAxis, picks_of
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_graphs,
    ancestors,
    describe,
    label,
    op_of,
    reads,
    subgraphs,
)
from ort_recurrent.compiler.loops.emit import emit_compiled, emit_if_one_cell
from ort_recurrent.compiler.loops.lift_chain import Twins, chain_recurrence, products_by_weights

_CHAIN = "unrolled chain"
_READS_SIZES = ("ConstantOfShape", "Expand", "Flatten", "Reshape", "Shape")


def rewrite_chains(editor: Editor) -> None:
    for graph in list(all_graphs(editor.model.graph)):
        _Chains(editor, graph).rewrite_all()


def _producers(steps: list[Twins], values: Collection[ir.Value]) -> set[ir.Node]:
    """Return the nodes that make the twins of ``values``, in any of the steps."""
    twins = [step[value] for step in steps for value in values if value in step]
    return {node for twin in twins if (node := twin.producer()) is not None}


class _Chains:
    def __init__(self, editor: Editor, graph: ir.Graph) -> None:
        self.editor, self.facts = editor, editor.facts
        self.nodes = list(graph)
        # A node leaves this once a chain has replaced it.
        self.order = {node: i for i, node in enumerate(self.nodes)}
        self.picks: dict[ir.Value, tuple[PickedAxis, int]] = {}
        self.refused: set[ir.Node] = set()  # the nodes of chains that were found, but stay

    def rewrite_all(self) -> None:
        pickers: defaultdict[PickedAxis, dict[ir.Node, None]] = defaultdict(dict)
        for node in self.nodes:
            for value, (axis, index) in picks_of(self.facts, node).items():
                if self.facts(value).load is None:
                    pickers[axis][node] = None
                    self.picks[value] = axis, index
        for nodes in pickers.values():
            # An earlier chain may have replaced the tensor that these pick from.
            found = {v: pick for node in nodes for v, pick in picks_of(self.facts, node).items()}
            self.picks |= found
            by_index = defaultdict(list)
            for value, (_, index) in found.items():
                by_index[index].append(value)
            for stride, last in ((1, max(by_index)), (-1, min(by_index))):
                if len(by_index) >= policy.FEWEST_UNROLLED_STEPS and last - stride in by_index:
                    with contextlib.suppress(Declined):
                        self._rewrite(by_index[last - stride], by_index[last], stride)
        self._rewrite_decoders()

    def _rewrite_decoders(self) -> None:
        groups = products_by_weights(self.facts, self.order, policy.FEWEST_UNROLLED_STEPS)
        # From the first product of a step, the most of it follows.
        groups.sort(key=lambda products: self.order[products[-1]])
        reasons: list[tuple[list[ir.Node], str]] = []
        for products in groups:
            for uses_in_a_step in (1, 2):
                if self._is_a_recurrence(products) and not self.refused.issuperset(products[-2:]):
                    before, last = products[-1 - uses_in_a_step], products[-1]
                    try:
                        self._rewrite([before.outputs[0]], [last.outputs[0]], 1)
                    except Declined as declined:
                        reasons.append((products, str(declined)))
        # One decision says it for all the products of a step.
        reported: set[ir.Node] = set()
        for products, reason in reversed(reasons):
            if self._is_a_recurrence(products) and self.refused.isdisjoint(products):
                if reported.isdisjoint(products):
                    decision = Decision(label(products[-1]), _CHAIN, reason=reason)
                    self.editor.report.decisions.append(decision)
                reported |= ancestors(products[-1].outputs, self._lies_before(products[0]))

    def _lies_before(self, node: ir.Node) -> Callable[[ir.Value], bool]:
        return lambda value: self._position(value) < self.order[node]

    def _is_a_recurrence(self, products: list[ir.Node]) -> bool:
        """Return whether the products are still there, and the last ones feed each other."""
        last = products[-1]
        if last not in self.order:
            return False
        for _ in range(policy.FEWEST_UNROLLED_STEPS - 1):
            recent = [node for node in products[: products.index(last)][-2:] if node in self.order]
            feeding = ancestors(reads(last), self._lies_before(recent[0])) if recent else set()
            if feeding.isdisjoint(recent):
                return False
            last = max(feeding.intersection(recent), key=self.order.__getitem__)
        return True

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

    def _signatures(
        self, picks: list[ir.Value], excluded: Container[ir.Value], most: int
    ) -> dict[ir.Value, int]:
        """Hash how each of the next ``most`` values comes from the picks, with all else blank."""
        signatures: dict[ir.Value, int] = {}
        queue: list[int] = []

        def record(value: ir.Value, signature: int) -> None:
            signatures[value] = signature
            for reader in filter(self.order.__contains__, value.consumers()):
                heapq.heappush(queue, self.order[reader])

        for value in picks:
            record(value, 0)
        while queue and len(signatures) < most:
            node = self.nodes[heapq.heappop(queue)]
            if node.outputs[0] in signatures or self.facts(node.outputs[0]).load:
                continue  # a fixed size is a constant, whatever it was taken from
            if not any(v in excluded for v in reads(node)):
                parts = tuple(signatures.get(v, self._constant_key(v)) for v in reads(node))
                for value in node.outputs:
                    record(value, hash((self._kind(value), parts)))
        return signatures

    def _twins(self, before: list[ir.Value], last: list[ir.Value]) -> Twins:
        """Return the values of the last step that follow from the one before, with their twins."""
        # The whole rest of the model follows too, so look only as far as twins keep turning up.
        most = 128
        while True:
            later = self._signatures(last, (), most)
            earlier: defaultdict[int, list[ir.Value]] = defaultdict(list)
            for value, signature in self._signatures(before, later, most).items():
                earlier[signature].append(value)
            twins = {b: earlier[s].pop(0) for b, s in later.items() if earlier[s]}
            if twins.keys().isdisjoint(list(later)[most // 2 :]):
                follows = self._signatures(before, (), 4 * most)
                return {b: a for b, a in twins.items() if b in follows}
            most *= 2

    def _position(self, value: ir.Value) -> int:
        node = value.producer()
        return -1 if node is None else self.order.get(node, -1)

    def _pair_last_steps(
        self, before: list[ir.Value], last: list[ir.Value], stride: int
    ) -> tuple[Twins, set[ir.Value]]:
        """Return the last step's values with their twins in the one before, and its old states."""
        pending = self._twins(before, last)
        step: Twins = {}
        made_by_earlier_step: set[ir.Value] = set()
        states: set[ir.Value] = set()
        while pending:
            later = max(pending, key=self._position)
            earlier = step[later] = pending.pop(later)
            if later in made_by_earlier_step:
                states.add(later)
                continue
            made_by_earlier_step.add(earlier)
            for earlier_input, later_input in self._inputs_if_alike(earlier, later, stride):
                if later_input in step:
                    twin = step[later_input]
                else:
                    twin = pending.setdefault(later_input, earlier_input)
                if twin is not earlier_input:
                    raise Declined("the steps are wired differently")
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

    def _rewrite(self, before: list[ir.Value], last: list[ir.Value], stride: int) -> None:
        previous, states = self._pair_last_steps(before, last, stride)
        made_by_twin = {a: b for b, a in previous.items() if b not in states}
        updates = {old: made_by_twin[old] for old in sorted(states, key=self._position)}
        if not updates:
            raise Declined("no state is carried")
        body = sorted(previous.keys() - states, key=self._position)
        steps = self._matching_steps(body, previous, updates, stride)
        if len(steps) < policy.FEWEST_UNROLLED_STEPS:
            raise Declined("it has too few steps")
        slices = {v: self.picks[v] for v in body if self._is_slice(v, previous[v], stride)}
        inside = _producers(steps, body)
        recurrence = chain_recurrence(
            self.editor, body, slices, updates, steps[::-1], inside, stride
        )

        # Each step may have its own copy of work that they all share.
        computed = _producers(steps, recurrence.varying.intersection(body) - slices.keys())
        entering = [v for n in recurrence.nodes for v in reads(n) if v not in recurrence.varying]
        entering += [steps[-1][old] for old in updates]
        entering += [picked.source for picked, _ in slices.values()]
        start = min(self.order.get(node, 0) for node in computed)

        def is_settled(value: ir.Value) -> bool:
            is_fixed_size = self.facts(value).is_small and self.facts.constant(value) is not None
            return is_fixed_size or 0 <= self._position(value) < start

        if not ancestors(entering, is_settled).isdisjoint(computed):
            raise Declined("the steps feed each other through more than their states")

        if not self.refused.isdisjoint(computed):
            return
        with self.editor.report.deciding(label(recurrence.anchor), _CHAIN) as decision:
            if not slices:
                self._check_is_worth_it(recurrence.nodes)
            if not slices or not emit_if_one_cell(recurrence, decision):
                emit_compiled(recurrence, decision)
        if decision.reason:
            self.refused |= computed
            return
        for node in computed:
            self.order.pop(node, None)

    def _check_is_worth_it(self, step: list[ir.Node]) -> None:
        """Decline a large step: layers that share their weights look like a decoder too."""
        for node, reason in better_in_ort(self.facts, step, runs_per_frame=True).items():
            raise Declined(f"{describe(node)} stays: {reason}")
        if not has_few_weights(self.facts, step):
            raise Declined("each step has so many weights that ORT loses little between its nodes")

    def _matching_steps(
        self, body: list[ir.Value], previous: Twins, updates: Twins, stride: int
    ) -> list[Twins]:
        """Return the steps that are all the same graph, last first."""
        steps: list[Twins] = [{value: value for value in previous}]
        while True:
            # A step's new states are the old ones of the step after it.
            following = steps[-1]
            seeds = {new: following[old] for old, new in updates.items()}
            try:
                step = self._match_step(body, previous, seeds, stride * len(steps))
            except Declined:
                return steps
            keeps_a_state = any(step.get(old) in (None, following[old]) for old in updates)
            if keeps_a_state or not self._has_like_shapes(step):
                return steps
            steps.append(step)

    def _has_like_shapes(self, step: Twins) -> bool:
        """Return whether a step has the last step's shapes, with which the body is compiled.

        A free axis may differ, as in a first state that broadcasts, if nothing reads its size.
        """
        reads_sizes = any(op_of(value.producer()) in _READS_SIZES for value in step)
        for last, twin in step.items():
            a, b = self.facts(last), self.facts(twin)
            if a.shape is None or b.shape is None or (a.dtype, a.rank) != (b.dtype, b.rank):
                return False
            pairs = zip(a.shape, b.shape, strict=True)
            if any(p != q and (reads_sizes or isinstance(p, int)) for p, q in pairs):
                return False
        return True

    def _is_slice(self, later: ir.Value, earlier: ir.Value, shift: int) -> bool:
        pick = self.picks.get(later)
        return pick is not None and self.picks.get(earlier) == (pick[0], pick[1] - shift)

    def _match_step(self, body: list[ir.Value], varying: Twins, seeds: Twins, shift: int) -> Twins:
        """Return the step that computes ``seeds``, with whatever else of the body it has."""
        step = dict(seeds)

        def twins_of_inputs(twin: ir.Value, value: ir.Value) -> Twins:
            """Return the twins of the value's inputs. Declines if ``twin`` is made otherwise."""
            node, differing = value.producer(), self._inputs_if_alike(twin, value, shift)
            if self._is_slice(value, twin, shift) or node is None:
                return {}
            found = {later: earlier for earlier, later in differing}
            if found.keys() != varying.keys() & set(reads(node)):
                raise Declined("the steps are wired differently")
            for earlier, later in differing:
                known = step.get(later, earlier)
                if found[later] is not earlier or not self._is_same(known, earlier):
                    raise Declined("the steps are wired differently")
            return found

        for value in reversed(body):
            if value in step:
                step |= twins_of_inputs(step[value], value)
        # What no state depends on, such as an output, is found from its inputs.
        for value in body:
            producer = value.producer()
            if value in step or producer is None:
                continue
            known = [step[each] for each in reads(producer) if each in step]
            readers = known[0].consumers() if known else ()
            for candidate in (output for node in readers for output in node.outputs):
                with contextlib.suppress(Declined):
                    if twins_of_inputs(candidate, value).keys() <= step.keys():
                        step[value] = candidate
                        break
        return step
